"""Turns one rank's batches into calls and stretches on the hub's clock."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

from collexport.analysis.inputs import BatchSummary
from collexport.analysis.stragglers.detection import messages
from collexport.analysis.stragglers.graph.critical_path import CriticalPath
from collexport.analysis.stragglers.graph.expected_waits import ExpectedWaits
from collexport.analysis.stragglers.graph.matching import Collective, Matcher, RankCall
from collexport.analysis.stragglers.graph.segment import Segment
from collexport.protocol.events import (
    BLOCKING,
    DEVICE,
    END,
    EXPECT,
    FAILED,
    GAP,
    INEXACT,
    LEAD_SHIFT,
    NO_PEER,
    POINT_TO_POINT,
    REPLAY,
    SECOND_NS,
    START,
    UNEXPECT,
    UNTIMED,
    WAIT,
    Batch,
    Event,
    Group,
    Operation,
)

# Asynchronous calls that a WAIT or an END may still refer to.
MAX_RECENT_CALLS = 1024
_NEW_GROUP = int(Operation.NEW_GROUP)


class RankIngest:
    def __init__(
        self,
        first: Batch,
        matcher: Matcher,
        path: CriticalPath,
        label: Callable[[str], str],
        excuses: ExpectedWaits,
    ) -> None:
        self.latest = first
        self.until_ns = 0
        self.dropped_at_ns: int | None = None
        self.on_accelerator = False
        self.timeline = path.timeline(first.source.rank)
        self._rank = first.source.rank
        self._dropped = self._uncertainty_ns = 0
        self._groups: dict[int, Group] = {}
        self._opens = False  # its next stretch
        self._first = first.until_ns, first.gc_collections[0]
        self._matcher = matcher
        self._path = path
        self._label = label
        self._excuses = excuses
        self._next_position = 0
        self._replay: list[RankCall] = []  # the latest
        self._recent: OrderedDict[int, RankCall] = OrderedDict()

    def pace(self) -> messages.GcRate:
        seconds = max(1, self.latest.until_ns - self._first[0]) / SECOND_NS
        collections = self.latest.gc_collections[0] - self._first[1]
        step_ns = self._path.step_ns if self.timeline.is_excerpted else self.timeline.steps.period_ns
        return messages.GcRate(step_ns, collections / seconds)

    def add(self, batch: Batch, offset_ns: int, uncertainty_ns: int) -> Iterator[Collective]:
        """Yields the collectives that this rank was the last to report."""
        self.latest = batch
        self.until_ns = batch.until_ns + offset_ns
        if batch.dropped > self._dropped:
            self.dropped_at_ns = self.until_ns
        self._dropped = batch.dropped
        self.timeline.pauses.add(batch.pauses, offset_ns)
        self.timeline.samples.add(batch, offset_ns)
        self.timeline.is_excerpted = is_abridged = isinstance(batch, BatchSummary)
        self._uncertainty_ns = uncertainty_ns + (batch.device.uncertainty_ns if batch.device else 0)
        if batch.device is not None:
            self.on_accelerator = bool(batch.device.problem)
        self._groups |= {g.index_on_rank: g._replace(label=self._label(g.label)) for g in batch.groups}

        for event in batch.events(since=self._next_position):
            time_ns = event.time_ns + offset_ns
            if event.phase in (EXPECT, UNEXPECT):
                self._excuses.set(self._rank, event.phase == EXPECT, time_ns)
            elif is_abridged:
                self._learn(event, time_ns)
            elif (call := self._take(event, time_ns)) is None or call.collective is not None:
                continue  # a receive from any source can be matched only at its end
            elif completed := self._matcher.join(call, event):
                yield completed
        if isinstance(batch, BatchSummary):
            self.timeline.waited_ns += batch.waited_ns
        self._next_position = max(self._next_position, batch.end_position)
        self._excuses.set(self._rank, batch.expects_wait, self.until_ns)  # in case its event was dropped

    def read(self, continues: bool, events: Sequence[Sequence[int]]) -> Iterator[Collective]:
        """Like `add`, for a run of an excerpt."""
        if not continues:
            self.break_off()
        for *fields, last_rank, last_ns in events:
            event = Event(*fields)
            if event.phase == GAP:
                self.break_off()
            elif event.phase == WAIT and event.call not in self._recent:
                self._recall(event, last_rank, last_ns)
            if (call := self._take(event, event.time_ns)) is None:
                continue
            if call.collective is None and (completed := self._matcher.join(call, event)):
                yield completed
            if last_rank != NO_PEER and call.collective is not None and not call.collective.complete:
                call.collective.close(call, last_rank, last_ns)
                yield call.collective

    def break_off(self) -> None:
        self._opens = True
        self._recent.clear()
        self._replay = []

    def _recall(self, wait: Event, last_rank: int, last_ns: int) -> None:
        """Its START was left out. It came no later than the last; the wait ends at once, or at an END."""
        start_ns = min(wait.time_ns, last_ns - (last_rank != self._rank))
        if last_rank == NO_PEER or (call := self._new_call(wait, start_ns)) is None:
            self._opens = True  # or the wait would pass for work
            return
        call.lane, call.end_ns, call.over = self.timeline.lane(call), wait.time_ns + 1, True
        self._recent[wait.call] = call

    def _take(self, event: Event, time_ns: int) -> RankCall | None:
        """None if it is of no call, or its START was dropped."""
        if event.phase == START:
            if (call := self._new_call(event, time_ns)) is not None:
                self._add_stretch(call, event, time_ns)
                if event.flags & REPLAY:
                    self._join_replay(call)
                self._recent[event.call] = call
                while len(self._recent) > MAX_RECENT_CALLS:
                    self._recent.popitem(last=False)
            return call
        if event.phase > END or (call := self._recent.get(event.call)) is None:
            return None
        if event.phase == WAIT:
            call.waited_for = True
            self._add_stretch(call, event, time_ns)
            return call
        call.over = True
        if not event.flags & (UNTIMED | FAILED):
            call.end_ns = max(time_ns, call.start_ns)
            if not event.flags & DEVICE:
                call.held_since_ns = self.timeline.pauses.holding_up(call.end_ns)
        elif event.flags & DEVICE:
            call.over_ns = time_ns
        if event.flags & BLOCKING:
            del self._recent[event.call]
        return call

    def _join_replay(self, call: RankCall) -> None:
        """All calls of one replay start before any of them ends."""
        if any(other.over or other.dropped != call.dropped for other in self._replay):
            self._replay = []
        self._replay.append(call)
        call.replayed_with = self._replay

    def _new_call(self, start: Event, time_ns: int) -> RankCall | None:
        if start.operation == _NEW_GROUP or (group := self._groups.get(start.group)) is None:
            return None
        self.on_accelerator |= bool(start.flags & UNTIMED) and self.latest.device is None
        return RankCall(self._rank, start, group, time_ns, self._uncertainty_ns, self._dropped)

    def _add_stretch(self, call: RankCall, event: Event, time_ns: int) -> None:
        lead_ns = event.flags >> LEAD_SHIFT if event.flags & (DEVICE | UNTIMED) == DEVICE else None
        is_wait = event.phase == WAIT
        stretch = Segment(self._rank, call, time_ns, is_wait, event.backward, self._opens, lead_ns)
        stretch.is_exact = not event.flags & INEXACT
        self._path.add(stretch)
        self._opens = False

    def _learn(self, event: Event, time_ns: int) -> None:
        """What kind of program the rank runs must be known before an excerpt has any of it."""
        if event.phase == START and (call := self._new_call(event, time_ns)):
            self.timeline.lane(call)
            if event.operation in POINT_TO_POINT:
                self._path.pipelines.note(call)
