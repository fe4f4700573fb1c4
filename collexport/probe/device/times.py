"""The two ways to learn when a device has reached a mark: from its timestamp, or by polling it."""

from time import monotonic_ns
from typing import Protocol

from collexport.probe.device.clock import DeviceClock
from collexport.probe.device.event_pool import NO_MARK, Marks
from collexport.probe.device.point import Point
from collexport.protocol.events import END, INEXACT, MAX_POLL_GAP_NS, MILLISECOND_NS, POLLED


class Times(Protocol):
    @property
    def uncertainty_ns(self) -> int: ...

    def read(self, points: list[Point], in_order: bool) -> None:
        """Gives their times to those that are reached, and takes their marks."""

    def host_ns(self, device_ns: int) -> int: ...


class Timestamps:
    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._clock = DeviceClock()
        self._previous, self._device_ns = NO_MARK, 0  # the latest mark that was read, and its time

    @property
    def uncertainty_ns(self) -> int:
        return self._clock.uncertainty_ns

    def read(self, points: list[Point], in_order: bool) -> None:
        asked_ns = monotonic_ns()
        gaps_ms, seen_ns = self._marks.elapsed(self._previous, [point.mark for point in points], in_order)
        for point, gap_ms in zip(points, gaps_ms, strict=False):
            if gap_ms is None:
                point.unreached_ns = asked_ns
                continue
            point.device_ns = self._device_ns = self._device_ns + round(gap_ms * MILLISECOND_NS)
            self._clock.note(point.device_ns, point.queued_ns, point.unreached_ns, seen_ns)
            if self._previous:
                self._marks.release(self._previous)
            self._previous, point.mark = point.mark, NO_MARK

    def host_ns(self, device_ns: int) -> int:
        return self._clock.host_ns(device_ns)


class Polls:
    """A time is the middle of a period between polls.

    A node's ranks poll at the same moments, so those that arrive together get the same time, and one that
    is late by a tenth of a period is late by a whole one in a tenth of the calls. Where a poll was
    delayed, a start is taken as early and an end as late as it can have been, so that neither makes the
    rank look slow.
    """

    def __init__(self, marks: Marks) -> None:
        self.uncertainty_ns = marks.poll_ns // 2
        self._marks = marks

    def read(self, points: list[Point], in_order: bool) -> None:
        period_ns = self._marks.poll_ns
        for point, between_ns in zip(points, self._marks.polled([p.mark for p in points]), strict=True):
            if between_ns is None:
                if in_order:
                    break
                continue
            earliest_ns, latest_ns = max(between_ns[0], point.queued_ns), between_ns[1]
            within_ns = latest_ns - period_ns if point.phase == END else earliest_ns
            point.time_ns = within_ns - within_ns % period_ns + period_ns // 2
            point.flags |= POLLED
            if latest_ns - earliest_ns <= MAX_POLL_GAP_NS:
                point.device_ns = point.time_ns
            elif point.phase != END:
                point.flags |= INEXACT
            self._marks.release(point.mark)
            point.mark = NO_MARK

    def host_ns(self, device_ns: int) -> int:
        return device_ns
