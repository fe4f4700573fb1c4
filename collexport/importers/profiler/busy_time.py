"""Keeps the periods in which a rank was seen to work. A trace has millions, so they are held in arrays."""

from typing import Any

import numpy as np

# A shorter gap between two kernels or operators is the cost of launching the second.
MIN_GAP_NS = 20_000


class BusyTime:
    def __init__(self, periods: Any) -> None:
        """`periods` has the beginning and the end of each in turn. They may overlap, in any order."""
        pairs = np.asarray(periods, np.int64).reshape(-1, 2)
        pairs = pairs[np.argsort(pairs[:, 0])]
        begins, ends = pairs[:, 0], np.maximum.accumulate(pairs[:, 1])
        is_first = np.append(True, begins[1:] > ends[:-1] + MIN_GAP_NS)[: len(pairs)]
        self._begins, self._ends = begins[is_first], ends[np.roll(is_first, -1)]
        self._totals = np.append(0, np.cumsum(self._ends - self._begins))

    def total_ns(self, begin_ns: int, end_ns: int) -> int:
        return self._until_ns(end_ns) - self._until_ns(begin_ns)

    def time_after(self, begin_ns: int, work_ns: int) -> int:
        """Returns the first moment by which this much work has been done since `begin_ns`."""
        wanted_ns = min(self._until_ns(begin_ns) + work_ns, int(self._totals[-1]))
        if not (count := int(self._totals.searchsorted(wanted_ns))):
            return begin_ns
        return max(begin_ns, int(self._ends[count - 1] - self._totals[count] + wanted_ns))

    def gap_at(self, time_ns: int, limits: tuple[int, int]) -> tuple[int, int]:
        """Returns the idle period around this time, within limits. It is empty if the rank was at work."""
        count = int(self._begins.searchsorted(time_ns))
        begin_ns = max(limits[0], int(self._ends[count - 1])) if count else limits[0]
        end_ns = min(limits[1], int(self._begins[count])) if count < len(self._begins) else limits[1]
        return (begin_ns, end_ns) if begin_ns <= time_ns else (time_ns, time_ns)

    def _until_ns(self, time_ns: int) -> int:
        count = int(self._begins.searchsorted(time_ns))
        return int(self._totals[count] - max(0, self._ends[count - 1] - time_ns)) if count else 0
