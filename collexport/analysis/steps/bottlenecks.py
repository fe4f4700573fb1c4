"""Finds an avoidable cause to which all ranks lose time again and again."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import attrgetter
from statistics import mean, median_low
from typing import NamedTuple

from collexport.analysis import thresholds
from collexport.analysis.steps.period import Period, Split, Sums, total
from collexport.analysis.stragglers.attribution.root_cause import CONTENTION, WASTE
from collexport.analysis.stragglers.detector import StragglerVerdict
from collexport.analysis.thresholds import MIN_REPEATS, OUTLIER_RATIO, STANDARD_ERRORS
from collexport.protocol.events import SECOND_NS
from collexport.report import Cause

# A loss is looked for in each of these spans. The long ones show rare stalls.
SPANS_NS = [seconds * SECOND_NS for seconds in (20, 60, 180, 540)]
_END = attrgetter("period.end_ns")


class _PeriodLoss(NamedTuple):
    period: Period
    lost_ns: float
    total_ns: int
    samples: int


@dataclass(frozen=True)
class _Loss:
    """Describes a loss over whole cycles: from the end of one occurrence to the end of a later one."""

    first: Period  # the occurrence before the cycles
    cycles: Sequence[Period]
    share: float
    error: float  # the standard error of that
    typical_ns: float  # of one occurrence, summed over the ranks

    @property
    def at_least(self) -> float:
        return self.share - STANDARD_ERRORS * self.error


@dataclass(frozen=True)
class Bottleneck:
    cause: Cause
    first: Period
    sums: Sums
    lost_fraction: float  # what its removal would gain
    has_lasted: bool


def find_bottlenecks(
    periods: Sequence[Period], least: float, active: Collection[Cause], late: StragglerVerdict
) -> Iterator[Bottleneck]:
    """`least` is the smallest share to report, and `late` is the verdict on the job's stragglers."""
    periods = [period for period in periods if period.end_ns > periods[-1].end_ns - SPANS_NS[-1]]
    for cause in WASTE:
        alike = [finding for finding in late.findings if finding.cause == cause]
        needed = least * thresholds.HYSTERESIS if cause in active else least
        needed *= thresholds.STARVED_RATIO if cause == "cpu_starved" else 1  # any busy machine has some
        loss = _loss(periods, cause, needed, may_spread=not alike)
        if loss is None or (loss.share if cause in active else loss.at_least) < needed:
            continue
        sums = total(loss.cycles)
        shares = {rank: sums.lost_ns[cause, rank] / max(1, ns) for rank, ns in sums.rank_ns.items()}
        floor = thresholds.MIN_MEMBER_SHARE * mean(shares.values())
        spared = {rank for rank, share in shares.items() if share < floor}
        spared.difference_update(late.slow_loaders if cause == "data_loading" else ())
        if len(spared) > thresholds.MIN_INVOLVEMENT * len(shares):
            continue  # then the others are stragglers
        # What some ranks lose on top of the others has its own finding.
        named = {rank for finding in alike for rank in finding.ranks}
        others = [share for rank, share in shares.items() if rank not in named]
        share = min(loss.share, median_low(others or [0])) if alike else loss.share
        if share >= needed and not any(f.kind == "rotating" and f.lost_fraction > share for f in alike):
            seen_ns = max(period.end_ns for period in periods if period.sums.rank_ns)
            has_lasted = seen_ns - loss.first.begin_ns >= thresholds.BOTTLENECK_NS
            yield Bottleneck(cause, loss.first, sums, share, has_lasted or cause in active)


def _loss(periods: Sequence[Period], cause: Cause, needed: float, may_spread: bool) -> _Loss | None:
    """If ranks lose their time at different moments, the others wait. The critical path then shows more."""
    own = _recurring_loss([(period, period.sums.split) for period in periods], cause)
    if own is None or not may_spread or cause in CONTENTION:
        return own
    if own.share + max(period.sums.split.share("waiting") for period in own.cycles) < needed:
        return own  # which saves the work
    if (path := _recurring_loss([(period, period.sums.on_path) for period in periods], cause)) is None:
        return own
    split = Split.of(period.sums.split for period in path.cycles)
    path = replace(path, share=path.share * (1 - split.share("communication")))
    # The path has few samples. If they agree that all the waiting is for this, that is the better measure.
    most = split.share(cause) + split.share("waiting")
    if path.at_least <= own.share:
        return own
    return replace(path, share=most) if most - path.share <= STANDARD_ERRORS * path.error else path


def _recurring_loss(splits: Sequence[tuple[Period, Split]], cause: Cause) -> _Loss | None:
    """A longer span is preferred if it agrees with a shorter one, or has much longer stalls."""
    if not any(split.time_ns(cause) and split.total_ns for _, split in splits):
        return None
    losses = [_PeriodLoss(p, s.time_ns(cause), ns, s.samples) for p, s in splits if (ns := s.total_ns)]
    best = None
    for span_ns in SPANS_NS:
        within = losses[bisect_right(losses, losses[-1].period.end_ns - span_ns, key=_END) :]
        if (loss := _over_whole_cycles(within, is_sampled=cause not in ("gc", *CONTENTION))) and (
            best is None
            or abs(loss.share - best.share) <= STANDARD_ERRORS * best.error
            or loss.typical_ns > OUTLIER_RATIO**2 * best.typical_ns
        ):
            best = loss
        if len(within) == len(losses):
            break
    return best


def _over_whole_cycles(losses: Sequence[_PeriodLoss], is_sampled: bool) -> _Loss | None:
    """Returns None unless the loss repeats and goes on. Neither a one-off loss nor one long step counts."""
    if not (typical_ns := _repeated([each.lost_ns for each in losses])):
        return None
    notable = [index for index, each in enumerate(losses) if OUTLIER_RATIO * each.lost_ns >= typical_ns]
    ends_ns = [losses[index].period.end_ns for index in notable[-MIN_REPEATS:]]
    gap_ns = max(later - earlier for earlier, later in pairwise(ends_ns))
    if losses[-1].period.end_ns - ends_ns[-1] > max(thresholds.OVERDUE_RATIO * gap_ns, SPANS_NS[0] / 2):
        return None
    cycles = losses[notable[0] + 1 : notable[-1] + 1]
    longest_ns = OUTLIER_RATIO * _repeated([each.total_ns for each in losses])
    lost_ns = sum(min(each.lost_ns, OUTLIER_RATIO * typical_ns) for each in cycles)
    share = min(1.0, lost_ns / sum(min(each.total_ns, longest_ns) for each in cycles))
    error = math.sqrt(share * (1 - share) / max(1, sum(each.samples for each in cycles))) * is_sampled
    return _Loss(losses[notable[0]].period, [each.period for each in cycles], share, error, typical_ns)


def _repeated(amounts: Sequence[float]) -> float:
    """Returns the largest amount that has been reached often enough to be no one-off."""
    return heapq.nlargest(MIN_REPEATS, amounts)[-1] if len(amounts) >= MIN_REPEATS else 0
