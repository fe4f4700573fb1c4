"""Chooses from the sums which ranks to follow, and which to track when the job stands still."""

from itertools import islice

import numpy as np

from collexport.analysis.rank_names import spread
from collexport.analysis.stragglers.focus import Focus
from collexport.hub.summing.rank_sums import RankSums
from collexport.protocol.events import SECOND_NS
from collexport.sums import counts, tables
from collexport.sums.tables import Mask

# A job with more ranks than this always sends sums, and only some of its ranks are tracked.
MAX_WHOLE_RANKS = 128
MAX_SUSPECTS = 32
# There are this many more baseline ranks than suspects, so that a median is that of a healthy rank.
MIN_BASELINE_RANKS = 6
# A share of a rank's time is unusual if it differs from the median by this much.
MIN_GAP = 0.03
# A rank with an unusual share is followed for this long, and then not again for this long.
OUTLIER_NS, EXAMINED_NS = 30 * SECOND_NS, 300 * SECOND_NS
# If this share of the ranks would be followed anyway, all are.
MAX_SHARE = 1 / 3
# All ranks that stand still at one place are tracked if they are few, and otherwise only some examples.
FEW_AT_A_PLACE, EXAMPLES = 64, 4
MAX_STILL_RANKS = 256
_MOVING, _SILENT = range(2)


class FollowedRanks:
    def __init__(self, sums: RankSums) -> None:
        self._sums = sums
        self._outliers: dict[int, tuple[int, int]] = {}  # by kind of share: the rank, and since when
        self._examined_ns: dict[int, int] = {}

    def choose(self, focus: Focus, is_reachable: Mask, is_within_allowance: bool, now_ns: int) -> list[int]:
        """Returns baseline ranks, in an order that does not change, and then the others."""
        slow = *focus.suspects, *self._similarly_slow(focus, is_reachable)
        suspects = list(dict.fromkeys(slow))[:MAX_SUSPECTS]
        others = [
            *suspects,
            *sorted(focus.densely_sampled),
            *self._choose_outliers(focus, is_reachable, now_ns),
        ]
        ranks: dict[int, None] = {}
        baseline = (rank for rank in spread(len(is_reachable)) if is_reachable[rank] and rank not in ranks)
        for rank in islice(baseline, MIN_BASELINE_RANKS + len(suspects)) if is_reachable.any() else ():
            ranks |= dict.fromkeys(focus.with_partners(rank))
        if len(ranks) > MAX_SHARE * len(is_reachable) or (
            is_within_allowance and len(is_reachable) <= MAX_WHOLE_RANKS
        ):
            others = np.flatnonzero(is_reachable).tolist()
        else:
            others = [partner for rank in others for partner in focus.with_partners(rank)]
        return [rank for rank in ranks | dict.fromkeys(others) if is_reachable[rank]]

    def _similarly_slow(self, focus: Focus, is_reachable: Mask) -> list[int]:
        """The critical path shows only one of several ranks that are late together, but all wait little."""
        if not (focus.suspects and is_reachable[focus.suspects[0]]):
            return []
        waits = self._sums.shares[0]
        gaps = np.median(waits[is_reachable]) - waits
        found = np.flatnonzero(is_reachable & (gaps > max(MIN_GAP, gaps[focus.suspects[0]] / 2)))
        return found.tolist() if len(found) <= MAX_SUSPECTS else []

    def _choose_outliers(self, focus: Focus, is_reachable: Mask, now_ns: int) -> list[int]:
        """The rank that waits most leads to a straggler, and the one with the longest transfers to a link.

        That holds also where no other followed rank meets them.
        """
        is_at_work = bool(focus.suspects or focus.findings or focus.suspects_transfers)
        self._examined_ns = {rank: ns for rank, ns in self._examined_ns.items() if now_ns - ns < EXAMINED_NS}
        for kind, shares in enumerate(self._sums.shares) if is_reachable.any() else ():
            gaps = np.where(is_reachable, shares - np.median(shares[is_reachable]), 0)
            rank, since_ns = self._outliers.get(kind, (None, now_ns))
            if rank is not None and not is_at_work and now_ns - since_ns > OUTLIER_NS:
                self._examined_ns[rank], rank = now_ns, None
                del self._outliers[kind]
            own = 0 if rank is None else gaps[rank]
            gaps[list(self._examined_ns)] = 0
            if gaps[worst := int(gaps.argmax())] > max(MIN_GAP, 2 * own):
                self._outliers[kind] = worst, now_ns
        return [rank for rank, _ in self._outliers.values()]


def still_ranks(sums: RankSums, is_known: Mask, still_since_ns: int, heard_since_ns: int) -> list[int]:
    """Returns ranks from each place at which some stand still, from the rarest place first.

    In a hang, the ranks that are missing stand apart from the many that wait. So do ranks that go on.
    """
    latest, ranks = sums.latest, np.flatnonzero(is_known)
    is_still = latest[counts.MOVED_NS, ranks] < still_since_ns
    if not is_still.any():
        return []
    is_working = latest[counts.WORKED_NS, ranks] >= still_since_ns
    places = tables.key_of(*latest[counts.PLACE :, ranks], is_working.astype(np.int64))
    places = np.where(sums.heard_since(heard_since_ns)[ranks], np.where(is_still, places, _MOVING), _SILENT)
    order = places.argsort(kind="stable")
    alike = np.split(ranks[order], np.flatnonzero(np.diff(places[order])) + 1)
    chosen: list[int] = []
    for own in sorted(alike, key=len)[:MAX_STILL_RANKS]:
        chosen += (own if len(own) <= FEW_AT_A_PLACE else own[:: -(-len(own) // EXAMPLES)]).tolist()
    return chosen[:MAX_STILL_RANKS]
