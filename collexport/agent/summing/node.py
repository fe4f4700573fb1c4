"""Decides what the hub and the shard are told about a node's ranks while the hub asks for sums."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from collexport.agent.parts import Part
from collexport.agent.summing import lookups
from collexport.agent.summing.event_log import EventLog
from collexport.agent.summing.reducer import NodeReducer
from collexport.protocol import wire
from collexport.protocol.clock_sync import ClockOffset
from collexport.protocol.events import MILLISECOND_NS, SECOND_NS, START
from collexport.protocol.wire import Assignment, Reply
from collexport.sums import collectives, messages, tables
from collexport.sums.messages import Fetched, NodeHeader, NodeSums, ShardAnswer, Vote

# A rank's changes of status are announced this seldom for each rank of the job, so that the hub keeps up.
ANNOUNCEMENT_NS_PER_RANK = MILLISECOND_NS
# Without a word from the shard for this long, the ranks are told that there is no verdict.
OUTDATED_NS = 10 * SECOND_NS
_OUTDATED = {"state": "unknown", "summary": "this node's shard of the hub does not answer", "findings": []}


@dataclass
class _Member:
    log: EventLog
    is_admitted: bool = True  # the hub has it in the current run
    is_tracked: bool = False
    is_introduced: bool = False  # the hub has had its key events
    announced: object = None
    announced_ns: int = 0
    farewell: object = None  # as it has been announced


class SummedNode:
    """It does no I/O. The caller posts what it makes, and hands it the answers."""

    def __init__(self, assignment: Assignment, agent: str, first: Part) -> None:
        self.job = first.batch["job"]
        self._agent = agent
        self._own_clock = first.batch["source"]["clock"]
        self._reducer = NodeReducer(self.job["world_size"])
        self._members: dict[int, _Member] = {}
        self._begin_run(assignment)

    def _begin_run(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self._clock, self._hub_ns, self._answered_ns = ClockOffset(), 0, 0
        self._common: Reply | None = None
        self._versions: dict[str, str] = {}
        self._rank_table = ""
        self._polled: Sequence[int] = ()
        self._fetched: list[Fetched] = []
        self._votes: list[Vote] = []
        self._notices: list[Part] = []
        self.suspend()

    @property
    def ranks(self) -> list[int]:
        """These are the ranks that the hub has in its current run."""
        return [rank for rank, member in self._members.items() if member.is_admitted]

    @property
    def tracks_any(self) -> bool:
        return any(member.is_tracked for member in self._members.values())

    @property
    def has_urgent_news(self) -> bool:
        """The hub waits for something, or has not been heard yet."""
        return bool(self._fetched or self._votes or self._notices) or self._offset() is None

    def has(self, part: Part) -> bool:
        member = self._members.get(part.rank)
        return member is not None and member.is_admitted and _is_same_log(member.log.latest, part)

    def fits(self, part: Part) -> bool:
        """A new process in a rank's place begins a new run."""
        member = self._members.get(part.rank)
        is_same_job = part.batch["job"]["world_size"] == self.job["world_size"]
        return is_same_job and (member is None or member.log.latest.member == part.member)

    def admit(self, part: Part, reply: Reply, now_ns: int) -> None:
        """Takes the reply in which the hub has asked for this rank's sums."""
        assert reply.assignment is not None
        if reply.assignment.run_id != self.assignment.run_id:
            self._begin_run(reply.assignment)
        member = self._members.get(part.rank)
        goes_on = (
            member
            and _is_same_log(member.log.latest, part)
            and part.batch["position"] <= member.log.end_position
        )
        if member is None or not goes_on:
            member = self._members[part.rank] = _Member(self._reducer.begin(part))
        member.is_admitted, member.announced, member.announced_ns = True, [*member.log.status, []], now_ns
        self._set_tracked(member, reply.is_tracked)
        self._common, self._answered_ns = self._common or reply, self._answered_ns or now_ns

    def suspend(self) -> None:
        """The hub no longer knows the run. The ranks' logs stay, for the run that may follow."""
        for member in self._members.values():
            member.is_admitted, member.farewell = False, None
            self._set_tracked(member, False)

    def add(self, parts: Sequence[Part], now_ns: int) -> list[tuple[Part | None, Part]]:
        """Returns what the hub is to get now, each with the part that it stands for, if any."""
        batches = {part.rank: part for part in parts if not part.is_observation}
        self._reducer.add(batches, now_ns)
        direct: list[tuple[Part | None, Part]] = []
        for rank, member in self._members.items():
            if member.is_tracked and rank in batches:
                direct.append((batches[rank], self._abridged(member)))
            elif member.is_tracked and not member.is_introduced:
                direct.append((None, self._abridged(member, relayed="calls")))
            elif rank in batches:
                self._announce(member, now_ns)
        for part in (part for part in parts if part.is_observation):
            if (member := self._members[part.rank]).is_tracked:
                direct.append((part, part))
            elif part.fields["observation"][0] is not None:
                if member.farewell is None:
                    self._announce_end(member)
                self._notices.append(Part(part.fields | {"relayed": "end"}, part.events))
        return [(given, self._dated(part)) for given, part in direct]

    def take_reply(self, sent: Part, reply: Reply) -> None:
        member = self._members[sent.rank]
        if not sent.is_observation and reply.is_tracked:
            member.is_introduced = True
            member.log.note_sent()
        if reply.assignment is None or reply.assignment.run_id != self.assignment.run_id:
            member.is_admitted = False
        if not (member.is_admitted and reply.is_tracked):
            self._set_tracked(member, False)

    def reply_for(self, part: Part, now_ns: int) -> Reply:
        """Returns the reply for a rank that the hub does not track."""
        assert self._common is not None
        reply = replace(self._common, messages=[], wants_dense_samples=False, wants_thread_dump=False)
        if now_ns - self._answered_ns > OUTDATED_NS + reply.interval_seconds * SECOND_NS:
            reply = replace(reply, report=reply.report | _OUTDATED)
        if etag := self._versions.get(messages.RANK_TABLE):
            reply = replace(
                reply, ranks=(etag, None if part.fields.get("etag") == etag else self._rank_table)
            )
        return reply

    def take_sums(self, now_ns: int) -> bytes:
        """Until the offset to the hub's clock is known, the sums are empty."""
        header = NodeHeader(self.assignment.run_id, self._agent, versions=self._versions)
        if (offset := self._offset()) is None:
            return NodeSums(header).encode()
        sums = self._reducer.take(header._replace(fetched=self._fetched, votes=self._votes), now_ns, *offset)
        notices = [self._dated(part).encode(now_ns, None) for part in self._notices]
        self._fetched, self._votes, self._notices = [], [], []
        return sums._replace(notices=notices).encode()

    def take_answer(self, body: bytes, sent_ns: int, received_ns: int) -> None:
        """Raises ValueError or TypeError if the answer makes no sense."""
        answer = ShardAnswer.decode(body)
        self._clock.request(sent_ns, answer.hub_ns + answer.uncertainty_ns)
        self._clock.reply(answer.hub_ns - answer.uncertainty_ns, received_ns)
        self._hub_ns, self._answered_ns = answer.hub_ns, received_ns
        documents = dict(zip(answer.versions, answer.documents, strict=True))
        if messages.REPLY in documents:
            self._common = wire.reply_from(json.loads(documents[messages.REPLY]))
        self._rank_table = documents.get(messages.RANK_TABLE, b"").decode() or self._rank_table
        self._versions |= answer.versions

        offset_ns, _ = self._offset() or (0, 0)
        self._reducer.learn(answer.last_arrivals, offset_ns)
        for order in answer.orders:
            if (member := self._members.get(order.rank)) and member.is_admitted:
                member.is_tracked = True
                if order.until_ns:
                    self._fetched.append(
                        lookups.fetch(member.log, order, self._reducer.last_arrivals, offset_ns)
                    )
        for collective in set(answer.polled).difference(self._polled):
            self._votes += lookups.votes(self._reducer.logs.values(), collective, offset_ns)
        self._polled = answer.polled

    def _offset(self) -> tuple[int, int] | None:
        return (0, 0) if self._own_clock == self.assignment.clock else self._clock.estimate(self._hub_ns)

    def _dated(self, part: Part) -> Part:
        return Part(part.fields | {"offset": self._offset()}, part.events)

    def _set_tracked(self, member: _Member, is_tracked: bool) -> None:
        member.is_tracked, member.is_introduced = is_tracked, False
        member.log.sent_position = member.log.first_position

    def _abridged(self, member: _Member, relayed: wire.Relayed | None = None) -> Part:
        part = member.log.abridged(self._reducer.key_events.of(member.log.rank, member.log.sent_position))
        return Part(part.fields | {"relayed": relayed}, part.events)

    def _announce(self, member: _Member, now_ns: int) -> None:
        log, batch = member.log, member.log.latest.batch
        if batch["farewell"]:
            if member.farewell != (batch["farewell"], batch["keeps_reporting"]):
                self._announce_end(member)
        elif now_ns - member.announced_ns >= ANNOUNCEMENT_NS_PER_RANK * self.job["world_size"]:
            events = self._reducer.key_events.of(log.rank, log.first_position)
            sent = events[:, collectives.is_message(events) & (events[tables.PHASE] == START)]
            status = [*log.status, sorted(set(sent[tables.PEER].tolist()))[:3]]
            if member.announced != status:
                part = log.announcement(sent)
                self._notices.append(Part(part.fields | {"relayed": "status"}, part.events))
            member.announced, member.announced_ns = status, now_ns

    def _announce_end(self, member: _Member) -> None:
        batch = member.log.latest.batch
        member.farewell = batch["farewell"], batch["keeps_reporting"]
        self._notices.append(self._abridged(member, relayed="end"))
        member.log.note_sent()


def _is_same_log(one: Part, other: Part) -> bool:
    return one.member == other.member and one.batch["source"]["origin"] == other.batch["source"]["origin"]
