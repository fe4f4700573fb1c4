"""A bounded pool of CUDA events. collexport/native/event_pool.h succeeds it under native capture."""

import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic_ns
from typing import TypeVar

from collexport.probe.device import runtime
from collexport.protocol.events import MILLISECOND_NS, SECOND_NS

T = TypeVar("T")

# A call takes up to three events, and a device's own queue holds about a thousand launches.
POOL_SIZE = 4096
NO_EVENT = 0


@dataclass(slots=True)
class _Polled:
    event: int | None  # None once the event has been released
    between_ns: tuple[int, int] | None = None


class EventPool:
    """Hands out CUDA events by id. Any thread may record one, and one thread reads them.

    No method raises for the device, or calls its driver with the GIL held.
    """

    # Each poll takes the GIL, so there are half as many as the native kernel makes.
    poll_ns = 2 * MILLISECOND_NS

    def __init__(self, device: int, size: int, has_timestamps: bool) -> None:
        self.error = 0  # the runtime's first; no event is handed out after it
        self.has_seen_capture = False
        self.polled_ns = 0  # when the latest complete poll began
        self.device, self.size, self.has_timestamps = device, size, has_timestamps
        self.handles = array("Q", [0]) * (2 * size + 1)  # by id; the upper half is for the native pool
        self._free = deque(range(size, NO_EVENT, -1))
        self._polled: dict[int, _Polled] = {}  # by event id
        self._unreached: dict[int, deque[_Polled]] = {}  # by stream
        self._is_stopping = False

    def take(self) -> int:
        """Returns an event that somebody else will record, or NO_EVENT if none is free."""
        return self._guarded(NO_EVENT, self._take)

    def handle(self, event_id: int) -> int:
        return self.handles[event_id]

    def release(self, event_id: int) -> None:
        if polled := self._polled.pop(event_id, None):
            polled.event = None
        self._free.append(event_id)

    def record(self, stream: int) -> int:
        """Returns NO_EVENT if none is free, or if the stream is being captured as a graph."""
        return self._guarded(NO_EVENT, self._record, stream)

    def is_capturing(self, stream: int) -> bool:
        is_capturing = self._guarded(False, runtime.is_capturing, stream)
        self.has_seen_capture |= is_capturing
        return is_capturing

    def elapsed(self, previous: int, ids: list[int], in_order: bool) -> tuple[list[float | None], int]:
        """Returns each event's milliseconds since the last reached one (None if unreached), and the time.

        `in_order` stops at the first None. Only short spans are measured, since the driver gives a float32.
        """
        gaps_ms: list[float | None] = []
        try:
            for event_id in ids:
                gaps_ms.append(runtime.elapsed_ms(self.handles[previous or event_id], self.handles[event_id]))
                if gaps_ms[-1] is not None:
                    previous = event_id
                elif in_order:
                    break
        except runtime.DeviceError as error:
            self.error = self.error or error.code
        return gaps_ms, monotonic_ns()

    def poll(self) -> None:
        """Queries events without timestamps at each multiple of `poll_ns`, until `stop_polling`."""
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

    def polled(self, ids: list[int]) -> list[tuple[int, int] | None]:
        """Returns the times between which each event was reached, or None if it has not been."""
        return [self._polled[event_id].between_ns for event_id in ids]

    def _guarded(self, otherwise: T, function: Callable[..., T], *arguments: int) -> T:
        try:
            if runtime.current_device() == self.device:
                return function(*arguments)
            with runtime.on_device(self.device):
                return function(*arguments)
        except runtime.DeviceError as error:
            self.error = self.error or error.code
            return otherwise

    def _take(self) -> int:
        try:
            event_id = NO_EVENT if self.error else self._free.pop()
        except IndexError:
            return NO_EVENT
        if event_id and not self.handles[event_id]:
            self.handles[event_id] = runtime.new_event(0 if self.has_timestamps else runtime.DISABLE_TIMING)
        return event_id

    def _record(self, stream: int) -> int:
        if runtime.is_capturing(stream) or not (event_id := self._take()):
            return NO_EVENT
        runtime.record(event := self.handles[event_id], stream)
        if not self.has_timestamps:
            self._polled[event_id] = polled = _Polled(event)
            self._unreached.setdefault(stream, deque()).append(polled)
        return event_id
