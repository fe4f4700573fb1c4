"""Makes the fast minority the norm, if most ranks are slow together for a cause that is plainly waste."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from statistics import mean, median_high, stdev

from collexport.analysis import thresholds
from collexport.analysis.stragglers.attribution.root_cause import WASTE, Diagnosis, diagnose
from collexport.analysis.stragglers.attribution.wait_shares import Imbalance
from collexport.analysis.stragglers.graph.critical_path import FinalizedPath
from collexport.analysis.stragglers.graph.thread_samples import Profile

KEPT_LEADS = 32


class SlowMajority:
    """Compares one fast rank with the median rank for the proof, and with one slow rank for the cause."""

    def __init__(self) -> None:
        self.imbalance: Imbalance | None = None
        self._restart(None, 0)

    def _restart(self, pair: tuple[int, int] | None, now_ns: int) -> None:
        self.diagnosis = Diagnosis("unknown")
        self.norm: Collection[int] = ()  # the ranks that show how long the work should take
        self._pair, self._since_ns = pair, now_ns  # a slow rank and a fast one
        self._profiles = Profile(), Profile()
        self._more_paused_ns = self._lead_ns = 0
        self._leads: deque[float] = deque(maxlen=KEPT_LEADS)

    @property
    def sampled(self) -> Sequence[int]:
        return self._pair if self._pair and self.diagnosis.cause == "unknown" else ()

    def add(self, part: FinalizedPath, found: Imbalance | None, period_ns: int, least_share: float) -> None:
        """Leads are taken over periods of this length, and count only if they reach that share."""
        self.imbalance, now_ns = found, part.path[0].end_ns
        if found is None or len(found.slow) <= len(found.fast):
            self._restart(None, now_ns)
        elif not (self._pair and self._pair[0] in found.slow and self._pair[1] in found.fast):
            self._restart((found.slow[0], found.fast[0]), now_ns)
        elif part.timelines.keys() >= {*self._pair, *found.slow}:
            self._compare(part, *self._pair)
            if now_ns - self._since_ns >= period_ns:
                lead, self._lead_ns, self._since_ns = self._lead_ns / (now_ns - self._since_ns), 0, now_ns
                self._leads += [lead] * (abs(lead) >= least_share)
                self.norm = set(found.fast) if self._is_proved() else ()

    def _compare(self, part: FinalizedPath, slow_rank: int, fast_rank: int) -> None:
        lines = part.timelines
        for fast in (s for s in part.segments if s.rank == fast_rank and s.peer_sets and s.comparable):
            peers = max(fast.peer_sets, key=len)
            self._lead_ns += median_high(peer.length_ns for peer in peers) - fast.length_ns
            slow = next((peer for peer in peers if peer.rank == slow_rank), None) if self.sampled else None
            if slow and (own := lines[slow.rank].profile(slow)) and (usual := lines[fast.rank].profile(fast)):
                self._profiles[0].add(own)
                self._profiles[1].add(usual)
                self._more_paused_ns += slow.paused_ns - fast.paused_ns

    def _is_proved(self) -> bool:
        """Some rank has always been the fastest of late. Only a lead that stays as it is can be no chance."""
        if len(leads := self._leads) < thresholds.MIN_REPEATS:
            return False
        more_ns = self._profiles[0].total_ns - self._profiles[1].total_ns + self._more_paused_ns
        gc_share = max(0, self._more_paused_ns) / more_ns if more_ns > 0 else 0
        is_gc = gc_share > thresholds.MIN_CAUSE_SHARE
        self.diagnosis = Diagnosis("gc") if is_gc else diagnose(*self._profiles, 1 - gc_share, None)
        standard_error = stdev(leads) / math.sqrt(len(leads))
        return self.diagnosis.cause in WASTE and mean(leads) > thresholds.MIN_T_VALUE * standard_error
