"""One run of one job, as the hub knows it: takes its batches, renews its report, and answers its ranks."""

import logging
import secrets
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.cost_history import CostHistory
from collexport.analysis.downsampling.controller import Downsampler
from collexport.analysis.inputs import BatchReceived, Note, ProcessExited, RankReconnected, Tick, UnsentBatch
from collexport.analysis.stragglers.graph.matching import Collective
from collexport.export.worst_ranks import WorstRanks
from collexport.hub.jobs.batch_buffer import Placing
from collexport.hub.jobs.local_ranks import LocalRank
from collexport.hub.jobs.log_relay import JobLog, Voice
from collexport.hub.jobs.past import MAX_TOLD, Past, ending_of
from collexport.hub.jobs.ranks import IN_TRANSIT_NS, NOT_REPORTING_NS, SILENT_NS, Gone, Member, Roster
from collexport.hub.jobs.reply_cache import ReplyCache
from collexport.protocol.events import SECOND_NS, JobInfo, RankIdentity
from collexport.protocol.time_sampling import TimeSlices
from collexport.protocol.wire import FollowResponse, Reply, Request
from collexport.recording.recorder import Archive, Recorder
from collexport.report import ENDED_STATES, Finding, Report

MIN_INTERVAL_SECONDS = 0.5
MAX_REQUESTS_PER_SECOND = 400
# A verdict looks at every rank, so a large job gets one less often.
FEW_RANKS = 512
TICK_NS_PER_RANK = 250_000
# And its batches are placed together.
BATCHES_AT_ONCE = 16
# The critical path waits for a silent rank for longer, since a GC pause silences the very rank that matters.
GIVE_UP_NS = 30 * SECOND_NS
# How long the first rank's events wait for the other ranks' first word.
ROLL_CALL_NS = 10 * SECOND_NS
# A batch that is this old when it is sent has waited for the hub to come back.
STALE_NS = SECOND_NS
_LEFT_OUT = (
    "The hub had no room for some late batches, and counts their events as dropped. "
    "A larger COLLEXPORT_QUEUE_SIZE does not help with that."
)


def batch_interval_ns(world_size: int) -> int:
    return int(max(MIN_INTERVAL_SECONDS, world_size / MAX_REQUESTS_PER_SECOND) * SECOND_NS)


