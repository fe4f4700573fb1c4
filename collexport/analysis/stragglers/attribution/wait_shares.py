"""Gives a second, simple view of a job: the share of its time that each rank spends inside collectives.

Ranks that keep the same pace and do the same work wait equally long. So a rank that waits much more than
others shows lost time, even where the critical path finds nobody slower than its peers.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from collexport.analysis.stragglers.graph.expected_waits import ExpectedWaits
from collexport.analysis.stragglers.graph.pipelines import Stage
from collexport.analysis.stragglers.graph.segment import Segment
from collexport.analysis.thresholds import RECENT_SPAN


class Imbalance(NamedTuple):
    share: float  # of the time, by which the rank that waits most exceeds the one that waits least
    fast: list[int]  # the ranks that are nearer to the first, which leads the list
    slow: list[int]  # the others, with the one that waits least first


class _Totals(NamedTuple):
    waited_ns: int = 0
    seen_ns: int = 0
    longest_ns: int = 0


class WaitShares:
    def __init__(self, expected_waits: ExpectedWaits) -> None:
        self._expected_waits = expected_waits
        self._ended_ns: dict[int, int] = {}
        self._periods: deque[tuple[int, dict[int, _Totals]]] = deque()  # the beginning, and totals by rank

    def add(self, segments: Sequence[Segment], followed: Collection[int], window_ns: int) -> None:
        """Takes the finalized segments, in order. Only those of followed ranks are complete."""
        now_ns, period_ns = segments[-1].end_ns, RECENT_SPAN * window_ns / 2
        if not self._periods or now_ns - self._periods[-1][0] >= period_ns:
            self._periods.append((now_ns, {}))
        while self._periods[0][0] < now_ns - window_ns:
            self._periods.popleft()
        totals = self._periods[-1][1]
        for segment in segments:
            since_ns, self._ended_ns[segment.rank] = self._ended_ns.get(segment.rank), segment.end_ns
            if since_ns is not None and not segment.follows_gap and segment.rank in followed:
                waited_ns = segment.begin_ns - since_ns
                # An expected delay may come long before the wait that it causes, so it counts wherever it is.
                waited_ns -= self._expected_waits.total_ns(since_ns, segment.end_ns)
                so_far_ns, seen_ns, longest_ns = totals.get(segment.rank, (0, 0, 0))
                seen_ns += segment.end_ns - since_ns
                totals[segment.rank] = _Totals(so_far_ns + waited_ns, seen_ns, max(longest_ns, waited_ns))

    def imbalance(self, stages: Mapping[int, Stage], least_share: float) -> Imbalance | None:
        """Looks at the window, and then at its end. Ranks are compared within their pipeline stage."""
        for periods in (list(self._periods), list(self._periods)[-2:]):
            by_rank, by_stage = defaultdict(list), defaultdict(list)
            for _, totals in periods:
                for rank, own in totals.items():
                    by_rank[rank].append(own)
            for rank, own_totals in by_rank.items():
                waited, seen, longest = zip(*own_totals, strict=True)
                by_stage[stages.get(rank)].append(
                    (max(0, sum(waited)) / max(1, sum(seen)), max(longest) / max(1, sum(seen)), rank)
                )
            for shares in map(sorted, by_stage.values()):
                (least, least_longest, _), (most, longest, _) = shares[0], shares[-1]
                if most - least - max(0, longest - least_longest) >= least_share:  # one wait proves nothing
                    slow = [rank for share, _, rank in shares if 2 * share < least + most]
                    return Imbalance(most - least, [rank for _, _, rank in shares[len(slow) :]][::-1], slow)
        return None
