"""When the garbage collector ran, and how often it had run at any moment."""

import gc
import sys
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic_ns

from collexport.events import GENERATIONS, MILLISECOND_NS, Pause
from collexport.probe.call_site import user_line

# Pauses that wait to be sent. Beyond this the oldest go; the totals still include them.
MAX_PAUSES = 16384
# Walking the stack costs microseconds, which only a pause of this length is worth.
LONG_PAUSE_NS = MILLISECOND_NS
# Collections per generation that can be placed in time, as a ring.
_HISTORY = 8192


class GcTimeline:
    """`on_gc` can fire inside any allocation on any thread, so nothing here takes a lock."""

    def __init__(self) -> None:
        self.collections = [0 for _ in GENERATIONS]
        self.pause_ns = [0 for _ in GENERATIONS]
        self.running_since_ns = 0
        self._starts: list[array[int]] = []
        self._pauses: deque[tuple[int, int, int, str | None]] = deque(maxlen=MAX_PAUSES)

    def install(self) -> None:
        self.collections = [stats["collections"] for stats in gc.get_stats()]
        self._starts = [array("q", [0]) * _HISTORY for _ in GENERATIONS]
        self.running_since_ns = 0
        gc.callbacks.append(self.on_gc)

    def remove(self) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(self.on_gc)

    def on_gc(self, phase: str, info: dict[str, int]) -> None:
        now = monotonic_ns()
        generation = info["generation"]
        if phase == "start":
            # Counted at the start: no event is stamped while the collector runs, but other threads
            # get their turn before the "stop" call does.
            self.running_since_ns = now
            self._starts[generation][self.collections[generation] % _HISTORY] = now
            self.collections[generation] += 1
        elif start := self.running_since_ns:
            where = user_line(sys._getframe()) if now - start >= LONG_PAUSE_NS else None
            self.pause_ns[generation] += now - start
            self._pauses.append((start, now, generation, where))
            self.running_since_ns = 0

    def take_pauses(self) -> list[Pause]:
        return [Pause(*self._pauses.popleft()) for _ in range(len(self._pauses))]

    def counts_at(self, times_ns: Sequence[int]) -> list["array[int]"]:
        """For each generation, the number of collections as of each of the times."""
        return [self._count(generation, times_ns) for generation in GENERATIONS]

    def _count(self, generation: int, times_ns: Sequence[int]) -> "array[int]":
        total = self.collections[generation]
        ring, oldest = self._starts[generation], total % _HISTORY
        # Collections that began after `total` was read have overwritten the oldest slots: leave those out.
        starts = (ring[oldest:] + ring[:oldest])[self.collections[generation] - total + 1 :]
        forgotten = total - len(starts)
        return array("q", map(forgotten.__add__, map(partial(bisect_right, starts), times_ns)))
