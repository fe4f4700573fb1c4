"""Judges an input that is whole, exact and short, as a profiler's trace of a few steps is.

The live rules wait for more steps, and none will come. So here a loss counts if it is large and recurs in
most steps, and the finding says on how many it rests. One step proves nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import mean, median_low

from collexport.analysis import thresholds
from collexport.analysis.steps.bottlenecks import Bottleneck
from collexport.analysis.steps.messages import Onset, bottleneck_finding
from collexport.analysis.steps.period import Period, total
from collexport.analysis.stragglers.attribution.delays import DelayOrigin
from collexport.analysis.stragglers.attribution.root_cause import CONTENTION, WASTE, Diagnosis, diagnose
from collexport.analysis.stragglers.attribution.what_if import Scenario
from collexport.analysis.stragglers.detection.delay_history import DelayBucket, profiles
from collexport.analysis.stragglers.detection.messages import MessageContext, finding
from collexport.analysis.stragglers.detection.rules import Candidate
from collexport.analysis.stragglers.detection.window_stats import WindowStats, ranks_of
from collexport.analysis.stragglers.detector import StragglerDetector
from collexport.analysis.stragglers.graph.thread_samples import Profile
from collexport.protocol.events import MILLISECOND_NS, JobInfo
from collexport.report import Finding

# With more steps, the live rules for stragglers have enough to go by.
MAX_STEPS = 10
# A loss must come in this share of the steps, and in at least this many.
MIN_STEP_SHARE = 0.5
MIN_STEPS = 2
# The scheduler of a busy machine makes any rank late by a time slice now and then.
MIN_DELAY_NS = 5 * MILLISECOND_NS


def find_stragglers(detector: StragglerDetector, steps: int, now: str) -> list[Finding]:
    if (job := detector.window_stats()) is None or steps < MIN_STEPS:
        return []
    large_ns = thresholds.LARGE_RATIO * job.window.min_lost_fraction * job.window.observed_ns
    least_ns = max(MIN_DELAY_NS, large_ns / steps)
    delays = [(group, [b.lost_ns for b in job.stats(group, job.window).buckets]) for group in job.groups]
    recurring = [(group, own) for group, own in delays if _recurs(sum(ns >= least_ns for ns in own), steps)]
    by_chance = [ns for pair in delays if pair not in recurring for ns in pair[1]]
    if sum(len(ranks_of(group)) for group, _ in recurring) >= len(detector.ranks):
        return []
    context = MessageContext(
        detector.nodes,
        {rank: own.latest for rank, own in detector.ranks.items()},
        {rank: own.gc_rate() for rank, own in detector.ranks.items()},
        {},
    )
    findings = []
    for group, own in recurring:
        usual_ns = median_low(counted := [ns for ns in own if ns >= least_ns])
        # Delays of that size which other ranks had now and then show what chance does in this job.
        count = len(counted) - sum(thresholds.OUTLIER_RATIO * ns >= usual_ns for ns in by_chance)
        candidate = _candidate(job, group, sum(min(ns, thresholds.OUTLIER_RATIO * usual_ns) for ns in own))
        # The fewer the delays, the larger they must be.
        needed_ns = large_ns * (1 if count >= thresholds.MIN_REPEATS else thresholds.LARGE_RATIO)
        if candidate and count >= MIN_STEPS and candidate.lost_ns >= needed_ns:
            findings.append(_with_basis(finding(candidate, "", now, context), len(counted), steps))
    return findings


def find_bottlenecks(job: JobInfo, periods: Sequence[Period], now: str) -> Iterator[Finding]:
    """Each period must be one step."""
    least, sums = thresholds.LARGE_RATIO * job.min_lost_fraction, total(periods)
    for cause in (cause for cause in WASTE if cause not in (*CONTENTION, *job.accept.split(","))):
        count = sum(period.sums.steps for period in periods if period.sums.split.share(cause) >= least)
        shares = [sums.lost_ns[cause, rank] / max(1, ns) for rank, ns in sums.rank_ns.items()]
        if _recurs(count, sums.steps) and min(shares) >= max(
            least, thresholds.MIN_MEMBER_SHARE * mean(shares)
        ):
            # Neither one long stall nor what some ranks lose on top of the others counts.
            usual = median_low(period.sums.split.share(cause) for period in periods[::-1])
            found = Bottleneck(cause, periods[0], sums, min(median_low(shares), max(least, 2 * usual)), True)
            yield _with_basis(
                bottleneck_finding(found, Onset("", now, periods[0].first_step), None), count, sums.steps
            )


def _recurs(count: int, steps: int) -> bool:
    return count >= max(MIN_STEPS, MIN_STEP_SHARE * steps)


def _candidate(job: WindowStats, group: list[DelayOrigin], excess_ns: int) -> Candidate | None:
    ranks, stats, buckets = ranks_of(group), job.stats(group, job.window), job.buckets(group, job.window)
    gc_share = stats.gc.raw_ns / stats.raw_ns
    diagnosis = Diagnosis("gc") if gc_share > thresholds.MIN_CAUSE_SHARE else _diagnose(buckets, 1 - gc_share)
    if diagnosis.cause == "data_loading" and job.needs_other_loaders(ranks, ranks):
        return None
    scenarios = (frozenset(ranks), Scenario.FAST_RANKS, Scenario.EQUAL_RANKS)
    gains_ns = (job.gain_ns(scenario, excess_ns, job.window) for scenario in scenarios)
    lost_ns = next((ns for ns in gains_ns if ns is not None), excess_ns)
    return Candidate("straggler", ranks, diagnosis, stats, lost_ns, excess_ns, gc_share, buckets, ranks)


def _diagnose(buckets: Sequence[DelayBucket], non_gc_share: float) -> Diagnosis:
    """These times are measured and not sampled, so any excess is enough. It is scaled to pass for that."""
    own, usual = profiles(buckets)
    scale, scaled = (
        2 * thresholds.MIN_SAMPLED_NS / max(1, own.total_ns - usual.total_ns),
        (Profile(), Profile()),
    )
    for result, profile in zip(scaled, (own, usual), strict=True):
        result.add(profile, scale)
    return diagnose(*scaled, non_gc_share, None)


def _with_basis(found: Finding, count: int, steps: int) -> Finding:
    count = min(count, steps)
    sureness = "which chance seldom does" if count >= thresholds.MIN_REPEATS else "so it may still be chance"
    basis = f"It shows in {count} of the {steps} steps, {sureness}. Only a longer run tells whether it lasts."
    evidence = {"steps_affected": count, "steps_seen": steps, "details": [*found.evidence["details"], basis]}
    return replace(found, evidence=found.evidence | evidence)
