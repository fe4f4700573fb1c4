"""Infers which of its calls a rank waited for between two segments, since many waits leave no WAIT event."""

from collections import OrderedDict, deque

from collexport.analysis import bounded
from collexport.analysis.stragglers.graph.matching import RankCall
from collexport.analysis.stragglers.graph.segment import Segment
from collexport.protocol import events
from collexport.protocol.events import MAX_POLL_GAP_NS, MILLISECOND_NS, NO_BACKWARD, POINT_TO_POINT

# A `wait()` that returns sooner than this, with everybody there already, did not block.
BLOCKED_NS = MILLISECOND_NS
# A side stream that gets to a call this much sooner than the main one has run ahead of it.
AHEAD_NS = MILLISECOND_NS
# A device that goes on this soon after a call has ended was waiting for that.
RESUMED_NS = 2 * MILLISECOND_NS
MAX_OPEN_CALLS = 1024


class AwaitedCalls:
    """Keeps the calls that one rank may still wait for. It must be given the rank's segments in order."""

    def __init__(self) -> None:
        self.explicit_kinds = OrderedDict[tuple[int, bool], bool]()  # the kinds of call that have had a WAIT
        self._unwaited: deque[RankCall] = deque(maxlen=MAX_OPEN_CALLS)  # asynchronous, with no WAIT yet
        self._in_flight: list[RankCall] = []  # calls that never get a WAIT, and may still run
        self._on_side_streams: list[RankCall] = []  # the main stream's waits for these leave no event
        self._batched: list[RankCall] = []  # the calls so far of a wait for several

    def interrupt(self) -> None:
        self._unwaited.clear()

    def between(self, before: Segment, segment: Segment) -> list[RankCall]:
        """Returns the calls that the rank waited for between the two segments, with a WAIT or without."""
        awaited: list[RankCall] = []
        call = before.call
        if call.start.flags & events.UNSEEN_WAIT:
            calls, self._in_flight = [*self._in_flight[-MAX_OPEN_CALLS:], call], []
            for call in calls:
                is_over = call.has_ended and (call.end_ns or 0) <= segment.end_ns
                (awaited if is_over else self._in_flight).append(call)
            return awaited
        if before.lead_ns is not None:
            awaited += self._side_stream_waits(before, segment)
        if before.ends_in_wait and _wait_kind(call) not in self.explicit_kinds:
            bounded.put(self.explicit_kinds, _wait_kind(call), True)
        if not call.start.flags & events.SIDE_STREAM:
            if before.ends_in_wait or call.start.flags & events.BLOCKING:
                awaited.append(call)
            elif call.start.operation not in POINT_TO_POINT:
                self._unwaited.append(call)

        # DDP waits in C++, where we cannot see it: for its buckets when the backward pass is over,
        # and for other calls at once.
        running_pass = None if segment.backward == NO_BACKWARD else segment.backward
        while self._unwaited and self._unwaited[0].start.backward != running_pass:
            call = self._unwaited.popleft()
            is_implicit = call.wait_ns is None and _wait_kind(call) not in self.explicit_kinds
            if is_implicit and ((done_ns := call.done_ns()) is None or done_ns <= segment.end_ns):
                awaited.append(call)

        # A device waits for the messages of one batch at once, and for the calls of one graph's replay.
        awaited, self._batched = self._batched + awaited, []
        are_waits = segment.lead_ns is not None and before.ends_in_wait and segment.ends_in_wait
        is_batch = are_waits and segment.end_ns - before.end_ns < BLOCKED_NS
        if is_batch or before.call in segment.call.replayed_with:
            awaited, self._batched = [], awaited
        return awaited

    def _side_stream_waits(self, before: Segment, segment: Segment) -> list[RankCall]:
        """Returns the calls on side streams, as FSDP2 makes them, that the main stream waited for.

        If such a wait came after the segment's work, the end of the work is masked (see `MaskedWork`).
        """
        if before.call.start.flags & events.SIDE_STREAM and not before.ends_in_wait:
            self._on_side_streams.append(before.call)
        calls, self._on_side_streams, awaited = self._on_side_streams[-MAX_OPEN_CALLS:], [], []
        for call in calls:
            if call.end_ns is None or call.end_ns > segment.end_ns + _end_error_ns(call, before):
                if call.end_ns is not None or not call.has_ended:
                    self._on_side_streams.append(call)
            elif _is_awaited_after_work(call, call.end_ns, before, segment):
                awaited.append(call)
                segment.wait.masked_since_ns, segment.end_ns = before.end_ns, max(segment.end_ns, call.end_ns)
            elif _is_awaited_before_work(call, call.end_ns, before, segment) or _is_late_fetch(call, before):
                awaited.append(call)
        return awaited


def _is_awaited_before_work(call: RankCall, end_ns: int, before: Segment, segment: Segment) -> bool:
    """A call is awaited first if the host issued it only when it was needed, or its backward pass is over."""
    if call is before.call and before.ends_in_wait and before.end_ns - call.start_ns > AHEAD_NS:
        return True
    return end_ns > before.end_ns and call.start.backward not in (NO_BACKWARD, segment.backward)


def _is_awaited_after_work(call: RankCall, end_ns: int, before: Segment, segment: Segment) -> bool:
    """A call is awaited last if the segment ends with it. A late poll can put its end after the segment's."""
    ends_together = end_ns > max(before.end_ns, segment.end_ns - RESUMED_NS)
    return end_ns > segment.end_ns or (
        ends_together and not _is_awaited_before_work(call, end_ns, before, segment)
    )


def _is_late_fetch(call: RankCall, before: Segment) -> bool:
    """Outside a backward pass, a call fetches what is needed next. So a member that came late held it up."""
    is_fetch = call is before.call and before.ends_in_wait and call.start.backward == NO_BACKWARD
    return is_fetch and _last_arrival_after_ns(call, before) > AHEAD_NS


def _end_error_ns(call: RankCall, before: Segment) -> int:
    """Returns how far the end of a long wait may seem to lie behind the segment that it has ended.

    That end is recorded on another stream than the segment's, and a poll may see it later still.
    """
    if _last_arrival_after_ns(call, before) <= MAX_POLL_GAP_NS:
        return 0
    return MAX_POLL_GAP_NS if call.start.flags & events.POLLED else RESUMED_NS


def _last_arrival_after_ns(call: RankCall, before: Segment) -> int:
    return 0 if call.collective is None else call.collective.last_arrival.start_ns - before.end_ns


def _wait_kind(call: RankCall) -> tuple[int, bool]:
    """Returns a key for calls that are awaited alike. It keeps DDP's buckets apart from other all-reduces."""
    return call.kind_id, call.start.backward != NO_BACKWARD
