"""A bounded pool of device events. collexport/native/marks.h has its twin, for the native kernel."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from time import monotonic_ns
from typing import Any, Protocol

import torch

from collexport.probe.log import error_text, pass_on_if_the_jobs

# A call takes up to three, and a device's own queue holds about a thousand launches.
POOL_SIZE = 4096
NO_MARK = 0


class Marks(Protocol):
    """A mark is the number of an event. Any thread may record one, and one thread reads them."""

    problem: str  # why no more can be made, if so
    has_seen_graph: bool

    def record(self, stream: torch.Stream) -> int:
        """NO_MARK if none is free, or if the stream is being captured as a graph."""

    def is_capturing(self, stream: torch.Stream) -> bool: ...
    def read(self, previous: int, marks: list[int], in_order: bool) -> tuple[list[float | None], int]:
        """For each, the milliseconds since the last that was reached, or None if it is not; and the time.

        `in_order` stops at the first None. It goes from one to the next, since the driver gives a float32.
        """

    def release(self, mark: int) -> None: ...


class PythonMarks:
    def __init__(self, device: torch.device, size: int, is_timed: bool) -> None:
        self.problem = ""
        self.has_seen_graph = False
        self._device = device
        self._is_timed = is_timed
        self._events: dict[int, torch.Event] = {}
        self._free = deque(range(size, NO_MARK, -1))

    def record(self, stream: torch.Stream) -> int:
        try:
            with self._on_device():
                if self.problem or self._is_capturing(stream):
                    return NO_MARK
                mark = self._free.pop()
                if mark not in self._events:
                    self._events[mark] = torch.Event(self._device, enable_timing=self._is_timed)
                self._events[mark].record(stream)
                return mark
        except (IndexError, RuntimeError) as error:
            pass_on_if_the_jobs()
            self.problem = error_text(error) if isinstance(error, RuntimeError) else self.problem
            return NO_MARK

    def is_capturing(self, stream: torch.Stream) -> bool:
        try:
            with self._on_device():
                self.has_seen_graph |= (is_capturing := self._is_capturing(stream))
                return is_capturing
        except RuntimeError as error:
            pass_on_if_the_jobs()
            self.problem = error_text(error)
            return False

    def read(self, previous: int, marks: list[int], in_order: bool) -> tuple[list[float | None], int]:
        gaps_ms: list[float | None] = []
        for mark in marks:
            if (event := self._events[mark]).query():
                gaps_ms.append(
                    self._events[previous].elapsed_time(event) if previous and self._is_timed else 0
                )
                previous = mark
            else:
                gaps_ms.append(None)
                if in_order:
                    break
        return gaps_ms, monotonic_ns()

    def release(self, mark: int) -> None:
        self._free.append(mark)

    def _is_capturing(self, stream: torch.Stream) -> bool:
        if hasattr(stream, "is_capturing"):
            return stream.is_capturing()
        # An older torch knows it only of the current stream.
        ask = getattr(torch.get_device_module(self._device), "is_current_stream_capturing", None)
        return bool(ask and ask())

    def _on_device(self) -> AbstractContextManager[Any]:
        """Recording returns to the thread's device by setting it, and that would create a context there."""
        is_there = torch.accelerator.current_device_index() == self._device.index
        return nullcontext() if is_there else torch.accelerator.device_index(self._device.index)
