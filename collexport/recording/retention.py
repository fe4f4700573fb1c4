"""Chooses which of a run's event files to delete, so that the events around its findings stay."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from collexport.protocol.events import SECOND_NS

# The events are kept from a window before a finding appears until this long after.
AFTER_NS = 15 * SECOND_NS
# The newest events may take this share of the room, whatever the findings need.
NEWEST_SHARE = 0.25
MAX_FINDINGS = 1000


class EventFile(NamedTuple):
    path: Path
    size: int
    begin_ns: int
    end_ns: int


class Retention:
    def __init__(self) -> None:
        self._first: tuple[int, int] | None = None  # it often shows the cause of all that follow
        self._later: deque[tuple[int, int]] = deque(maxlen=MAX_FINDINGS)

    def note_finding(self, time_ns: int, window_ns: int) -> None:
        period = time_ns - window_ns, time_ns + AFTER_NS
        if self._first is None:
            self._first = period
        else:
            self._later.append(period)

    def least_needed(self, files: Sequence[EventFile], room: int) -> EventFile:
        """Takes at least two files, the oldest first, and never returns the newest."""
        older, newest_bytes = list(files[:-1]), files[-1].size
        while len(older) > 1 and (newest_bytes := newest_bytes + older[-1].size) <= NEWEST_SHARE * room:
            older.pop()
        return min(older, key=self._need)

    def _need(self, file: EventFile) -> tuple[bool, bool]:
        def overlaps(period: tuple[int, int] | None) -> bool:
            return period is not None and file.begin_ns <= period[1] and period[0] <= file.end_ns

        return overlaps(self._first), any(map(overlaps, self._later))
