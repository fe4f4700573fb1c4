"""Turns one rank's batches into calls and stretches on the hub's clock."""

from collections import OrderedDict
from collections.abc import Iterator

from collexport.analysis.slow import gc_advice
from collexport.analysis.slow.excuses import Excuses
from collexport.analysis.slow.matching import Call, Collective, Matcher
from collexport.analysis.slow.path import CriticalPath
from collexport.analysis.slow.stretch import Stretch
from collexport.analysis.totals import Totals
from collexport.events import (
    BLOCKING,
    END,
    EXPECT,
    FAILED,
    SECOND_NS,
    START,
    UNEXPECT,
    UNTIMED,
    WAIT,
    Batch,
    Event,
    Operation,
)
from collexport.report import RankInfo

# Asynchronous calls that a WAIT or an END may still refer to.
MAX_RECENT_CALLS = 1024


class Intake:
    def __init__(
        self, first: Batch, matcher: Matcher, path: CriticalPath, totals: Totals, excuses: Excuses
    ) -> None:
        self.latest = first
        self.until_ns = 0
        self.collectives = 0
        self.dropped_at_ns: int | None = None
        self.on_accelerator = False
        self.timeline = path.timeline(first.source.rank)
        self._dropped = 0
        self._first = first.until_ns, first.gc_collections[0]
        self._matcher = matcher
        self._path = path
        self._totals = totals
        self._excuses = excuses
        self._next_position = 0
        self._recent: OrderedDict[int, Call] = OrderedDict()

    def info(self) -> RankInfo:
        source = self.latest.source
        return RankInfo(
            rank=source.rank,
            node=source.node,
            host=source.host,
            pid=source.pid,
            collectives=self.collectives,
            dropped=self.latest.dropped,
            capture=source.capture,
            timing="host",
        )

    def pace(self) -> gc_advice.Pace:
        seconds = max(1, self.latest.until_ns - self._first[0]) / SECOND_NS
        collections = self.latest.gc_collections[0] - self._first[1]
        return gc_advice.Pace(self.timeline.steps.period_ns, collections / seconds)

    def add(self, batch: Batch, offset_ns: int, uncertainty_ns: int) -> Iterator[Collective]:
        """Yields the collectives that this rank was the last to report."""
        self.latest = batch
        self.until_ns = batch.until_ns + offset_ns
        if batch.dropped > self._dropped:
            self.dropped_at_ns = self.until_ns
        self._dropped = batch.dropped
        self.timeline.pauses.add(batch.pauses, offset_ns)
        self.timeline.samples.add(batch.samples, offset_ns)
        groups = {g.index_on_rank: g._replace(label=self._totals.label(g.label)) for g in batch.groups}

        rank, recent, new_group = batch.source.rank, self._recent, int(Operation.NEW_GROUP)
        for event in batch.events(since=self._next_position):
            phase, time_ns, call = event.phase, event.time_ns + offset_ns, recent.get(event.call)
            if phase in (EXPECT, UNEXPECT):
                self._excuses.set(rank, phase == EXPECT, time_ns)
            if phase > END or event.operation == new_group:
                continue
            if phase == START and event.group in groups:
                self._start(
                    call := Call(rank, event, groups[event.group], time_ns, uncertainty_ns, batch.dropped)
                )
            elif call is None:  # its START was dropped
                continue
            elif phase == WAIT:
                call.waited_for = True
                self._path.add(Stretch(rank, call, time_ns, True, event.backward))
            elif phase == END:
                self._end(call, event, time_ns)
            # A receive from any source can be matched only at its end.
            if call.collective is None and (completed := self._matcher.join(call, event)):
                yield completed
        self._next_position = max(self._next_position, batch.end_position)
        self._excuses.set(rank, batch.expects_wait, self.until_ns)  # in case its event was dropped

    def _start(self, call: Call) -> None:
        event = call.start
        self.collectives += 1
        self.on_accelerator |= bool(event.flags & UNTIMED)
        self._totals.traffic_of(event.operation, call.group.label).nbytes += event.nbytes
        self._path.add(Stretch(call.rank, call, call.start_ns, False, event.backward))
        self._recent[event.call] = call
        if len(self._recent) > MAX_RECENT_CALLS:
            self._recent.popitem(last=False)

    def _end(self, call: Call, event: Event, time_ns: int) -> None:
        call.over = True
        if not event.flags & (UNTIMED | FAILED):
            call.end_ns = max(time_ns, call.start_ns)
            call.held_since_ns = self.timeline.pauses.holding_up(call.end_ns)
            self._totals.traffic_of(event.operation, call.group.label).add_duration(
                call.end_ns - call.start_ns
            )
        if event.flags & BLOCKING:
            del self._recent[event.call]
