"""Tests whether an origin has more delays than chance explains, since some rank always has the most."""

import math
from collections.abc import Iterable, Sequence

from collexport.analysis import thresholds
from collexport.analysis.stragglers.detection.delay_history import DelayBucket
from collexport.analysis.stragglers.detection.delay_stats import DelayComponent
from collexport.analysis.thresholds import MIN_REPEATS, REGULAR_RATIO
from collexport.report import Cause


def is_significant(
    own: DelayComponent, members: int, cause: Cause, peers: Sequence[DelayComponent], is_active: bool
) -> bool:
    """Counts the delays of a group of origins, and each peer's that are like them in size and cause."""
    capped = own.capped
    size_ns = sum(ns * min(ns, bucket.worst_step_ns) for bucket, ns in capped) / max(1, own.repeated_ns)
    if not size_ns:
        return False

    def count_of(amounts: Iterable[tuple[DelayBucket, int]]) -> float:
        total = 0.0
        for bucket, ns in (pair for pair in amounts if own.is_gc or _may_be(pair[0], cause)):
            # A delay that is shared, as the group's own are, is larger than any one rank's part in it.
            one_ns = size_ns if members > 1 and bucket.tied_ns else min(ns, bucket.worst_step_ns)
            total += ns / one_ns * min(one_ns / size_ns, size_ns / one_ns) ** 2
        return total

    count = own.repeated_ns / size_ns
    is_sole = round(sum(count_of(peer.remembered) for peer in peers)) == 0
    # Among few ranks, chance often gives a few regular delays to one, but seldom many or in successive steps.
    enough = max(MIN_REPEATS, 2 * MIN_REPEATS - len(peers))
    # The collector runs by a count and not by chance, so its pauses need not all be evenly spaced.
    are_enough = len(own.notable) >= enough if own.is_gc else own.are_evenly_spaced(enough, REGULAR_RATIO)
    is_unlikely = own.is_steady or (own.is_regular and are_enough)
    if is_sole and (is_active or not peers or is_unlikely):
        return True
    counts = [count] if is_sole else [count / members] * members  # chance can also make up a group
    log_chance = _log_chance(counts, [min(count, count_of(peer.inside)) for peer in peers])
    most = thresholds.SOLE_MAX_CHANCE if is_sole or is_active else thresholds.MAX_CHANCE
    return log_chance < math.log(most)


def _may_be(bucket: DelayBucket, cause: Cause) -> bool:
    shares = bucket.diagnosis.evidence.get("shares") if bucket.profiles else None
    return shares is None or cause == "unknown" or shares.get(cause, 0) > thresholds.MAX_RIVAL_SHARE


def _log_chance(own: list[float], peers: list[float]) -> float:
    # There may be several stragglers, so those that are nearly as bad are tested together.
    suspects = [*own, *(peer for peer in peers if 2 * peer >= own[0])]
    size, total = len(own) + len(peers), sum(own) + sum(peers)
    share, fair_share = min(sum(suspects) / total, 1 - 1e-9), len(suspects) / size
    if share <= fair_share:
        return 0
    # The Chernoff bound on so large a share, for any choice of that many ranks.
    divergence = share * math.log(share / fair_share) + (1 - share) * math.log((1 - share) / (1 - fair_share))
    return math.log(math.comb(size, len(suspects))) - total * divergence
