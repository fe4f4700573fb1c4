"""Decides whether a job has stragglers, loses time to all its ranks in turn, or to a slow link."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from statistics import mean, median_low

from collexport.analysis.stragglers.attribution.delays import DelayOrigin
from collexport.analysis.stragglers.attribution.pipeline_stages import MIN_PERIOD_NS
from collexport.analysis.stragglers.attribution.root_cause import CONTENTION, Diagnosis, diagnose
from collexport.analysis.stragglers.attribution.what_if import Scenario
from collexport.analysis.stragglers.detection import slow_links
from collexport.analysis.stragglers.detection.delay_history import DelayBucket, profiles
from collexport.analysis.stragglers.detection.delay_stats import OTHER_REPEATS, DelayStats, Window
from collexport.analysis.stragglers.detection.significance import is_significant
from collexport.analysis.stragglers.detection.window_stats import LOAD_SLACK, WindowStats, ranks_of
from collexport.report import Cause, Kind

# A straggler costs this many times what the typical other rank does.
STAND_OUT_RATIO = 3.5
# A rank that is hardly ever late alone, beside one that costs twice as much, is late while it
# would be waiting anyway.
MIN_SOLE_SHARE = 0.25
SHADOW_RATIO = 2
# Losses do not rotate if one rank has more than this share of them.
MAX_ROTATING_SHARE = STAND_OUT_RATIO / (STAND_OUT_RATIO + 1)
# They rotate among at least this many ranks, each with at least this share of the worst one's losses.
MIN_ROTATING_RANKS = 3
MIN_INVOLVEMENT = 0.1
# An active finding need reach only this share of each threshold, so that it does not flap.
HYSTERESIS = 0.7
# Over a short time a few chance delays are a large fraction. So a loss must also be worth reporting
# if it is spread over this share of the window.
GC_MIN_SPAN = 1 / 6
OTHER_MIN_SPAN = 1 / 2
# A smaller share is enough for the causes that a noisy machine cannot mimic.
MIN_SPANS: dict[Cause, float] = {
    "gc": GC_MIN_SPAN,
    **dict.fromkeys(("data_loading", "checkpoint", "compiling", "gil_contention", "blocked"), 1 / 3),
}
# A loss must also have gone on for this share of the window.
GC_LASTING_SPAN = 1 / 15
OTHER_LASTING_SPAN = 1 / 8
# A rank without a core or the GIL does not explain transfers that have slowed by this many times its excess.
MAX_TRANSFER_RATIO = 2
# The ranks' waits for cores add up along a transfer, so this share of its excess on each can explain all.
STARVED_TRANSFER_SHARE = 0.6
# A job that keeps losing this many times what would be reported is not healthy, whoever is to blame.
UNKNOWN_RATIO = 2

FindingKey = tuple[Kind, tuple[int, ...], Cause]


@dataclass(frozen=True)
class Candidate:
    """Describes a loss that is worth a finding, before it is confirmed and put into words."""

    kind: Kind
    ranks: tuple[int, ...]
    diagnosis: Diagnosis
    window: Window
    lost_ns: float  # what its removal would gain
    excess_ns: float
    gc_share: float
    buckets: Sequence[DelayBucket]
    involved: tuple[int, ...]  # the ranks that have a share in it
    is_stage: bool = False
    balanced_ns: float | None = None  # what spreading it over all stages would gain

    @property
    def key(self) -> FindingKey:
        return self.kind, self.ranks, self.diagnosis.cause

    @property
    def lost_fraction(self) -> float:
        return min(1.0, self.lost_ns / self.window.observed_ns)

    def scaled(self, factor: float) -> "Candidate":
        lost_ns, excess_ns = factor * self.lost_ns, factor * self.excess_ns
        balanced_ns = self.balanced_ns and factor * self.balanced_ns
        return replace(self, lost_ns=lost_ns, excess_ns=excess_ns, balanced_ns=balanced_ns)


class StragglerRules:
    def __init__(self, job: WindowStats, active: Collection[FindingKey]) -> None:
        self._job = job
        self._active = active

    def candidates(self) -> list[Candidate]:
        """Only observed delays make a candidate, but its cost includes the time that dropped events hid."""
        return [found.scaled(1 / self._job.seen_share(found.window)) for found in self._observed()]

    def _observed(self) -> list[Candidate]:
        job, window, found, rest = self._job, self._job.window, [], []
        all_stats = [(group, job.stats(group, window)) for group in job.groups]
        worst_ns = max((stats.repeated_ns for _, stats in all_stats), default=0)
        least_ns = HYSTERESIS * window.min_lost_fraction * GC_MIN_SPAN * window.length_ns / 2
        for group, stats in all_stats if len(job.histories) > 1 else ():
            if stats.repeated_ns > least_ns and (usual := self._baseline_if_outlier(group, stats)):
                buckets = job.buckets(group, window)
                is_shared = sum(bucket.sole_ns for bucket in buckets) < MIN_SOLE_SHARE * stats.raw_ns
                if is_shared and SHADOW_RATIO * stats.repeated_ns < worst_ns:
                    continue
                if straggler := self._candidate("straggler", group, *usual):
                    found.append(straggler)
                    continue
            rest += group  # too little alone, but it may add up with others like it
        found += self._rotating(rest)
        # Transfers need cores and the GIL too, so a rank that lacks them slows those of all.
        for candidate in found:
            more_ns = sum(bucket.other_ns for bucket in candidate.window.within(job.history.transfers))
            if candidate.diagnosis.cause in CONTENTION and more_ns < MAX_TRANSFER_RATIO * candidate.excess_ns:
                return found  # no link is to blame, and `ContentionModel` adds them to that rank's cost
        return [*found, *self._slow_transfer()]

    def lost_fraction(self, candidates: Sequence[Candidate]) -> float:
        """Returns the share of its time that the job would gain if all ranks were equally fast."""
        fractions = [c.lost_fraction for c in candidates if c.kind != "slow_transfer"]
        has_straggler = any(c.kind == "straggler" for c in candidates)
        scenario = Scenario.FAST_RANKS if has_straggler else Scenario.EQUAL_RANKS
        for window in {self._job.window, *(candidate.window for candidate in candidates)}:
            buckets = self._job.buckets(list(self._job.histories), window)
            other_ns = max(0.0, sum(bucket.other_ns for bucket in buckets) - self._job.jitter_ns(window))
            excess_ns = sum(bucket.gc_ns for bucket in buckets) + other_ns
            gain_ns = self._job.gain_ns(scenario, excess_ns, window)
            seen_ns = self._job.seen_share(window) * window.observed_ns
            fractions.append((excess_ns if gain_ns is None else gain_ns) / seen_ns)
        return max(fractions)

    def why_unknown(self, candidates: Sequence[Candidate]) -> str | None:
        """Returns why a job with no finding is not healthy either, if it keeps losing much time."""
        window = self._job.window
        stats = self._job.stats(list(self._job.histories), window)
        excess_ns = stats.repeated_ns - self._job.jitter_ns(window)
        gain_ns = self._job.gain_ns(Scenario.EQUAL_RANKS, excess_ns, window) if excess_ns > 0 else None
        if any(c.kind != "slow_transfer" for c in candidates) or _is_large(stats, gain_ns or 0):
            return "ranks keep holding this job up, but it is not yet clear which"
        if candidates or _is_large(*self._transfers):
            return (
                "transfers have become slow, but it is not clear whether for their links or for want of cores"
            )
        return None

    def _baseline_if_outlier(
        self, group: list[DelayOrigin], stats: DelayStats
    ) -> tuple[DelayStats, int, int] | None:
        """If the group stands out, returns its stats since the onset and the usual GC and other losses."""
        stats = stats.since_onset(self._job.finalized_ns)
        peers = [o for o in self._job.histories if len(o) == len(group[0]) and o not in group]
        others = [self._job.stats([peer], stats.window) for peer in peers]
        gc_ns = len(group) * median_low([other.gc.raw_ns for other in others] or [0])
        other_ns = len(group) * median_low([other.other.repeated_ns for other in others] or [0])
        # Only the component that costs more is judged, since noise in the other would hide it.
        is_gc = stats.gc.repeated_ns - gc_ns >= stats.other.repeated_ns - other_ns
        part, usual_ns = (attrgetter("gc"), gc_ns) if is_gc else (attrgetter("other"), other_ns)
        is_active = self._active_cause("straggler", ranks_of(group)) is not None
        if part(stats).repeated_ns <= STAND_OUT_RATIO * (HYSTERESIS if is_active else 1) * usual_ns:
            return None
        windows = {stats.window}
        # Some rank has always had a bad step or two just now.
        if stats.window.is_whole_job or 0 < part(stats).pipeline_steps < OTHER_REPEATS:
            windows.add(self._job.window)
        for window in windows:
            own, of_peers, of_stage = (
                [part(self._job.stats([origin], window)) for origin in some]
                for some in (group, peers, self._job.stage_peers(group))
            )
            if not is_significant(own, of_peers, of_stage, is_active):
                return None
        return stats, gc_ns, other_ns

    def _rotating(self, rest: list[DelayOrigin]) -> Iterator[Candidate]:
        """Yields a candidate if the ranks that are no stragglers lose much time together, each in turn."""
        stats = self._job.stats(rest, self._job.window).since_onset(self._job.finalized_ns)
        if found := self._candidate("rotating", rest, stats, 0, self._job.jitter_ns(stats.window)):
            parts = [self._job.stats([origin], stats.window) for origin in rest]
            shares = [(part.gc if found.diagnosis.cause == "gc" else part.other).raw_ns for part in parts]
            involved = [o for o, ns in zip(rest, shares, strict=True) if ns >= MIN_INVOLVEMENT * max(shares)]
            is_spread = max(shares) <= MAX_ROTATING_SHARE * sum(shares)
            if is_spread and len(involved) >= min(MIN_ROTATING_RANKS, len(rest)):
                yield replace(found, involved=ranks_of(involved))

    @cached_property
    def _transfers(self) -> tuple[DelayStats, float]:
        """Returns the stats of the transfers that have become slow, and what they cost."""
        history = list(self._job.history.transfers)
        stats = DelayStats(history, self._job.window).since_onset(self._job.finalized_ns)
        gain_ns = self._job.gain_ns(Scenario.USUAL_LINKS, stats.repeated_ns, stats.window)
        return stats, stats.repeated_ns if gain_ns is None else gain_ns

    def _slow_transfer(self) -> Iterator[Candidate]:
        stats, lost_ns = self._transfers
        window, excess_ns = stats.window, stats.repeated_ns
        is_active = any(kind == "slow_transfer" for kind, _, _ in self._active)
        certain_ns = min(excess_ns, lost_ns)
        if certain_ns and not is_active and _is_reportable(stats, False, False, certain_ns, OTHER_MIN_SPAN):
            certain_ns = min(certain_ns, self._excess_without_cpu_wait_ns(window, excess_ns, lost_ns))
        if certain_ns and _is_reportable(stats, False, is_active, certain_ns, OTHER_MIN_SPAN):
            ranks, evidence = slow_links.describe(stats.buckets)
            diagnosis = Diagnosis("unknown", None, evidence)
            yield Candidate("slow_transfer", ranks, diagnosis, window, lost_ns, excess_ns, 0, (), ranks)

    def _excess_without_cpu_wait_ns(self, window: Window, excess_ns: int, lost_ns: float) -> float:
        """A transfer on the host is as late as the threads that make it have had to wait for cores."""
        shares = self._job.history.starved_shares(window.since_ns, native=True)
        native_ns = mean(shares.values() or [0.0]) * window.observed_ns
        waits_ns = native_ns + self._job.jitter_ns(window)
        if self._job.has_usual_cpu_wait(window, lost_ns):
            return excess_ns - (LOAD_SLACK - 1) * waits_ns  # they may have grown by that much unnoticed
        return 0 if native_ns > STARVED_TRANSFER_SHARE * excess_ns else excess_ns - waits_ns

    def _candidate(
        self,
        kind: Kind,
        group: list[DelayOrigin],
        stats: DelayStats,
        usual_gc_ns: float,
        usual_other_ns: float,
    ) -> Candidate | None:
        """Names the cause and estimates the cost, if the loss is worth a finding."""
        window, involved = stats.window, ranks_of(group)
        ranks = involved if kind == "straggler" else ()
        gc_ns = max(0.0, stats.gc.repeated_ns - usual_gc_ns)
        other_ns = max(0.0, stats.other.repeated_ns - usual_other_ns)
        excess_ns, active_cause = gc_ns + other_ns, self._active_cause(kind, ranks)
        bias = 1 if active_cause is None else HYSTERESIS if active_cause == "gc" else 1 / HYSTERESIS
        is_gc = gc_ns > other_ns * bias
        may_be_gc = not is_gc and active_cause is None and stats.gc.raw_ns > max(other_ns, 2 * gc_ns)
        if not excess_ns or (may_be_gc and window.is_young):
            return None  # pauses may well explain it, but have not repeated yet

        buckets = self._job.buckets(group, window)
        other_share = other_ns / excess_ns
        diagnosis = Diagnosis("gc") if is_gc else diagnose(*profiles(buckets), other_share, active_cause)
        is_stage = 2 * sum(bucket.stage_ns for bucket in buckets) > stats.raw_ns
        # A fix also removes the rank's ordinary jitter, and the what-if has allowed for that.
        own_ns = stats.repeated_ns - min(usual_gc_ns, stats.gc.repeated_ns)
        fixed_ns = self._job.gain_ns(frozenset(ranks), own_ns, window) if ranks else None
        scenario = Scenario.FAST_RANKS if ranks else Scenario.EQUAL_RANKS
        equal_ns = self._job.gain_ns(scenario, excess_ns, window)
        lost_ns = next(ns for ns in (fixed_ns, equal_ns, excess_ns) if ns is not None)
        # Where a second rank is nearly as slow, fixing one gains little, yet the job does lose the time.
        at_stake_ns = lost_ns if is_stage else min(excess_ns, max(lost_ns, equal_ns or 0))

        min_span = MIN_SPANS.get(diagnosis.cause, OTHER_MIN_SPAN) if ranks or is_gc else OTHER_MIN_SPAN
        balanced_ns = self._job.gain_ns(Scenario.BALANCED_STAGES, own_ns, window) if is_stage else None
        if balanced_ns is not None and diagnosis.cause in ("compute", "unknown"):
            # This may be just the stage's share of the model, which can only be moved to other stages.
            # The whole loss shows that it is no chance, so that gain need only be a large enough fraction.
            early = max(1, OTHER_MIN_SPAN * window.length_ns / window.observed_ns)
            at_stake_ns = min(max(at_stake_ns, balanced_ns), early * balanced_ns)
            lost_ns = balanced_ns if diagnosis.cause == "unknown" else lost_ns
        if ranks and diagnosis.cause in ("cpu_starved", "unknown"):
            at_stake_ns -= self._job.jitter_ns(window, ranks)
        if not _is_reportable(stats, is_gc, active_cause is not None, at_stake_ns, min_span):
            return None
        if is_stage and lost_ns == fixed_ns and window is not self._job.window:
            lost_ns = max(lost_ns, self._at_full_rate_ns(ranks, stats))
        found = Candidate(
            kind, ranks, diagnosis, window, lost_ns, excess_ns, gc_ns / excess_ns, buckets, involved
        )
        return replace(found, is_stage=is_stage, balanced_ns=balanced_ns)

    def _at_full_rate_ns(self, ranks: tuple[int, ...], stats: DelayStats) -> float:
        """Extrapolates a stage's cost from after the two periods that `StageComparison` needs to catch up."""
        later = stats.after(2 * MIN_PERIOD_NS)
        gain_ns = self._job.gain_ns(frozenset(ranks), later.other.repeated_ns, later.window)
        return (gain_ns or 0) * stats.window.observed_ns / later.window.observed_ns

    def _active_cause(self, kind: Kind, ranks: tuple[int, ...]) -> Cause | None:
        """Returns the cause of the active finding for these ranks."""
        causes = (c for k, of, c in self._active if k == kind and (of == ranks or set(of) & set(ranks)))
        return next(causes, None)


def _is_large(stats: DelayStats, lost_ns: float) -> bool:
    """A loss that blames no rank need not wait until it is large for the whole window."""
    is_gc = stats.gc.repeated_ns > stats.other.repeated_ns
    return _is_reportable(stats, is_gc, False, lost_ns / UNKNOWN_RATIO, min_span=0)


def _is_reportable(stats: DelayStats, is_gc: bool, is_active: bool, lost_ns: float, min_span: float) -> bool:
    window, part = stats.window, stats.gc if is_gc else stats.other
    needed_ns = window.min_lost_fraction * max(window.observed_ns, min_span * window.length_ns)
    if is_active:
        return part.is_ongoing and lost_ns > HYSTERESIS * needed_ns
    has_lasted = part.lasted_ns >= (GC_LASTING_SPAN if is_gc else OTHER_LASTING_SPAN) * window.length_ns
    return part.is_ongoing and has_lasted and (is_gc or part.outlives_warm_up) and lost_ns > needed_ns
