"""A bounded pool of device events. collexport/native/marks.h has its twin, for the native kernel."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic_ns
from typing import Protocol, TypeVar

from collexport.probe.device import runtime
from collexport.protocol.events import MILLISECOND_NS, SECOND_NS

T = TypeVar("T")

# A call takes up to three, and a device's own queue holds about a thousand launches.
POOL_SIZE = 4096
NO_MARK = 0


class Marks(Protocol):
    """A mark is the number of an event. Any thread may record one, and one thread reads them.

    No method raises for the device, or calls its driver with the GIL held.
    """

    error: int  # the runtime's first; no mark is made after it
    has_seen_capture: bool
    poll_ns: int
    polled_ns: int  # when the latest whole poll began

    def take(self) -> int:
        """Returns a mark that somebody else will record, or NO_MARK if none is free."""

    def event(self, mark: int) -> int: ...
    def release(self, mark: int) -> None: ...

    def record(self, stream: int) -> int:
        """Returns NO_MARK if none is free, or if the stream is being captured as a graph."""

    def is_capturing(self, stream: int) -> bool: ...

    def elapsed(self, previous: int, marks: list[int], in_order: bool) -> tuple[list[float | None], int]:
        """For each, the milliseconds since the last that was reached, or None if it is not; and the time.

        `in_order` stops at the first None. It goes from one to the next, since the driver gives a float32.
        """

    def poll(self) -> None:
        """Queries events without timestamps at each multiple of `poll_ns`, until `stop_polling`."""

    def stop_polling(self) -> None: ...

    def polled(self, marks: list[int]) -> list[tuple[int, int] | None]:
        """For each, the times between which it was reached, or None if it has not been."""


@dataclass(slots=True)
class _Polled:
    event: int | None  # None once its mark has been released
    between_ns: tuple[int, int] | None = None


class PythonMarks:
    # Each poll takes the GIL, so there are half as many as the native kernel makes.
    poll_ns = 2 * MILLISECOND_NS

    def __init__(self, device: int, size: int, is_timed: bool) -> None:
        self.error = 0
        self.has_seen_capture = False
        self.polled_ns = 0
        self._device = device
        self._is_timed = is_timed
        self._events: dict[int, int] = {}
        self._free = deque(range(size, NO_MARK, -1))
        self._polled: dict[int, _Polled] = {}  # by mark
        self._unreached: dict[int, deque[_Polled]] = {}  # by stream
        self._is_stopping = False

    def take(self) -> int:
        return self._guarded(NO_MARK, self._take)

    def event(self, mark: int) -> int:
        return self._events[mark]

    def release(self, mark: int) -> None:
        if polled := self._polled.pop(mark, None):
            polled.event = None
        self._free.append(mark)

    def record(self, stream: int) -> int:
        return self._guarded(NO_MARK, lambda: self._record(stream))

    def is_capturing(self, stream: int) -> bool:
        is_capturing = self._guarded(False, lambda: runtime.is_capturing(stream))
        self.has_seen_capture |= is_capturing
        return is_capturing

    def elapsed(self, previous: int, marks: list[int], in_order: bool) -> tuple[list[float | None], int]:
        gaps_ms: list[float | None] = []
        try:
            for mark in marks:
                gaps_ms.append(runtime.elapsed_ms(self._events[previous or mark], self._events[mark]))
                if gaps_ms[-1] is not None:
                    previous = mark
                elif in_order:
                    break
        except runtime.DeviceError as error:
            self.error = self.error or error.code
        return gaps_ms, monotonic_ns()

    def poll(self) -> None:
        try:
            while not self._is_stopping:
                began_ns = monotonic_ns()
                for queue in list(self._unreached.values()):
                    while queue and ((event := queue[0].event) is None or runtime.is_reached(event)):
                        queue.popleft().between_ns = self.polled_ns, monotonic_ns()
                self.polled_ns = began_ns
                time.sleep(-monotonic_ns() % self.poll_ns / SECOND_NS)
        except runtime.DeviceError as error:
            self.error = self.error or error.code
        self._is_stopping = False

    def stop_polling(self) -> None:
        self._is_stopping = True

    def polled(self, marks: list[int]) -> list[tuple[int, int] | None]:
        return [self._polled[mark].between_ns for mark in marks]

    def _guarded(self, otherwise: T, function: Callable[[], T]) -> T:
        try:
            with runtime.on_device(self._device):
                return function()
        except runtime.DeviceError as error:
            self.error = self.error or error.code
            return otherwise

    def _take(self) -> int:
        try:
            mark = NO_MARK if self.error else self._free.pop()
        except IndexError:
            return NO_MARK
        if mark and mark not in self._events:
            self._events[mark] = runtime.new_event(0 if self._is_timed else runtime.DISABLE_TIMING)
        return mark

    def _record(self, stream: int) -> int:
        if runtime.is_capturing(stream) or not (mark := self._take()):
            return NO_MARK
        runtime.record(event := self._events[mark], stream)
        if not self._is_timed:
            self._polled[mark] = polled = _Polled(event)
            self._unreached.setdefault(stream, deque()).append(polled)
        return mark
