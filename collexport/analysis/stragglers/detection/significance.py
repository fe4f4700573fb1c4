"""Tests whether an origin has more delays than chance explains, since some rank always has the most."""

import math
from collections.abc import Sequence

from collexport.analysis.stragglers.detection.delay_stats import DelayComponent

# How unlikely a rank's share of the delays must be. It is small because we look again twice a second.
MAX_CHANCE = 1e-4
ACTIVE_MAX_CHANCE = 1e-2
# Delays also hit other ranks if the others together have had this many of the origin's size.
MIN_PEER_DELAYS = 0.5

Components = Sequence[DelayComponent]


def is_significant(own: Components, others: Components, stage_peers: Components, is_active: bool) -> bool:
    """`own` has the delays of each rank of the origin, and `stage_peers` those of the rest of its stage."""
    unit_ns = sum(part.delay_ns for part in own)
    if not unit_ns:
        return False
    count = sum(part.raw_ns for part in own) / unit_ns
    # Many small delays are no sign that large ones like the origin's hit other ranks too.
    peers, of_stage = (
        [min(count, part.raw_ns / unit_ns * min(1, part.delay_ns / unit_ns)) for part in parts]
        for parts in (others, stage_peers)
    )
    if sum(peers) < MIN_PEER_DELAYS:
        return True
    # In a pipeline the path may keep to one stage, whose ranks then get all chance delays.
    is_steady = all(part.is_steady for part in own) and sum(of_stage) < MIN_PEER_DELAYS
    if _could_be_chance(count, peers, is_active):
        return False
    return is_steady or not _could_be_chance(count, of_stage, is_active)


def _could_be_chance(count: float, peers: list[float], is_active: bool) -> bool:
    if not peers:
        return False
    # There may be several stragglers, so those that are nearly as bad are tested together.
    suspects = [count, *(peer for peer in peers if 2 * peer >= count)]
    size, total = len(peers) + 1, count + sum(peers)
    share, fair_share = min(sum(suspects) / total, 1 - 1e-9), len(suspects) / size
    if share <= fair_share:
        return True
    # The Chernoff bound on so large a share, for any choice of that many ranks.
    divergence = share * math.log(share / fair_share) + (1 - share) * math.log((1 - share) / (1 - fair_share))
    log_chance = math.log(math.comb(size, len(suspects))) - total * divergence
    return log_chance > math.log(ACTIVE_MAX_CHANCE if is_active else MAX_CHANCE)
