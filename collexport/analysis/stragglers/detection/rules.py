"""Decides whether a job has stragglers, loses time to all its ranks in turn, or to a slow link."""

from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from statistics import median_low

from collexport.analysis import thresholds
from collexport.analysis.rank_names import agree, rank_list
from collexport.analysis.stragglers.attribution.delays import DelayOrigin
from collexport.analysis.stragglers.attribution.pipeline_stages import MIN_PERIOD_NS
from collexport.analysis.stragglers.attribution.root_cause import CONTENTION, WASTE, Diagnosis, diagnose
from collexport.analysis.stragglers.attribution.what_if import Scenario
from collexport.analysis.stragglers.detection import slow_links
from collexport.analysis.stragglers.detection.delay_history import DelayBucket, bucket_ns, profiles
from collexport.analysis.stragglers.detection.delay_stats import DelayStats, Window
from collexport.analysis.stragglers.detection.significance import is_significant
from collexport.analysis.stragglers.detection.window_stats import WindowStats, ranks_of
from collexport.analysis.thresholds import HYSTERESIS, MIN_SPAN
from collexport.report import Cause, Kind

FindingKey = tuple[Kind, tuple[int, ...], Cause]
_LIKE_LOADING: tuple[Cause, ...] = ("data_loading", "blocked", "unknown")
_LIKE_NOISE: tuple[Cause, ...] = ("compute", "cpu_starved", "unknown")


@dataclass(frozen=True)
class Candidate:
    """Describes a loss that is worth a finding, before it is confirmed and put into words."""

    kind: Kind
    ranks: tuple[int, ...]
    diagnosis: Diagnosis
    stats: DelayStats
    lost_ns: float  # what its removal would gain
    excess_ns: float
    gc_share: float
    buckets: Sequence[DelayBucket]
    involved: tuple[int, ...]  # the ranks that have a share in it
    is_stage: bool = False
    balanced_ns: float | None = None  # what spreading it over all stages would gain
    is_plain: bool = False  # it needs no confirmation
    is_upper_bound: bool = False  # other ranks may have less time to spare than its cure would need

    @property
    def key(self) -> FindingKey:
        return self.kind, self.ranks, self.diagnosis.cause

    @property
    def window(self) -> Window:
        return self.stats.window

    @property
    def lost_fraction(self) -> float:
        return min(1.0, self.lost_ns / self.window.observed_ns)

    def scaled(self, factor: float) -> "Candidate":
        lost_ns, excess_ns = factor * self.lost_ns, factor * self.excess_ns
        balanced_ns = self.balanced_ns and factor * self.balanced_ns
        return replace(self, lost_ns=lost_ns, excess_ns=excess_ns, balanced_ns=balanced_ns)