class Job:
    def __init__(
        self,
        info: JobInfo,
        now_ns: int,
        archive: Archive | None = None,
        is_resumed: bool = False,
        past: Past | None = None,
    ) -> None:
        self.restarts = info.attempt  # by the count of its first rank's launcher
        self.info = info = replace(info, attempt=max(info.attempt, past.attempt + 1)) if past else info
        self._past = past
        self.run_id = secrets.token_hex(4)
        self.label = info.name
        self.is_superseded = False  # a later run has taken its label
        self.is_resumed = is_resumed  # it ran before this hub did
        self.interval_ns = batch_interval_ns(info.world_size)
        self.heard_ns = self.began_ns = self._ticked_ns = now_ns
        self.members = Roster(self.interval_ns)
        self.placing = Placing(now_ns, is_reassembling=is_resumed)
        self.log = JobLog()
        self.voice = Voice(self.log)
        self.worst = WorstRanks()
        self.new_findings: list[Finding] = []  # of the latest tick
        self.webhook_problem: str | None = None
        self.recorder = Recorder(archive, info, self.run_id) if archive else None
        self._start_analysis(now_ns)
        self._reply_cache = ReplyCache()
        self._due: list[Member] = []

    @property
    def report(self) -> Report:
        return self.snapshot.report

    @property
    def has_ended(self) -> bool:
        return self.report.state in ENDED_STATES

    @property
    def is_leaving(self) -> bool:
        """Whether it has ended, or all its ranks have gone and only the verdict is still to come."""
        return self.has_ended or self.members.have_all_gone

    @property
    def is_unmonitored(self) -> bool:
        """Whether all its ranks have called `disable()`."""
        return 0 < len(self.members) == len(self.analyzer.unmonitored)

    @property
    def silence_seconds(self) -> float:
        """As of the report."""
        return round(max(0, self._ticked_ns - self.heard_ns) / SECOND_NS, 3)

    def has_room_for(self, source: RankIdentity) -> bool:
        return source.rank not in self.members and source.rank < self.info.world_size and not self.has_ended

    def source_of(self, rank: int) -> RankIdentity:
        return self.analyzer.identify(self.members[rank].source)

    def story(self) -> list[str]:
        """How this attempt and those before it have ended."""
        return [*self.analyzer.notes, ending_of(self.report)][-MAX_TOLD:]

    def adopt(self, local: LocalRank, now_ns: int) -> None:
        member = self.members.enter(local.source, now_ns)
        if self.placing.has_our_clock(local.source):
            member.local = local

    def receive(self, request: Request, now_ns: int, connection: object, has_room: bool) -> None:
        """`has_room` is whether the hub can hold the batch's events, should they have to wait."""
        batch, member = request.batch, self.members.enter(request.batch.source, now_ns)
        member.count_batch(now_ns)
        member.heard_ns = self.heard_ns = now_ns
        member.connection, member.closed_ns = connection, None
        member.has_left = batch.farewell is not None
        if member.is_gone and not member.is_watched:  # only its connection had gone
            member.is_gone = False
            self.analyzer.ingest(RankReconnected(batch.source.rank))
        is_stale = request.sent_ns - batch.until_ns > STALE_NS
        member.is_behind = is_stale and not (member.has_left or member.local)
        self.placing.note_round_trip(member, request, now_ns)
        # It is sent again if our reply was lost.
        is_new = member.latest is None or batch.until_ns != member.latest.until_ns or batch.farewell
        if (
            is_new
            and self.placing.hold(member, batch, has_room, now_ns)
            and _LEFT_OUT not in self.analyzer.notes
        ):
            self.analyzer.ingest(Note(_LEFT_OUT))
        self._due.append(member)
        if len(self._due) >= (BATCHES_AT_ONCE if self.info.world_size > FEW_RANKS and has_room else 1):
            self._place(self._due, now_ns)
        self.log.confirm(request.logged)

    def reply(self, request: Request, now_ns: int, etag: str = "") -> Reply:
        """`etag` names the rank table that the rank already has."""
        source = request.batch.source
        report, ranks = self._reply_cache.for_rank(self.report, etag, now_ns)
        return Reply(
            hub_ns=now_ns,
            interval_seconds=self.interval_ns / SECOND_NS,
            wants_stack=self.snapshot.wants_stacks or self.placing.is_reassembling,
            wants_dense_samples=source.rank in self.snapshot.densely_sampled,
            report=report,
            messages=self.voice.for_rank(source.rank, request.batch.farewell, now_ns),
            ranks=ranks,
            slices=self._slices_for(source, now_ns),
        )

    def bulletin(self, logged: str, is_all_sent: bool, now_ns: int) -> FollowResponse:
        self.log.confirm(logged)
        messages = self.voice.for_follower(self.report.state, self.is_leaving, now_ns)
        is_settled = (self.has_ended or self.is_unmonitored) and is_all_sent and self.log.is_empty
        return FollowResponse(self.report.to_dict(), messages, is_settled)

    def note_closed(self, connection: object, now_ns: int) -> None:
        for member in self.members.on(connection):
            member.closed_ns = now_ns

    def note_refused(self, connection: object, reason: str) -> None:
        """The rank will close its connection, and that is no death."""
        for member in self.members.on(connection):
            member.connection = None
            if rank := member.source.rank:  # rank 0 says so itself
                self.log.say_once(f"the hub has refused a batch of rank {rank}: {reason}", topic="refusal")

    def give_up_on_all(self, now_ns: int) -> None:
        """The run is over, whether or not its ranks have said so."""
        for member in self.members.values():
            if member.is_present:
                self._note_gone(Gone(member, member.closed_ns or self.heard_ns, None), now_ns)

    def tick(self, now_ns: int) -> list[Collective]:
        """Analyse what has come and renew the report. Returns the collectives that are now judged."""
        self.new_findings = []
        if now_ns - self._ticked_ns < TICK_NS_PER_RANK * (self.info.world_size - FEW_RANKS):
            return []
        self._ticked_ns = now_ns
        self.placing.is_reassembling = self.placing.is_reassembling and not self._has_reassembled(now_ns)
        if self.placing.is_reassembling:
            return []
        self._place(self.members.values(), now_ns)
        if self._past and (story := self._past.story()):
            self._past = None
            self.log.say(f"the job has been restarted. {story[-1]}")
            self.analyzer.ingest(*map(Note, story))
        self._publish(self._presence(now_ns))
        if self.recorder and self.recorder.problem:
            self.log.say_once(self.recorder.problem)
        if self.snapshot.downsampling_note:
            self.log.say_once(self.snapshot.downsampling_note, logging.INFO, topic="excerpts")
        self.new_findings = self.log.announce(self.report.findings)
        return list(self.snapshot.collectives)

    def close(self) -> None:
        if self.recorder:
            self.recorder.close(self.report)

    def restart_analysis(self, error: Exception) -> None:
        """The report begins anew too, or the last one would stand for as long as the error recurs."""
        self._say_of_error("the hub's analysis, which starts afresh", error)
        self._start_analysis(self._ticked_ns)

    def _start_analysis(self, now_ns: int) -> None:
        self.downsampler = Downsampler(self.interval_ns, now_ns)
        record = self.recorder.write if self.recorder else lambda _: None
        self.analyzer = Analyzer(self.info, self.run_id, CostHistory(), self.downsampler, record)
        self._publish(Tick(now_ns, datetime.now(), reporting=0))

    def _publish(self, tick: Tick) -> None:
        self.snapshot = self.analyzer.tick(tick)
        if self.recorder:
            self.recorder.publish(self.report)

    def _presence(self, now_ns: int) -> Tick:
        """Also tells the analysis what follows from it."""
        gone, exits_known = self.members.look_for_exits(now_ns, self.voice.followed_ns)
        for each in gone:
            self._note_gone(each, now_ns)
        heard = set(self.members.heard_within(SILENT_NS, now_ns))
        silent = [rank for rank, member in self.members.items() if member.is_present and rank not in heard]
        # The ranks that are left may be killed any moment, so what they have not sent yet counts too.
        for rank in self.members if self.analyzer.exits else silent:
            if self.members[rank].is_present and (batch := self.members[rank].unsent(now_ns)):
                self.analyzer.ingest(UnsentBatch(batch))
        self.voice.speaker = min(heard, default=0)
        until_ns = self._whole_until_ns(now_ns)
        return Tick(now_ns, datetime.now(), self.members.reporting(now_ns), until_ns, silent, exits_known)

    def _note_gone(self, gone: Gone, now_ns: int) -> None:
        gone.member.is_gone = True
        if batch := gone.member.unsent(now_ns):
            self.analyzer.ingest(BatchReceived(batch))
        self.analyzer.ingest(ProcessExited(gone.member.source.rank, gone.time_ns, gone.exit_code))

    def _place(self, members: Iterable[Member], now_ns: int) -> None:
        self._due = []
        arrivals = self.placing.release(members, now_ns)
        for rank, error in self.analyzer.ingest_batches(arrivals).items():
            self._say_of_error(f"the hub, at a batch of rank {rank}, which counts as dropped", error)
            for arrival in arrivals[rank]:
                gap = replace(arrival, batch=self.members[rank].give_up(arrival.batch))
                self.analyzer.ingest(gap)

    def _say_of_error(self, where: str, error: Exception) -> None:
        self.log.say_once(f"internal error in {where}: {type(error).__name__}: {error}", topic="error")

    def _slices_for(self, source: RankIdentity, now_ns: int) -> TimeSlices | None:
        if (slices := self.downsampler.slices) and (offset := self.placing.offset(source, now_ns)):
            return slices._replace(begin_ns=slices.begin_ns - offset[0])
        return None

    def _has_reassembled(self, now_ns: int) -> bool:
        """After our restart, the first ranks to be back would seem to wait for the others.

        And a hang would be overdue at once, before we have the two stacks that tell its cause.
        """
        members = self.members.values()
        back = sum(m.has_left or sum(bool(batch.stack) for batch, _ in m.unplaced) >= 2 for m in members)
        return back == self.info.world_size or now_ns - self.began_ns > NOT_REPORTING_NS + self.interval_ns

    def _whole_until_ns(self, now_ns: int) -> int | None:
        ranks = self.analyzer.received_until_ns
        if len(ranks) < self.info.world_size and now_ns - self.began_ns < ROLL_CALL_NS:
            return None
        heard = self.members.heard_within(GIVE_UP_NS, now_ns)
        return min((ranks[r] for r in heard if r in ranks), default=self.heard_ns) - IN_TRANSIT_NS
