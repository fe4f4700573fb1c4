"""A loss that is worth a finding, before it is confirmed and put in words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from collexport.analysis.stragglers.attribution.root_cause import Diagnosis
from collexport.analysis.stragglers.detection.delay_history import DelayBucket
from collexport.analysis.stragglers.detection.delay_stats import Window
from collexport.report import Cause, Kind

Key = tuple[Kind, tuple[int, ...], Cause]


@dataclass(frozen=True)
class Candidate:
    kind: Kind
    ranks: tuple[int, ...]
    diagnosis: Diagnosis
    window: Window
    lost_ns: float  # what its removal would gain
    excess_ns: float
    gc_share: float
    episodes: Sequence[DelayBucket]
    involved: tuple[int, ...]  # the ranks that have a share in it
    is_stage: bool = False
    balanced_ns: float | None = None  # what spreading it over all stages would gain

    @property
    def key(self) -> Key:
        return self.kind, self.ranks, self.diagnosis.cause

    @property
    def lost_fraction(self) -> float:
        return min(1.0, self.lost_ns / self.window.observed_ns)

    def scaled(self, factor: float) -> "Candidate":
        return replace(
            self,
            lost_ns=factor * self.lost_ns,
            excess_ns=factor * self.excess_ns,
            balanced_ns=self.balanced_ns and factor * self.balanced_ns,
        )
