"""Turns bottlenecks and slowdowns into findings, which keep their id for as long as they are active."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from collexport.analysis import thresholds
from collexport.analysis.steps.bottlenecks import find_bottlenecks
from collexport.analysis.steps.messages import Onset, bottleneck_finding, slowdown_finding
from collexport.analysis.steps.period import Period
from collexport.analysis.steps.slowdowns import Slowdown, StepTimes
from collexport.analysis.stragglers.attribution.root_cause import CONTENTION
from collexport.analysis.stragglers.detector import StragglerVerdict
from collexport.protocol.events import SECOND_NS, JobInfo
from collexport.report import SHARES, Cause, Finding, Kind, Share


@dataclass(frozen=True)
class PaceVerdict:
    findings: tuple[Finding, ...] = ()
    doubt: str = ""  # why the job may not be healthy even without a finding
    best_step_ns: float | None = None
    is_undecided: bool = False  # the next periods will show whether there is a bottleneck


class PaceDetector:
    def __init__(self, job: JobInfo) -> None:
        self._least = thresholds.LARGE_RATIO * job.min_lost_fraction
        self._warm_up_ns = min(
            thresholds.LASTING_SPAN * job.window_seconds * SECOND_NS, thresholds.BOTTLENECK_NS / 2
        )
        self._accepted = job.accept.split(",")
        self._onsets: dict[tuple[Kind, Cause | None], Onset] = {}
        self._numbers = itertools.count(1)

    def verdict(
        self, periods: Sequence[Period], late: StragglerVerdict, date_of: Callable[[int], str]
    ) -> PaceVerdict:
        """`periods` are the run's final ones, and `late` is the verdict on its stragglers."""
        earlier, self._onsets = self._onsets, {}

        def onset(kind: Kind, cause: Cause | None, first: Period) -> Onset:
            self._onsets[kind, cause] = earlier.get((kind, cause)) or Onset(
                f"{kind}-{next(self._numbers)}", date_of(first.begin_ns), first.first_step
            )
            return self._onsets[kind, cause]

        judged = [period for period in periods if 10 * period.sums.expected_ns <= period.sums.length_ns]
        warm = [period for period in judged if not self._is_warm_up(period, periods[0])]
        active = [cause for _, cause in earlier if cause]
        candidates = list(find_bottlenecks(warm, self._least, active, late))
        times = StepTimes(judged)
        slowdown = times.slowdown(self._least, ("slowdown", None) in earlier)
        findings = []
        for found in (candidate for candidate in candidates if candidate.has_lasted):
            explains = slowdown and 2 * _growth(slowdown, _shares_of(found.cause)) > slowdown.lost_fraction
            began = onset("bottleneck", found.cause, found.first)
            findings.append(bottleneck_finding(found, began, slowdown if explains else None))
        if slowdown and self._is_unexplained(slowdown, [*late.findings, *findings], late):
            findings.append(slowdown_finding(slowdown, onset("slowdown", None, slowdown.first)))
        is_open = any(found.cause not in (*CONTENTION, *self._accepted) for found in candidates)
        doubt = "all ranks have just begun to lose time, and it is not yet known whether that lasts" * is_open
        shown = (f for f in findings if (f.kind if f.kind == "slowdown" else f.cause) not in self._accepted)
        is_undecided = len(warm) <= thresholds.MIN_REPEATS + 1 or (is_open and not findings)
        return PaceVerdict(tuple(shown), doubt, times.best_ns(), is_undecided)

    def _is_warm_up(self, period: Period, first: Period) -> bool:
        """Caches fill and kernels get compiled in a job's first seconds, or first steps."""
        steps = period.first_step - first.first_step + 1
        return period.begin_ns - first.begin_ns < self._warm_up_ns or steps < thresholds.MIN_REPEATS

    def _is_unexplained(
        self, slowdown: Slowdown, findings: Sequence[Finding], late: StragglerVerdict
    ) -> bool:
        """A finding explains the growth of the shares that it is about, up to its cost."""
        shares: set[Share] = {"waiting", *(share for f in findings for share in _shares_of(f.cause))}
        if any(finding.kind == "slow_transfer" for finding in findings):
            shares.add("communication")
        # Stragglers that hide each other cost more together than their findings say.
        cost = max(
            late.lost_fraction * bool(late.findings), sum(finding.lost_fraction for finding in findings)
        )
        # Waits for cores come and go with other load, and are a bottleneck of their own if they last.
        explained = max(
            min(cost, _growth(slowdown, shares) + thresholds.STANDARD_ERRORS * slowdown.share_error),
            slowdown.starved_ns / slowdown.now_ns,
        )
        rest = slowdown.lost_fraction - explained
        return rest >= max(explained, thresholds.HYSTERESIS * self._least)


def _shares_of(cause: Cause) -> set[Share]:
    """Returns the shares in which time that is lost to this cause can show."""
    own = [share for share in SHARES if share == cause != "unknown"]
    return {"waiting", *(own or ("compute", "blocked", "communication", "unknown"))}


def _growth(slowdown: Slowdown, shares: set[Share]) -> float:
    return max(0.0, sum(slowdown.growth_ns[share] for share in shares)) / slowdown.now_ns
