"""Measures the CPU time of a job's own hub, and charges it to the budget with that of the node's probes."""

import time
from collections.abc import Callable

from collexport.analysis.counters import Counters
from collexport.hub.summing.budget import CpuBudget
from collexport.protocol.wire import clock_id
from collexport.sums import counts


class CpuMeter:
    def __init__(self, setting: float, read_ns: Callable[[], int] = time.process_time_ns) -> None:
        """`setting` is CPU_BUDGET, and `read_ns` gives the CPU time of the hub."""
        self.read_ns = read_ns
        self._setting = setting
        self._clock = clock_id()
        self._budget: CpuBudget | None = None
        self._hub_ns = self._probes_ns = 0
        self._local: list[int] = []  # the ranks on the hub's node
        self._ranks = 0  # of which that is known

    def new_budget(self, world_size: int, now_ns: int) -> CpuBudget:
        """The hub's start is not charged."""
        self._budget, self._hub_ns = CpuBudget(self._setting, world_size, now_ns), self.read_ns()
        return self._budget

    def charge(self, counters: Counters, now_ns: int) -> None:
        if len(counters.sources) != self._ranks:
            self._local = [rank for rank, source in counters.sources.items() if source.clock == self._clock]
            self._ranks = len(counters.sources)
        hub_ns, probes_ns = self.read_ns(), int(counters.totals[counts.CPU_NS, self._local].sum())
        if self._budget is not None:
            self._budget.charge(now_ns, hub_ns - self._hub_ns, max(0, probes_ns - self._probes_ns))
        self._hub_ns, self._probes_ns = hub_ns, probes_ns
