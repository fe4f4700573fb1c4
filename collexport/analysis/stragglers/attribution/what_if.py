"""Plays the job again with some of its stretches shortened, to see what that would really gain.

A second-slowest rank, a transfer that no longer hides behind compute, or a pipeline's bubble
can each take over where the excess was.

A rank that lacks a core or the GIL is slow in its transfers too, and not only in its own work.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Hashable, Sequence
from enum import Enum, auto
from statistics import median

from collexport.analysis.stragglers.attribution.profile import Samples
from collexport.analysis.stragglers.graph.critical_path import FinalizedPath
from collexport.analysis.stragglers.graph.matching import Collective, RankCall
from collexport.analysis.stragglers.graph.segment import Dependency, Segment

# A rank that waits for a core or the GIL for this share of its time is slow to serve the others too.
# Its helpers' waits do not count for that: too many OpenMP threads crowd only its own operators.
STALLED_SHARE = 0.2
# Now and then such a rank gets a core at once. So the fastest of this many transfers shows the link's time.
KEPT_TRANSFERS = 32


class ContentionModel:
    """How long transfers would take at most, if the cured ranks were no more hindered than the rest.

    Such a rank is slow to take its own result. It also has that while its threads have yet to serve
    the others, so what they take longer is its doing as well.
    """

    def __init__(self, cured: Collection[int]) -> None:
        self._cured = cured
        self._latest: dict[Hashable, deque[int]] = defaultdict(lambda: deque(maxlen=KEPT_TRANSFERS))

    def transfers_ns(self, part: FinalizedPath) -> dict[RankCall | Collective, int]:
        samples = {rank: line.samples for rank, line in part.timelines.items()} if self._cured else {}
        stalled = {r for r in self._cured if r in samples and samples[r].stalled_share > STALLED_SHARE}
        if not stalled:
            return {}
        usual = median([own.hindered_share for r, own in samples.items() if r not in self._cured] or [0.0])
        transfers = {}
        for stretch in (stretch for stretch in part.stretches if stretch.rank in stalled):
            own = samples[stretch.rank]
            curable = max(0, 1 - usual / own.hindered_share)
            for need in stretch.needs:
                if need.transfer_ns > 0:  # else it did not wait, and cannot tell how long the other end needs
                    hindered_ns = self._hindered_ns(stretch, need, own)
                    transfers[need.source] = need.transfer_ns - int(curable * hindered_ns)
        return transfers

    def _hindered_ns(self, stretch: Segment, need: Dependency, own: Samples) -> float:
        transfer_ns, latest_ns = need.transfer_ns, self._latest_ns(stretch.rank, need)
        sampled_ns = own.hindered_ns(need.done_ns - transfer_ns, need.done_ns)
        if own.lacks_gil:
            # The link works on while the rank waits for the GIL, so such a wait need not have cost anything.
            # It spares many transfers, and the very fastest would understate the link's usual time.
            return max(0, min(sampled_ns, transfer_ns - latest_ns[len(latest_ns) // 4]))
        if stretch.lead_ns is None:
            # The threads that make the transfer are not sampled, but they share its cores.
            return max(sampled_ns, min(transfer_ns - latest_ns[0], own.crowding * transfer_ns))
        return sampled_ns

    def _latest_ns(self, rank: int, need: Dependency) -> list[int]:
        """Note a transfer, and return the latest like it, the fastest first."""
        call = need.source.last_arrival if isinstance(need.source, Collective) else need.source
        start = call.start
        latest = self._latest[rank, call.group.key, start.operation, start.peer, start.nbytes.bit_length()]
        latest.append(need.transfer_ns)
        return sorted(latest)


# With less of an excess replayed than this share, the replay says too little about it.
MIN_REPLAYED_SHARE = 0.25


class Cure(Enum):
    LEVEL = auto()  # all ranks are equally fast
    FAST = auto()  # and as fast as the faster half, which differs where half of them are culprits
    BALANCE = auto()  # all pipeline stages are equally busy
    LINKS = auto()  # transfers are as fast as they used to be


Scenario = Cure | frozenset[int]  # or these ranks are like their peers


class WhatIf:
    """One scenario. It follows the job part by part, and keeps only how far ahead of it each rank is."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self._cured = scenario if isinstance(scenario, frozenset) else frozenset()
        self._hindrance = ContentionModel(self._cured)
        self._ahead_ns: dict[int, int] = {}
        self._arrivals: OrderedDict[RankCall | Collective, tuple[int, int]] = OrderedDict()  # replayed, real
        self._job_ahead_ns: dict[int, int] = {}  # as last counted, by the lowest rank of those that meet
        self._longest_transfers_ns: dict[RankCall | Collective, int] = {}
        self._parts: deque[tuple[int, int, int]] = deque()  # end, gain and excess

    def play(self, part: FinalizedPath, excess_ns: int) -> None:
        """`excess_ns` is what was charged for this part."""
        stretches, last, lowest_rank = part.stretches, part.path[0], min(part.timelines)
        self._longest_transfers_ns = self._hindrance.transfers_ns(part)
        unseen_ends: dict[int, int] = {}
        arrivals, lead_ns = self._arrivals, self._job_ahead_ns.get(lowest_rank, 0)
        for stretch, length_ns in zip(stretches, self._lengths_ns(stretches), strict=True):
            if stretch.opens:  # we do not know how far ahead it would be, so it must not hold the others back
                self._ahead_ns[stretch.rank] = lead_ns
                continue
            if not stretch.waited_with:
                begin_ns = self._begin_ns(stretch)
            elif (begin_ns := unseen_ends.get(id(stretch.waited_with), 0)) == 0:
                begin_ns = unseen_ends[id(stretch.waited_with)] = max(
                    map(self._begin_ns, stretch.waited_with)
                )
            end_ns, real_ns = begin_ns + length_ns, stretch.end_ns
            self._ahead_ns[stretch.rank] = ahead_ns = real_ns - end_ns
            if ahead_ns > lead_ns:
                lead_ns = ahead_ns
            if not stretch.is_wait and (collective := stretch.call.collective) is not None:
                arrival, other = (end_ns, real_ns), arrivals.get(collective)
                arrivals[collective] = arrival if other is None or other[0] < end_ns else (other[0], real_ns)
                if not collective.synchronises:
                    arrivals[stretch.call] = arrival

        ahead_ns = self._ahead_ns.get(last.rank, 0)
        if not last.is_wait and (collective := last.call.collective) and collective in self._arrivals:
            replayed_ns, real_ns = self._arrivals[collective]
            ahead_ns = real_ns - replayed_ns
        self._parts.append((last.end_ns, ahead_ns - self._job_ahead_ns.get(lowest_rank, 0), excess_ns))
        self._job_ahead_ns[lowest_rank] = ahead_ns

    def forget(self, arrivals_before_ns: int, parts_before_ns: int) -> None:
        while self._arrivals and next(iter(self._arrivals.values()))[1] < arrivals_before_ns:
            self._arrivals.popitem(last=False)
        while self._parts and self._parts[0][0] < parts_before_ns:
            self._parts.popleft()

    def postpone(self, by_ns: int) -> None:
        """The job goes on after a gap, with all ranks level."""
        for state in (self._ahead_ns, self._arrivals, self._job_ahead_ns):
            state.clear()
        self._parts = deque(
            (end_ns + by_ns, gain_ns, excess_ns) for end_ns, gain_ns, excess_ns in self._parts
        )

    def gain_ns(self, excess_ns: float, since_ns: int) -> float | None:
        """What is to be gained from this excess, going by those parts of it that were replayed."""
        parts = [part for part in self._parts if part[0] >= since_ns]
        replayed_ns = sum(excess for _, _, excess in parts)
        if replayed_ns <= MIN_REPLAYED_SHARE * excess_ns:
            return None
        return max(0.0, excess_ns * sum(gain for _, gain, _ in parts) / replayed_ns)

    def _begin_ns(self, stretch: Segment) -> int:
        ahead_ns = self._ahead_ns.get(stretch.rank, 0)
        slowdown = stretch.slowdown if self.scenario is Cure.LINKS else None
        begin_ns = stretch.ready_ns - ahead_ns
        for source, transfer_ns, done_ns in stretch.needs:
            arrival = self._arrivals.get(source)  # None if that was before the replay began
            if slowdown:
                transfer_ns = transfer_ns * slowdown.usual_ns // slowdown.transfer_ns
            elif self._longest_transfers_ns:
                transfer_ns = min(transfer_ns, self._longest_transfers_ns.get(source, transfer_ns))
            met_ns = done_ns - ahead_ns if arrival is None else arrival[0] + transfer_ns
            if met_ns > begin_ns:
                begin_ns = met_ns
        return begin_ns

    def _lengths_ns(self, stretches: Sequence[Segment]) -> list[int]:
        if self.scenario is Cure.FAST:
            return [s.fast_ns + s.balancing_ns for s in stretches]
        if self.scenario is Cure.LEVEL:
            return [s.level_ns + s.balancing_ns for s in stretches]
        if self.scenario is Cure.BALANCE:
            return [s.length_ns + s.balancing_ns for s in stretches]
        return [s.cured_ns if s.rank in self._cured else s.end_ns - s.begin_ns for s in stretches]
