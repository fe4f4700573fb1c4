"""Reduces the batches of a node's ranks to the sums that its shard gets."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from collexport.agent.parts import Part
from collexport.agent.summing.event_log import EventLog
from collexport.agent.summing.key_events import KeyEvents, is_in_a_call
from collexport.protocol.events import NO_PEER, SECOND_NS, START
from collexport.sums import arrivals, collectives, counts, tables
from collexport.sums.arrivals import LastArrivals
from collexport.sums.counts import CallCounter, TrafficSums
from collexport.sums.messages import SILENT_RANK_WAIT_NS, NodeHeader, NodeSums
from collexport.sums.tables import EventBlock, Numbers
from collexport.sums.waits import WaitCounter

# The shard is asked about a collective for this long, and for longer only about the latest few.
ASKED_NS, MIN_ASKED = 15 * SECOND_NS, 256
# A rank that has had no event for this long has a place.
STILL_NS = SECOND_NS


class _Place(NamedTuple):
    position: int  # of the rank's next event, when this was computed
    hash: int
    is_in_a_call: bool


class NodeReducer:
    """All its times are on the node's clock, except in what `take` returns and `learn` is given."""

    def __init__(self, world_size: int) -> None:
        self.logs: dict[int, EventLog] = {}
        self.key_events = KeyEvents()
        self.last_arrivals = LastArrivals()
        self._world_size = world_size
        self._counter = CallCounter()
        self._waits = WaitCounter(world_size)
        self._any_source: set[int] = set()  # the ranks whose messages cannot be paired by counting
        self._places: dict[int, _Place] = {}  # by rank
        self._awaited = arrivals.NONE
        # These have not been taken yet.
        self._new: dict[int, Numbers] = {}  # each rank's counts
        self._traffic: list[TrafficSums] = []
        self._arrivals = arrivals.NONE

    def begin(self, first: Part) -> EventLog:
        """Begins a rank's log afresh, as each `enable()` needs."""
        log = self.logs[first.rank] = EventLog(first)
        self.key_events.forget(log.rank)
        self._new.setdefault(log.rank, np.zeros(counts.NEW.stop - counts.NEW.start, np.int64))
        return log

    def add(self, batches: Mapping[int, Part], now_ns: int) -> None:
        added = [self.logs[rank].add(part, now_ns) for rank, part in batches.items()]
        if blocks := list(filter(None, added)):
            self._reduce(blocks, now_ns)
        for rank, part in batches.items():
            if part.batch["dropped"] > (log := self.logs[rank]).dropped:
                log.dropped = part.batch["dropped"]
                position = max(log.first_position, log.end_position - 1)
                self.key_events.add_gap(rank, position, log.moved_ns)

    def take(self, header: NodeHeader, now_ns: int, offset_ns: int, uncertainty_ns: int) -> NodeSums:
        """Returns the sums since the last call. An arrival is dated early, so that no clock makes it late."""
        ranks = self._rank_table()
        counts.add_to(ranks, counts.WAITED_NS, *self._waits.take(self.last_arrivals, now_ns))
        for place, (rank, log) in enumerate(sorted(self.logs.items())):
            ranks[counts.NEW, place] += self._new[rank]
            self._new[rank][:] = 0
            times_ns = log.heard_ns, log.moved_ns, log.worked_ns, log.unchecked_ns
            ranks[counts.TIMES, place] = [time_ns and time_ns + offset_ns for time_ns in times_ns]
            ranks[counts.PLACE :, place] = *self._place(log, now_ns), bool(log.latest.batch["farewell"])
        heard = (log for log in self.logs.values() if now_ns - log.heard_ns < SILENT_RANK_WAIT_NS)
        running = (log.latest.batch for log in heard if not log.latest.batch["farewell"])
        until_ns = min((batch["until_ns"] + offset_ns for batch in running), default=None)

        sent, self._arrivals = self._arrivals.copy(), arrivals.NONE
        awaited = tables.joined([self._awaited, arrivals.split(sent)[1]])
        awaited = arrivals.recent(awaited, now_ns - arrivals.LONGEST_WAIT_NS)
        count = int((awaited[arrivals.LAST_NS] > now_ns - ASKED_NS).sum())
        self._awaited = arrivals.recent(awaited, -(2**63), max(MIN_ASKED, count))
        sent[arrivals.LAST_NS] += offset_ns - uncertainty_ns
        traffic, self._traffic = self._traffic, []
        asked = np.unique(self._awaited[arrivals.COLLECTIVE])
        return NodeSums(header._replace(until_ns=until_ns, traffic=traffic), ranks, sent, asked)

    def learn(self, last_arrivals: Numbers, offset_ns: int) -> None:
        """Takes the last arrivals at collectives with members on other nodes."""
        known = last_arrivals.copy()
        known[arrivals.LAST_NS] -= offset_ns
        self.last_arrivals.add(known, self._oldest_ns())
        is_known = tables.is_among(self._awaited[arrivals.COLLECTIVE], known[arrivals.COLLECTIVE])
        self._awaited = self._awaited[:, ~is_known]

    def _reduce(self, blocks: Sequence[EventBlock], now_ns: int) -> None:
        events, ranks = tables.events_of(blocks), self._rank_table()
        self._traffic = counts.added_up([*self._traffic, *self._counter.count(blocks, events, ranks)])
        counts.add_to(ranks, counts.EVENTS, events[tables.RANK], 1)
        for rank, new in zip(sorted(self.logs), ranks[counts.NEW].T, strict=True):
            self._new[rank] += new

        identity = collectives.identify(blocks, events, self._world_size)
        self._waits.add(events, identity[0])
        is_start = events[tables.PHASE] == START
        starts, identity = events[:, is_start], identity[:, is_start]
        hashes, is_described = collectives.fingerprints(blocks, starts)
        is_message = collectives.is_message(starts)
        self._any_source.update(starts[tables.RANK, is_message & (starts[tables.PEER] == NO_PEER)].tolist())
        is_unchecked = ~is_described & collectives.is_of(starts, [b.rank for b in blocks if b.descriptions])
        for rank in set(starts[tables.RANK, is_unchecked].tolist()):
            self.logs[rank].unchecked_ns = now_ns
        is_start[is_start] = is_unchecked
        self.key_events.add([block.rank for block in blocks], events, is_start)

        is_comparable = ~is_unchecked & ~(is_message & collectives.is_of(starts, self._any_source))
        new = collectives.arrivals_of(starts, identity, hashes, is_comparable)
        complete, rest = arrivals.split(arrivals.merged(tables.joined([self._arrivals, new])))
        self.last_arrivals.add(complete, self._oldest_ns())
        unsent = tables.joined([rest, arrivals.disagreeing(complete)])
        self._arrivals = arrivals.recent(unsent, now_ns - arrivals.LONGEST_WAIT_NS)

    def _rank_table(self) -> Numbers:
        return counts.rank_table({rank: log.latest.batch for rank, log in self.logs.items()})

    def _oldest_ns(self) -> int:
        oldest = (log.blocks[0] for log in self.logs.values() if log.blocks)
        return min((int(block.columns[tables.TIME, 0]) for block in oldest), default=0)

    def _place(self, log: EventLog, now_ns: int) -> tuple[int, bool]:
        """Ranks that run alike stop in the same call, though each in a group of its own."""
        if now_ns - log.moved_ns < STILL_NS:
            return 0, False
        if log.rank not in self._places or self._places[log.rank].position != log.end_position:
            events = self.key_events.of(log.rank, log.first_position)
            last = events[:, events[tables.PHASE] == START][[tables.OPERATION, tables.SEQUENCE], -1:]
            place = collectives.stable_hash(repr(last.tolist()))
            self._places[log.rank] = _Place(log.end_position, place, is_in_a_call(events))
        return self._places[log.rank][1:]
