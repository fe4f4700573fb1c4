"""Keeps a rank's recent garbage collection (GC) pauses, and looks them up by time."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from collexport.protocol.events import MILLISECOND_NS, Pause

MAX_PAUSES = 100_000
# Stamping a call's end needs the GIL. A pause of this length delays that visibly, and after it
# the collecting thread may keep the GIL for the interpreter's switch interval.
LONG_PAUSE_NS = MILLISECOND_NS
GIL_SWITCH_NS = 6 * MILLISECOND_NS
_START, _END = attrgetter("start_ns"), attrgetter("end_ns")


class GcRate(NamedTuple):
    step_ns: int  # 0 if it is not known
    young_collections_per_second: float


class GcPauses:
    def __init__(self) -> None:
        self._pauses: list[Pause] = []

    def add(self, pauses: Iterable[Pause], offset_ns: int) -> None:
        self._pauses += (
            Pause(p.start_ns + offset_ns, p.end_ns + offset_ns, p.generation, p.where) for p in pauses
        )
        del self._pauses[:-MAX_PAUSES]

    def forget(self, before_ns: int) -> None:
        del self._pauses[: bisect_right(self._pauses, before_ns, key=_END)]

    def overlapping(self, begin_ns: int, end_ns: int) -> list[Pause]:
        first = bisect_right(self._pauses, begin_ns, key=_END)
        return self._pauses[first : bisect_left(self._pauses, end_ns, key=_START)]

    def delaying_since(self, stamp_ns: int) -> int | None:
        """Returns the start of a pause that may have delayed this timestamp."""
        for pause in self.overlapping(stamp_ns - GIL_SWITCH_NS, stamp_ns) if self._pauses else ():
            if pause.end_ns - pause.start_ns >= LONG_PAUSE_NS:
                return pause.start_ns
        return None

    def total_ns(self, begin_ns: int, end_ns: int) -> int:
        if not self._pauses:
            return 0
        pauses = self.overlapping(begin_ns, end_ns)
        return sum(min(pause.end_ns, end_ns) - max(pause.start_ns, begin_ns) for pause in pauses)
