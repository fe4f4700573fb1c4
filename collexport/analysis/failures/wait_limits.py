"""Says how long a wait may last, given the long waits that this job has been seen to come out of."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from collexport.analysis import bounded
from collexport.analysis.thresholds import LONGER_FACTOR, MAX_BATCH_AGE_NS, RECURRENCE_FACTOR

MAX_PLACES = 64


class EndedWait(NamedTuple):
    place: Hashable
    length_ns: int
    end_ns: int


class WaitLimits:
    """A long wait raises the limit at its own place, and for any wait that follows it closely."""

    def __init__(self, hang_after_ns: int) -> None:
        self.hang_after_ns = hang_after_ns
        self._longest: OrderedDict[Hashable, EndedWait] = OrderedDict()  # by place
        self._excused_until_ns = 0

    @property
    def recent_ns(self) -> int:
        """Stacks are taken for this long before a wait is a hang, and work within that time counts."""
        return max(self.hang_after_ns // 2, MAX_BATCH_AGE_NS)

    def excuse(self, until_ns: int) -> None:
        """A wait for a rank that compiles or is in `expect_wait` says nothing of the job's other waits."""
        self._excused_until_ns = max(self._excused_until_ns, until_ns)

    def add(self, wait: EndedWait) -> None:
        length_ns = min(wait.length_ns, wait.end_ns - self._excused_until_ns)
        if LONGER_FACTOR * length_ns > self.hang_after_ns:
            known = self._longest.get(wait.place)
            longest_ns = max(length_ns, known.length_ns) if known else length_ns
            bounded.put(self._longest, wait.place, wait._replace(length_ns=longest_ns), MAX_PLACES)

    def limit_ns(self, place: Hashable, since_ns: int) -> int:
        lengths_ns = (wait.length_ns for wait in self._longest.values() if _applies(wait, place, since_ns))
        return max(self.hang_after_ns, LONGER_FACTOR * max(lengths_ns, default=0))


def _applies(wait: EndedWait, place: Hashable, since_ns: int) -> bool:
    """Ranks that come out of a wait while others stay in theirs excuse nothing."""
    remembered_ns = wait.length_ns * (RECURRENCE_FACTOR if place == wait.place else 1)
    return -wait.length_ns // 2 < since_ns - wait.end_ns < remembered_ns
