"""Turns the records of queued calls into events, as the device reaches them. It never waits for that."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, takewhile
from operator import attrgetter

from collexport.probe.device.event_pool import POOL_SIZE, Marks
from collexport.probe.device.point import Point
from collexport.probe.device.times import Times
from collexport.protocol.events import DEVICE, END, FAILED, LEAD_SHIFT, START, UNTIMED, WAIT

# On a device that has not waited, the marks before and after a wait are no further apart than this.
BACK_TO_BACK_NS = 100_000
READ_AT_ONCE = 256


class Reader:
    """STARTs and WAITs come out in the order of the program, which is the same on all ranks."""

    def __init__(self, marks: Marks, times: Times, lose: Callable[[int, int], None]) -> None:
        """`lose` is told the phase and the call of each record that has no mark."""
        self.times = times
        self.lost = 0  # up to the points that were handed out
        self._marks = marks
        self._lose = lose
        self._queue: deque[Point] = deque()
        self._ends: list[Point] = []  # of calls that the device has reached
        self._starts: dict[int, Point] = {}  # of calls that have no END yet
        self._order_ns = 0

    @property
    def is_idle(self) -> bool:
        return not (self._queue or self._ends)

    @property
    def behind_since_ns(self) -> int | None:
        """When the host queued the first point that the device has not reached."""
        return self._queue[0].queued_ns if self._queue else None

    def add(self, records: Iterable[Sequence[int]], needs_marks: bool) -> None:
        for phase, queued_ns, flags, backward, call, *rest in records:
            mark, flags = divmod(flags, 1 << LEAD_SHIFT)
            point = Point(phase, queued_ns, flags, mark, backward, call, rest, queued_ns)
            if phase == END:
                point.start = self._starts.pop(call, None)
            is_unmarked = needs_marks and not (mark or flags & (UNTIMED | FAILED))
            if is_unmarked or (phase == END and point.start is None):
                self._drop(point)
                continue
            if phase == START:
                self._starts[call] = point
                if len(self._starts) > POOL_SIZE:
                    del self._starts[next(iter(self._starts))]
            elif phase == WAIT and call in self._starts:
                self._starts[call].wait = point
            self._queue.append(point)

    def reached(self) -> list[Point]:
        passed = self._pass()
        open_ends = self._ends + [point for point in passed if point.phase == END]
        self._read(open_ends, in_order=False)
        ends = [end for end in open_ends if not end.mark]
        self._ends = [end for end in open_ends if end.mark]
        for _ in passed:
            self.lost += self._queue.popleft().lost_after
        points = [point for point in passed if point.phase != END]
        for point in (*points, *ends):
            self._time(point)
        return sorted(points + ends, key=attrgetter("order_ns"))

    def give_up(self) -> list[Point]:
        """All that is left, with the times of the host."""
        points = sorted((*self._queue, *self._ends), key=attrgetter("queued_ns"))
        self.lost += sum(point.lost_after for point in self._queue)
        self._queue, self._ends = deque(), []
        for point in points:
            point.time_ns, point.flags = point.queued_ns, (point.flags | UNTIMED) & ~DEVICE
            if point.mark:
                self._marks.release(point.mark)
        return points

    def _drop(self, point: Point) -> None:
        """It counts only once the device is there, or the gap would hide a hang that comes before."""
        if point.mark:
            self._marks.release(point.mark)
        if self._queue:
            self._queue[-1].lost_after += 1
        else:
            self.lost += 1
        self._lose(point.phase, point.call)

    def _pass(self) -> list[Point]:
        """The head of the queue, up to the first START or WAIT that the device has not reached."""
        ordered = (point for point in self._queue if point.phase != END)
        while some := list(islice(ordered, READ_AT_ONCE)):
            self._read(some, in_order=True)
            if any(point.mark for point in some):
                break
        return list(takewhile(lambda point: point.phase == END or not point.mark, self._queue))

    def _read(self, points: list[Point], in_order: bool) -> None:
        if marked := [point for point in points if point.mark]:
            self.times.read(marked, in_order)

    def _time(self, point: Point) -> None:
        if point.device_ns is not None:
            point.time_ns = self.times.host_ns(point.device_ns)
        if (start := point.start) is None:
            point.order_ns = self._order_ns = max(self._order_ns, point.time_ns)
            return
        point.time_ns = max(point.time_ns or point.queued_ns, start.time_ns)
        point.order_ns = max(point.time_ns, start.order_ns)
        if not (point.flags & FAILED or self._is_true_end(point, start)):
            point.flags |= UNTIMED

    def _is_true_end(self, end: Point, start: Point) -> bool:
        if end.device_ns is None:
            return False
        if start.wait is None:
            # An earlier one was marked on a stream that the call has left.
            return start.device_ns is None or end.device_ns >= start.device_ns - 2 * self.times.uncertainty_ns
        # A mark behind the caller's wait is the end only if the device, and not the host, was held up there.
        was_held = start.wait.device_ns is not None and end.device_ns - start.wait.device_ns > BACK_TO_BACK_NS
        return was_held and end.time_ns - end.queued_ns > self.times.uncertainty_ns
