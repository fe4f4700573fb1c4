"""Where delays fall on ranks at random, some rank always has the most. This tells that from guilt."""

import math
from collections.abc import Sequence

from collexport.analysis.slow.accounts import Part

# How unlikely a rank's share of the delays must be. It is small because we look again twice a second.
MAX_CHANCE = 1e-4
STANDING_MAX_CHANCE = 1e-2


def could_be_bad_luck(own: Sequence[Part], others: Sequence[Part], stands: bool) -> bool:
    """`own` has the part of each rank of the culprit, and `others` those of all other ranks."""
    unit_ns = sum(part.delay_ns for part in own)
    if not unit_ns:
        return True
    count = sum(part.raw_ns for part in own) / unit_ns
    # Many small delays are no sign that large ones like the culprit's go round.
    rivals = [min(count, part.raw_ns / unit_ns * min(1, part.delay_ns / unit_ns)) for part in others]
    if sum(rivals) < 0.5:
        return False

    # There may be more culprits than one, so those that are nearly as bad are tried together.
    accused = [count, *(rival for rival in rivals if 2 * rival >= count)]
    size, total = len(others) + 1, count + sum(rivals)
    share, fair_share = min(sum(accused) / total, 1 - 1e-9), len(accused) / size
    if share <= fair_share:
        return True
    # The Chernoff bound on so large a share, for any choice of that many ranks.
    divergence = share * math.log(share / fair_share) + (1 - share) * math.log((1 - share) / (1 - fair_share))
    log_chance = math.log(math.comb(size, len(accused))) - total * divergence
    return log_chance > math.log(STANDING_MAX_CHANCE if stands else MAX_CHANCE)
