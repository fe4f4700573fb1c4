"""Chooses the ranks to sample densely and the what-ifs to simulate, until the next verdict."""

from itertools import repeat
from statistics import median
from typing import NamedTuple

from collexport.analysis.stragglers.attribution.delays import DelayOrigin
from collexport.analysis.stragglers.attribution.what_if import Scenario, ScenarioOrRanks
from collexport.analysis.stragglers.detection import slow_links
from collexport.analysis.stragglers.detection.delay_stats import Window
from collexport.analysis.stragglers.detection.window_stats import WindowStats, ranks_of
from collexport.analysis.thresholds import MIN_INVOLVEMENT, RECENT_SPAN, SUSPICIOUS_SHARE

MAX_SUSPECTS = 4
# Of a group of tied ranks, this many are sampled.
MAX_SAMPLED_MEMBERS = 2


class Suspects(NamedTuple):
    ranks: list[int]  # the worst first, and no pipeline stages
    densely_sampled: set[int]  # the suspects, and fast peers as their baseline
    scenarios: set[ScenarioOrRanks]


def choose_suspects(job: WindowStats) -> Suspects:
    chosen, window = Suspects([], set(), {Scenario.EQUAL_RANKS}), job.window
    for group in _suspicious_groups(job):
        ranks = ranks_of(group)
        chosen.ranks.extend(origin[0] for origin in group if len(origin) == 1)
        chosen.scenarios.update((frozenset(ranks), Scenario.FAST_RANKS))
        chosen.densely_sampled.update(ranks[:MAX_SAMPLED_MEMBERS])
        worst = max(job.buckets(group[:1], window), key=lambda bucket: bucket.lost_ns, default=None)
        if worst is not None and worst.baseline_rank is not None:
            chosen.densely_sampled.add(worst.baseline_rank)
        if worst is not None and worst.stage_ns:
            chosen.scenarios.add(Scenario.BALANCED_STAGES)
    for span in (window, window.last(RECENT_SPAN)):
        buckets = span.within(job.history.transfers)
        if sum(bucket.other_ns for bucket in buckets) > _suspicious_ns(span):
            chosen.scenarios.add(Scenario.USUAL_LINKS)
            chosen.densely_sampled.update(slow_links.worst(buckets).members[:MAX_SUSPECTS])
    return chosen


def _suspicious_groups(job: WindowStats) -> list[list[DelayOrigin]]:
    jitter = job.jitter_ns(job.window) / job.window.observed_ns
    found: list[list[DelayOrigin]] = []
    for span in (job.window, job.window.last(RECENT_SPAN)):
        own_ns = {o: sum(b.lost_ns for b in span.within(own)) for o, own in job.histories.items() if own}
        lost_ns = [sum(map(own_ns.get, group, repeat(0))) for group in job.groups]
        worst_ns = max(lost_ns, default=0)
        unusual_ns = max(worst_ns - median(lost_ns or [0]), sum(lost_ns) - jitter * span.observed_ns)
        if unusual_ns > _suspicious_ns(span):
            worst_first = sorted(zip(lost_ns, job.groups, strict=True), reverse=True)[:MAX_SUSPECTS]
            found += [g for ns, g in worst_first if ns > MIN_INVOLVEMENT * worst_ns and g not in found]
    return found[: MAX_SUSPECTS + 1]


def _suspicious_ns(window: Window) -> float:
    span_ns = max(window.observed_ns, RECENT_SPAN * window.length_ns)
    return SUSPICIOUS_SHARE * window.min_lost_fraction * span_ns
