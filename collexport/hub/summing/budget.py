"""Keeps a job's own hub within a share of a core, by pausing the search for stragglers between slices.

The job's rate of events and each rank's waits are summed up all the time, which is cheap. When those sums
shift, the search resumes at once and borrows the CPU time, so a new fault need not wait for the next slice.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collexport.analysis.stragglers.focus import Focus
from collexport.protocol.events import SECOND_NS

# Each batch has a fixed cost, so a job with more ranks than this has a budget in proportion.
RANKS_PER_BUDGET = 8
# The ranks' own threads cannot do less, so they leave at least this share of the budget to the hub.
LEAST_HUB_SHARE = 0.5
# The hub can save up the budget of this long, and borrow that of this long.
SAVED_NS = 30 * SECOND_NS
BORROWED_NS = 150 * SECOND_NS
# One rank's share of time in waits must move by this much against another's. Noise reaches half of that.
MIN_SHIFT = 0.1
# Or the rate of events must fall by this factor within a pause.
MIN_RATE_RATIO = 1.5
# The search then lasts this many slices, unless the findings change first.
URGENT_SLICES = 3
# The sums lag, so they go on moving for this long after a finding has explained them.
SETTLING_NS = 10 * SECOND_NS
# No pause is longer than this many slices, even if the fixed costs alone exceed the budget.
MAX_PAUSE_SLICES = 24


class JobSums(NamedTuple):
    """What the job has done in the last seconds."""

    events_per_second: float
    quiet_ns: int  # since its latest event
    wait_shares: NDArray[np.float64]  # by rank


class CpuBudget:
    def __init__(self, setting: float, world_size: int, now_ns: int) -> None:
        self.share = setting * max(1, world_size / RANKS_PER_BUDGET)  # of one core
        self.is_paused = False
        self.has_unexamined_change = False  # for which there is nothing left to borrow
        self._balance_ns = self.share * SAVED_NS
        self._probes_ns = 0.0  # not yet taken from the balance
        self._now_ns = now_ns
        self._paused_ns = self._settled_ns = 0
        self._urgent_since_ns: int | None = None
        self._findings: object = frozenset()
        self._best_rate = 0.0  # in this pause, since the search itself may slow a job that has no spare core
        # These are the wait shares that the verdict explains, and those that it soon will.
        self._explained = self._examined = np.zeros(world_size)

    @property
    def is_spent(self) -> bool:
        return self._balance_ns < 0

    @property
    def is_ample(self) -> bool:
        return self._balance_ns > self.share * SAVED_NS / 2

    @property
    def is_urgent(self) -> bool:
        return self._urgent_since_ns is not None

    def charge(self, now_ns: int, hub_ns: int, probes_ns: int) -> None:
        """Takes the CPU time that the hub, and the probes on its node, have used since the last call."""
        earned_ns, self._now_ns = self.share * (now_ns - self._now_ns), now_ns
        # The ranks report less often than this is called, so their time is spread over the following calls.
        self._probes_ns += probes_ns
        paid_ns = min(self._probes_ns, (1 - LEAST_HUB_SHARE) * earned_ns)
        self._probes_ns = min(self._probes_ns - paid_ns, self.share * SAVED_NS / 2)
        balance_ns = self._balance_ns + earned_ns - hub_ns - paid_ns
        self._balance_ns = min(max(balance_ns, -self.share * BORROWED_NS), self.share * SAVED_NS)

    def decide(self, focus: Focus, sums: JobSums, is_slice_whole: bool) -> None:
        """Sets `is_paused`."""
        self._follow(focus, sums)
        if self.is_urgent or sums.quiet_ns > focus.slice_ns or (focus.is_undecided and self._can_borrow):
            self.is_paused = False
        elif self.is_paused:
            is_overdue = self._now_ns - self._paused_ns > MAX_PAUSE_SLICES * focus.slice_ns
            self.is_paused = not (self.is_ample or is_overdue)
        elif self.is_spent and is_slice_whole:
            self.pause()
        self.has_unexamined_change = self.is_paused and self._has_changed(sums)

    def pause(self) -> None:
        self.is_paused, self._paused_ns = True, self._now_ns

    @property
    def _can_borrow(self) -> bool:
        return self._balance_ns > self.share * (SAVED_NS - BORROWED_NS)

    def _follow(self, focus: Focus, sums: JobSums) -> None:
        now_ns = self._now_ns
        if focus.findings != self._findings:
            self._findings, self._urgent_since_ns = focus.findings, None
            self._settled_ns = now_ns + SETTLING_NS
        self._best_rate = max(self._best_rate, sums.events_per_second) * self.is_paused
        if now_ns < self._settled_ns:
            self._explained = sums.wait_shares
        elif self._urgent_since_ns is None:
            if self._can_borrow and self._has_changed(sums):
                self._urgent_since_ns = now_ns
        elif (done := (now_ns - self._urgent_since_ns) / (URGENT_SLICES * focus.slice_ns)) >= 1:
            self._explained, self._urgent_since_ns = self._examined, None
        elif done < 0.5:  # a later shift comes too late for this search
            self._examined = sums.wait_shares

    def _has_changed(self, sums: JobSums) -> bool:
        return (
            float(np.ptp(sums.wait_shares - self._explained)) >= MIN_SHIFT
            or self._best_rate > MIN_RATE_RATIO * sums.events_per_second
        )
