"""Where delays fall on ranks at random, some rank always has the most. This tells that from guilt."""

import math
from collections.abc import Sequence

from collexport.analysis.stragglers.detection.delay_stats import DelayComponent

# How unlikely a rank's share of the delays must be. It is small because we look again twice a second.
MAX_CHANCE = 1e-4
STANDING_MAX_CHANCE = 1e-2
# Delays go round if the others together have had this many of the culprit's size.
MIN_RIVAL_DELAYS = 0.5


def could_be_bad_luck(
    own: Sequence[DelayComponent],
    others: Sequence[DelayComponent],
    mates: Sequence[DelayComponent],
    stands: bool,
) -> bool:
    """`own` has the part of each rank of the culprit, and `mates` those of the rest of its pipeline stage."""
    unit_ns = sum(part.delay_ns for part in own)
    if not unit_ns:
        return True
    count = sum(part.raw_ns for part in own) / unit_ns
    # Many small delays are no sign that large ones like the culprit's go round.
    rivals, of_stage = (
        [min(count, part.raw_ns / unit_ns * min(1, part.delay_ns / unit_ns)) for part in parts]
        for parts in (others, mates)
    )
    if sum(rivals) < MIN_RIVAL_DELAYS:
        return False
    # In a pipeline the path may keep to one stage, whose ranks then have all the bad luck.
    is_steady = all(part.is_steady for part in own) and sum(of_stage) < MIN_RIVAL_DELAYS
    return _is_likely(count, rivals, stands) or (not is_steady and _is_likely(count, of_stage, stands))


def _is_likely(count: float, rivals: list[float], stands: bool) -> bool:
    if not rivals:
        return False
    # There may be more culprits than one, so those that are nearly as bad are tried together.
    accused = [count, *(rival for rival in rivals if 2 * rival >= count)]
    size, total = len(rivals) + 1, count + sum(rivals)
    share, fair_share = min(sum(accused) / total, 1 - 1e-9), len(accused) / size
    if share <= fair_share:
        return True
    # The Chernoff bound on so large a share, for any choice of that many ranks.
    divergence = share * math.log(share / fair_share) + (1 - share) * math.log((1 - share) / (1 - fair_share))
    log_chance = math.log(math.comb(size, len(accused))) - total * divergence
    return log_chance > math.log(STANDING_MAX_CHANCE if stands else MAX_CHANCE)
