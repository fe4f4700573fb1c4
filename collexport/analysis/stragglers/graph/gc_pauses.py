"""A rank's recent GC pauses, by time."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import attrgetter

from collexport.protocol.events import MILLISECOND_NS, Pause

MAX_PAUSES = 100_000
# Stamping a call's end needs the GIL. A pause of this length delays that visibly, and after it
# the collecting thread may keep the GIL for the interpreter's switch interval.
DELAYING_NS = MILLISECOND_NS
SWITCH_NS = 6 * MILLISECOND_NS
_START, _END = attrgetter("start_ns"), attrgetter("end_ns")


class Pauses:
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

    def holding_up(self, stamp_ns: int) -> int | None:
        """The start of the pause that a stamp may have had to wait for."""
        if not (self._pauses and (pauses := self.overlapping(stamp_ns - SWITCH_NS, stamp_ns))):
            return None
        return next(
            (pause.start_ns for pause in pauses if pause.end_ns - pause.start_ns >= DELAYING_NS), None
        )

    def total_ns(self, begin_ns: int, end_ns: int) -> int:
        if not self._pauses:
            return 0
        return sum(
            min(p.end_ns, end_ns) - max(p.start_ns, begin_ns) for p in self.overlapping(begin_ns, end_ns)
        )