class StragglerRules:
    def __init__(self, job: WindowStats, active: Collection[FindingKey], half_seen: Set[int]) -> None:
        """The `half_seen` ranks also make calls that are not captured."""
        self._half_seen = half_seen
        self._job = job
        self._active = active
        self.doubt = ""  # after `candidates`, why the job is not healthy even if none becomes a finding

    def candidates(self) -> list[Candidate]:
        """Only observed delays make a candidate, but its cost includes the time that dropped events hid."""
        job, found, rest = self._job, [], list[list[DelayOrigin]]()
        worst_ns = max((job.stats(group, job.window).repeated_ns for group in job.groups), default=0)
        recent = job.window.last(thresholds.RECENT_SPAN)
        for group in job.groups:
            if self._is_shadowed(group, worst_ns):
                continue
            if not (straggler := self._straggler(group, job.window) or self._straggler(group, recent)):
                rest.append(group)  # too little alone, but it may add up with others like it
            elif self._may_only_wait(straggler):
                late = f"{rank_list(straggler.ranks)} {agree(straggler.ranks, 'is')} late"
                self.doubt = f"{late}, but may only be waiting for another rank in a call that is not seen"
            else:
                found.append(straggler)
        found += self._rotating(rest)
        # Transfers need cores and the GIL too, so a rank that lacks them slows those of all.
        if not any(c.diagnosis.cause in CONTENTION and self._explains_transfers(c) for c in found):
            found += self._slow_transfer()
        self.doubt = "a loss has just been seen, and is not yet confirmed" if found else self.doubt
        return [each.scaled(1 / job.seen_share(each.window)) for each in found]

    def lost_fraction(self, candidates: Sequence[Candidate]) -> float:
        """Returns the share of its time that the job would gain if all ranks were equally fast."""
        job, fractions = self._job, [c.lost_fraction for c in candidates if c.kind != "slow_transfer"]
        has_straggler = any(c.kind == "straggler" for c in candidates)
        for window in {job.window, *(candidate.window for candidate in candidates)}:
            buckets = job.buckets(list(job.histories), window)
            noise_ns = min(sum(bucket.other_ns for bucket in buckets), job.jitter_ns(window))
            excess_ns = sum(bucket.lost_ns for bucket in buckets) - noise_ns
            losses = [(Scenario.FAST_RANKS if has_straggler else Scenario.EQUAL_RANKS, excess_ns)]
            if noise_ns:  # that hits all ranks alike, and so cannot explain the lead of the worst
                own = [sum(b.lost_ns - b.stage_ns for b in window.within(h)) for h in job.histories.values()]
                losses.append((Scenario.FAST_RANKS, max(own) - median_low(own)))
            for scenario, lost_ns in losses:
                gain_ns = job.gain_ns(scenario, lost_ns, window)
                seen_ns = job.seen_share(window) * window.observed_ns
                fractions.append((lost_ns if gain_ns is None else gain_ns) / seen_ns)
        # This much more would have been lost to the ranks whose events were not fetched.
        unseen_ns = max(0, job.history.unseen_ns() - job.jitter_ns(job.window))
        return max(fractions) + unseen_ns / job.window.observed_ns

    def _straggler(self, group: list[DelayOrigin], window: Window) -> Candidate | None:
        job, stats = self._job, self._job.stats(group, window)
        least_ns = window.min_lost_fraction * thresholds.MIN_REPEATS * bucket_ns(window.length_ns)
        if stats.repeated_ns <= least_ns or len(job.histories) == 1:
            return None
        stats = stats.since_onset(job.finalized_ns)
        peers = [job.stats([peer], stats.window) for peer in job.peers(group)]
        gc_ns = len(group) * median_low([peer.gc.raw_ns for peer in peers] or [0])
        other_ns = len(group) * median_low([peer.other.repeated_ns for peer in peers] or [0])
        if (found := self._candidate("straggler", group, stats, gc_ns, other_ns)) is None:
            return None
        # Only the component that costs more is judged, since noise in the other would hide it.
        cause, is_active = found.diagnosis.cause, self._active_cause("straggler", found.ranks) is not None
        own, *parts = (each.part(cause == "gc") for each in (stats, *peers))
        is_proved = found.ranks in job.diagnoses or is_significant(own, len(group), cause, parts, is_active)
        return found if is_proved else None

    def _may_only_wait(self, found: Candidate) -> bool:
        """A wait in an unseen call looks like work or sleep, and the rank that it is for comes late too."""
        sole_ns = sum(bucket.sole_ns - sum(bucket.tied_ns.values()) for bucket in found.buckets)
        is_alone, cause = 2 * sole_ns > found.stats.raw_ns, found.diagnosis.cause
        # Of several ranks only some are sampled, so only their pauses are known of each.
        is_own = cause == "gc" or (cause in WASTE and len(found.ranks) == 1)
        return not (is_alone or is_own or found.is_stage or self._half_seen.isdisjoint(found.ranks))

    def _is_shadowed(self, group: list[DelayOrigin], worst_ns: int) -> bool:
        """Returns whether the group is late mostly while the job waits for a much slower one anyway."""
        stats = self._job.stats(group, self._job.window)
        sole_ns = sum(bucket.sole_ns for bucket in self._job.buckets(group, stats.window))
        return 2 * stats.repeated_ns < worst_ns and sole_ns < thresholds.MIN_SOLE_SHARE * stats.raw_ns

    def _rotating(self, groups: list[list[DelayOrigin]]) -> Iterator[Candidate]:
        """Yields a candidate if the groups that are no stragglers lose much time together, each in turn."""
        job, rest = self._job, [origin for group in groups for origin in group]
        stats = job.stats(rest, job.window).since_onset(job.finalized_ns)
        if found := self._candidate("rotating", rest, stats, 0, job.jitter_ns(stats.window)):
            is_gc = found.diagnosis.cause == "gc"
            shares = {origin: job.stats([origin], stats.window).part(is_gc).raw_ns for origin in rest}
            # The ranks of a group are late together, so they take no turns with each other.
            turns = [sum(shares[origin] for origin in group) for group in groups]
            is_spread = max(turns) <= thresholds.MAX_ROTATING_SHARE * sum(turns)
            takers = sum(ns >= thresholds.MIN_INVOLVEMENT * max(turns) for ns in turns)
            if is_spread and takers >= min(thresholds.MIN_ROTATING_RANKS, len(groups)):
                least_ns = thresholds.MIN_INVOLVEMENT * max(shares.values())
                yield replace(found, involved=ranks_of([o for o in rest if shares[o] >= least_ns]))

    def _explains_transfers(self, candidate: Candidate) -> bool:
        """If it does, no link is to blame, and `ContentionModel` adds the transfers to that rank's cost."""
        more_ns = sum(bucket.other_ns for bucket in candidate.window.within(self._job.history.transfers))
        return more_ns < thresholds.MAX_TRANSFER_RATIO * candidate.excess_ns

    def _slow_transfer(self) -> Iterator[Candidate]:
        stats, lost_ns = self._job.transfers
        is_active = any(kind == "slow_transfer" for kind, _, _ in self._active)
        certain_ns = min(stats.repeated_ns, lost_ns)
        if certain_ns and not is_active:
            certain_ns = min(certain_ns, slow_links.excess_without_cpu_wait_ns(self._job))
        if stats.is_reportable(False, certain_ns, MIN_SPAN, is_active):
            ranks, evidence = slow_links.describe(stats.buckets)
            diagnosis, excess_ns = Diagnosis("unknown", None, evidence), stats.repeated_ns
            yield Candidate("slow_transfer", ranks, diagnosis, stats, lost_ns, excess_ns, 0, (), ranks)

    def _candidate(
        self,
        kind: Kind,
        group: list[DelayOrigin],
        stats: DelayStats,
        usual_gc_ns: float,
        usual_other_ns: float,
    ) -> Candidate | None:
        """Names the cause and estimates the cost, if the loss is worth a finding."""
        job, window, involved = self._job, stats.window, ranks_of(group)
        ranks = involved if kind == "straggler" else ()
        gc_ns = max(0.0, stats.gc.repeated_ns - usual_gc_ns)
        other_ns = max(0.0, stats.other.repeated_ns - usual_other_ns)
        excess_ns, active_cause = gc_ns + other_ns, self._active_cause(kind, ranks)
        if not excess_ns:
            return None
        bias = 1 if active_cause is None else HYSTERESIS if active_cause == "gc" else 1 / HYSTERESIS
        is_gc, buckets = gc_ns > other_ns * bias, job.buckets(group, window)
        diagnosis = Diagnosis("gc") if is_gc else job.diagnoses.get(ranks)
        diagnosis = diagnosis or diagnose(*profiles(buckets), other_ns / excess_ns, active_cause)
        if diagnosis.cause in _LIKE_LOADING and job.needs_other_loaders(ranks, involved):
            return None

        is_stage = 2 * sum(bucket.stage_ns for bucket in buckets) > stats.raw_ns
        # A fix also removes the rank's ordinary jitter, and the what-if has allowed for that.
        own_ns = stats.repeated_ns - min(usual_gc_ns, stats.gc.repeated_ns)
        fixed_ns = job.gain_ns(frozenset(ranks), own_ns, window) if ranks else None
        equal_ns = job.gain_ns(Scenario.FAST_RANKS if ranks else Scenario.EQUAL_RANKS, excess_ns, window)
        lost_ns = next(ns for ns in (fixed_ns, equal_ns, excess_ns) if ns is not None)
        # Where a second rank is nearly as slow, fixing one gains little, yet the job does lose the time.
        at_stake_ns = lost_ns if is_stage else min(excess_ns, max(lost_ns, equal_ns or 0))
        if ranks and not is_stage:
            most_ns = job.most_gain_ns(group, diagnosis.cause, excess_ns, window)
            lost_ns, at_stake_ns = min(lost_ns, most_ns), min(at_stake_ns, most_ns)
        balanced_ns = job.gain_ns(Scenario.BALANCED_STAGES, own_ns, window) if is_stage else None
        if balanced_ns is not None and diagnosis.cause in ("compute", "unknown"):
            is_open = diagnosis.cause == "unknown" and not window.is_whole_job
            if is_open and lost_ns > window.min_lost_fraction * window.observed_ns:
                self.doubt = "one pipeline stage is slower than the others, and it is not yet known why"
            # This may be just the stage's share of the model, which can only be moved to other stages.
            # The whole loss shows that it is no chance, so that gain need only be a large enough fraction.
            early = max(1, MIN_SPAN * window.length_ns / window.observed_ns)
            at_stake_ns = min(max(at_stake_ns, balanced_ns), early * balanced_ns)
            lost_ns = balanced_ns if diagnosis.cause == "unknown" else lost_ns
        if ranks and diagnosis.cause in ("cpu_starved", "unknown"):
            at_stake_ns -= job.jitter_ns(window, ranks)
        min_span = MIN_SPAN / 2 if is_gc or (ranks and diagnosis.cause not in _LIKE_NOISE) else MIN_SPAN
        is_plain = bool(ranks) and stats.is_plain(is_gc, at_stake_ns)
        if not (
            is_plain
            or stats.is_reportable(is_gc, at_stake_ns, min_span, active_cause is not None, bool(ranks))
        ):
            return None
        if is_stage and lost_ns == fixed_ns:
            lost_ns = max(lost_ns, self._at_full_rate_ns(ranks, stats))
        found = Candidate(
            kind, ranks, diagnosis, stats, lost_ns, excess_ns, gc_ns / excess_ns, buckets, involved
        )
        is_bound = diagnosis.cause == "data_loading" and job.loaders.has_unseen_workers
        return replace(
            found, is_stage=is_stage, balanced_ns=balanced_ns, is_plain=is_plain, is_upper_bound=is_bound
        )

    def _at_full_rate_ns(self, ranks: tuple[int, ...], stats: DelayStats) -> float:
        """Extrapolates a stage's cost from after the two periods that `StageComparison` needs to catch up."""
        later = stats.after(2 * MIN_PERIOD_NS)
        gain_ns = self._job.gain_ns(frozenset(ranks), later.other.repeated_ns, later.window)
        return (gain_ns or 0) * stats.window.observed_ns / later.window.observed_ns

    def _active_cause(self, kind: Kind, ranks: tuple[int, ...]) -> Cause | None:
        """Returns the cause of the active finding for these ranks."""
        causes = (c for k, of, c in self._active if k == kind and (of == ranks or set(of) & set(ranks)))
        return next(causes, None)
