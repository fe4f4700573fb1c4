"""Turns one rank's batches into calls and segments on the hub's clock."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

from collexport.analysis import bounded
from collexport.analysis.inputs import EventRange
from collexport.analysis.stragglers.graph.critical_path import CriticalPath
from collexport.analysis.stragglers.graph.expected_waits import ExpectedWaits
from collexport.analysis.stragglers.graph.gc_pauses import GcRate
from collexport.analysis.stragglers.graph.matching import Collective, Matcher, RankCall
from collexport.analysis.stragglers.graph.segment import Segment
from collexport.protocol import events
from collexport.protocol.events import DEVICE, NO_PEER, SECOND_NS, START, UNTIMED, WAIT, Batch, Event, Group

# Asynchronous calls that a WAIT or an END may still refer to.
MAX_RECENT_CALLS = 1024
_NEW_GROUP = int(events.Operation.NEW_GROUP)


class RankIngest:
    def __init__(
        self,
        first: Batch,
        matcher: Matcher,
        path: CriticalPath,
        label: Callable[[str], str],
        expected_waits: ExpectedWaits,
    ) -> None:
        self.latest = first
        self.has_untimed_device = False
        self.timeline = path.timeline(first.source.rank)
        self._rank = first.source.rank
        self._dropped, self._uncertainty_ns = first.dropped * first.is_abridged, 0
        self._groups = OrderedDict[int, Group]()
        self._follows_gap = False  # true if events were left out since the rank's latest segment
        self._first_ns, self._first_collections = first.until_ns, first.gc_collections[0]
        self._matcher = matcher
        self._path = path
        self._label = label
        self._expected_waits = expected_waits
        self._next_position = 0
        self._replay: list[RankCall] = []  # the calls of the latest replay of a CUDA graph
        self._recent: OrderedDict[int, RankCall] = OrderedDict()

    def gc_rate(self) -> GcRate:
        seconds = max(1, self.latest.until_ns - self._first_ns) / SECOND_NS
        collections = self.latest.gc_collections[0] - self._first_collections
        step_ns = self._path.step_ns if self.latest.is_abridged else self.timeline.steps.period_ns
        return GcRate(step_ns, collections / seconds)

    def add(self, batch: Batch, offset_ns: int, uncertainty_ns: int) -> Iterator[Collective]:
        """Yields the collectives that this rank was the last to report."""
        self.latest = batch
        until_ns = batch.until_ns + offset_ns
        if batch.dropped > self._dropped:
            self.timeline.dropped_at_ns = until_ns
        self._dropped = batch.dropped
        self.timeline.pauses.add(batch.pauses, offset_ns)
        self.timeline.samples.add(batch, offset_ns)
        self.timeline.steps.optimizer_steps_ns.extend(end.time_ns + offset_ns for end in batch.steps[-1:])
        is_abridged = batch.is_abridged
        self._uncertainty_ns = uncertainty_ns + (batch.device.uncertainty_ns if batch.device else 0)
        if batch.device is not None:
            self.has_untimed_device = bool(batch.device.problem)
        for group in batch.groups:
            bounded.put(self._groups, group.index_on_rank, group._replace(label=self._label(group.label)))

        for event in batch.events(since=self._next_position):
            time_ns = event.time_ns + offset_ns
            if event.phase in (events.EXPECT, events.UNEXPECT):
                self._expected_waits.set(self._rank, event.phase == events.EXPECT, time_ns)
            elif is_abridged:
                self._learn_program(event, time_ns)
            elif (call := self._apply(event, time_ns)) is None or call.collective is not None:
                continue  # a receive from any source can be matched only at its end
            elif completed := self._matcher.join(call, event):
                yield completed
        self._next_position = max(self._next_position, batch.end_position)
        self._expected_waits.set(self._rank, batch.expects_wait, until_ns)  # in case its event was dropped

    def add_sampled(self, fetched: EventRange) -> Iterator[Collective]:
        """Does the work of `add` for one range of fetched events."""
        if not fetched.continues:
            self.interrupt()
        for *fields, transfer_ns in fetched.usual:
            if (call := self._new_call(Event(*fields), 0)) is not None:
                self.timeline.note_usual_transfer(call, transfer_ns)
        for *fields, last_rank, last_ns in fetched.events:
            event = Event(*fields)
            if event.phase == events.GAP:
                self.interrupt()
            elif event.phase == WAIT and event.call not in self._recent:
                self._restore_start(event, last_rank, last_ns)
            if (call := self._apply(event, event.time_ns)) is None:
                continue
            if call.collective is None and (completed := self._matcher.join(call, event)):
                yield completed
            if last_rank != NO_PEER and call.collective is not None and not call.collective.complete:
                call.collective.close(call, last_rank, last_ns)
                yield call.collective

    def interrupt(self) -> None:
        self._follows_gap = True
        self._recent.clear()
        self._replay = []

    def _restore_start(self, wait: Event, last_rank: int, last_ns: int) -> None:
        """Makes up a call whose START was left out. It ends at once, unless an END follows."""
        # It began no later than the last arrival.
        start_ns = min(wait.time_ns, last_ns - (last_rank != self._rank))
        if last_rank == NO_PEER or (call := self._new_call(wait, start_ns)) is None:
            self._follows_gap = True  # or the wait would pass for work
            return
        call.kind_id, call.end_ns, call.has_ended = self.timeline.kind_id(call), wait.time_ns + 1, True
        self._recent[wait.call] = call

    def _apply(self, event: Event, time_ns: int) -> RankCall | None:
        """Returns the event's call, brought up to date, or None if it has none or its START was dropped."""
        if event.phase == START:
            if (call := self._new_call(event, time_ns)) is not None:
                self._add_segment(call, event, time_ns)
                if event.flags & events.REPLAY:
                    self._join_replay(call)
                self._recent[event.call] = call
                while len(self._recent) > MAX_RECENT_CALLS:
                    self._recent.popitem(last=False)
            return call
        if event.phase > events.END or (call := self._recent.get(event.call)) is None:
            return None
        if event.phase == WAIT:
            call.wait_ns = time_ns
            self._add_segment(call, event, time_ns)
            return call
        call.has_ended = True
        if not event.flags & (UNTIMED | events.FAILED):
            call.end_ns = max(time_ns, call.start_ns)
            if not event.flags & DEVICE:
                call.delayed_since_ns = self.timeline.pauses.delaying_since(call.end_ns)
        elif event.flags & DEVICE:
            call.ended_by_ns = time_ns
        if event.flags & events.BLOCKING:
            del self._recent[event.call]
        return call

    def _join_replay(self, call: RankCall) -> None:
        """Groups the calls of one replay of a CUDA graph, which all start before any of them ends."""
        if any(other.has_ended or other.dropped != call.dropped for other in self._replay):
            self._replay = []
        self._replay.append(call)
        call.replayed_with = self._replay

    def _new_call(self, start: Event, time_ns: int) -> RankCall | None:
        if start.operation == _NEW_GROUP or (group := self._groups.get(start.group)) is None:
            return None
        self.has_untimed_device |= bool(start.flags & UNTIMED) and self.latest.device is None
        return RankCall(self._rank, start, group, time_ns, self._uncertainty_ns, self._dropped)

    def _add_segment(self, call: RankCall, event: Event, time_ns: int) -> None:
        lead_ns = event.flags >> events.LEAD_SHIFT if event.flags & (DEVICE | UNTIMED) == DEVICE else None
        is_wait, is_exact, is_gap = event.phase == WAIT, not event.flags & events.INEXACT, self._follows_gap
        self._path.add(Segment(self._rank, call, time_ns, is_wait, event.backward, is_gap, lead_ns, is_exact))
        self._follows_gap = False

    def _learn_program(self, event: Event, time_ns: int) -> None:
        """Notes the rank's kinds of call, which must be known before any of its events are fetched."""
        if event.phase == START and (call := self._new_call(event, time_ns)):
            self.timeline.kind_id(call)
            if event.operation in events.POINT_TO_POINT:
                self._path.pipelines.note(self._rank, event, time_ns)
