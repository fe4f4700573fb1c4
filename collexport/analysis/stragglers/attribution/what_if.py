"""Simulates the job with some of its delays removed, to see what a fix would really gain.

That can be less than the delays: a second-slowest rank, a transfer that no longer hides behind compute,
or a pipeline's bubble can each take their place.
"""

from collections import OrderedDict, deque
from collections.abc import Collection, Hashable, Sequence
from enum import Enum, auto
from statistics import median

from collexport.analysis import bounded
from collexport.analysis.stragglers.graph.critical_path import FinalizedPath
from collexport.analysis.stragglers.graph.matching import Collective, RankCall
from collexport.analysis.stragglers.graph.segment import Dependency, Segment
from collexport.analysis.stragglers.graph.thread_samples import ThreadSamples

# A rank that waits for a core or the GIL for this share of its time is slow to serve the others too.
# Its helpers' waits do not count for that: too many OpenMP threads crowd only its own operators.
CONTENDED_SHARE = 0.2
# Now and then such a rank gets a core at once. So the fastest of this many transfers shows the link's time.
KEPT_TRANSFERS = 32
# A simulation that has covered less than this share of an excess cannot be extrapolated to it.
MIN_SIMULATED_SHARE = 0.25


class Scenario(Enum):
    EQUAL_RANKS = auto()  # all ranks are equally fast
    FAST_RANKS = auto()  # all are as fast as the faster half, which differs if half of them are slow
    BALANCED_STAGES = auto()  # all pipeline stages are equally busy
    USUAL_LINKS = auto()  # transfers are as fast as they used to be


ScenarioOrRanks = Scenario | frozenset[int]  # a set of ranks means that just those become like their peers


class ContentionModel:
    """Estimates how long transfers would take if the `fixed` ranks had cores and the GIL as others do.

    Such a rank is slow in its transfers too, and not only in its own work. It is slow to take its result,
    and its threads are slow to serve the other members, so their longer transfers are its doing as well.
    """

    def __init__(self, fixed: Collection[int]) -> None:
        self._fixed = fixed
        self._latest = OrderedDict[Hashable, deque[int]]()

    def transfers_ns(self, part: FinalizedPath) -> dict[RankCall | Collective, int]:
        samples = {rank: line.samples for rank, line in part.timelines.items()} if self._fixed else {}
        contended = {
            r for r in samples.keys() & self._fixed if samples[r].own_contention_share > CONTENDED_SHARE
        }
        if not contended:
            return {}
        usual = median([own.contention_share for r, own in samples.items() if r not in self._fixed] or [0.0])
        transfers = {}
        for segment in (segment for segment in part.segments if segment.rank in contended):
            own = samples[segment.rank]
            fixable = max(0, 1 - usual / own.contention_share)
            for dependency in segment.wait.dependencies:
                if dependency.transfer_ns > 0:  # if it did not wait, the other end's time is unknown
                    gain_ns = int(fixable * self._contention_ns(segment, dependency, own))
                    transfers[dependency.source] = dependency.transfer_ns - gain_ns
        return transfers

    def _contention_ns(self, segment: Segment, dependency: Dependency, own: ThreadSamples) -> float:
        transfer_ns, latest_ns = dependency.transfer_ns, self._latest_ns(segment.rank, dependency)
        sampled_ns = own.contention_ns(dependency.done_ns - transfer_ns, dependency.done_ns)
        if own.lacks_gil:
            # The link works on while the rank waits for the GIL, so such a wait need not have cost anything.
            # It shrinks only to the lower quartile, as the fastest would understate the link's usual time.
            return max(0, min(sampled_ns, transfer_ns - latest_ns[len(latest_ns) // 4]))
        if segment.lead_ns is None:
            # The threads that make the transfer are not sampled, but they share its cores. So it shrinks to
            # the fastest recent one, though by no more than the share of time that the rank has no core.
            return max(sampled_ns, min(transfer_ns - latest_ns[0], own.run_queue_share * transfer_ns))
        return sampled_ns

    def _latest_ns(self, rank: int, dependency: Dependency) -> list[int]:
        """Notes a transfer, and returns the latest like it, the fastest first."""
        source = dependency.source
        call = source.last_arrival if isinstance(source, Collective) else source
        start = call.start
        key = (rank, call.group.key, start.operation, start.peer, start.nbytes.bit_length())
        bounded.put(self._latest, key, latest := self._latest.get(key) or deque(maxlen=KEPT_TRANSFERS))
        latest.append(dependency.transfer_ns)
        return sorted(latest)


class WhatIf:
    """Simulates one scenario part by part, and keeps only how far ahead of the real job each rank is."""

    def __init__(self, scenario: ScenarioOrRanks) -> None:
        self.scenario = scenario
        self._fixed = scenario if isinstance(scenario, frozenset) else frozenset()
        self._contention = ContentionModel(self._fixed)
        self._ahead_ns: dict[int, int] = {}
        self._arrivals: OrderedDict[RankCall | Collective, tuple[int, int]] = OrderedDict()  # what-if, real
        self._job_ahead_ns: dict[int, int] = {}  # as last counted, by the lowest rank of those that meet
        self._longest_transfers_ns: dict[RankCall | Collective, int] = {}
        self._parts: deque[tuple[int, int, int]] = deque()  # end, gain and excess

    def simulate(self, part: FinalizedPath, excess_ns: int) -> None:
        """`excess_ns` is the sum of the part's attributed delays that this scenario removes."""
        segments, last, lowest_rank = part.segments, part.path[0], min(part.timelines)
        self._longest_transfers_ns = self._contention.transfers_ns(part)
        implicit_ends: dict[int, int] = {}
        arrivals, lead_ns = self._arrivals, self._job_ahead_ns.get(lowest_rank, 0)
        for segment, length_ns in zip(segments, self._lengths_ns(segments), strict=True):
            if segment.follows_gap:  # its real lead is unknown, so it must not hold the others back
                self._ahead_ns[segment.rank] = lead_ns
                continue
            if not (together := segment.wait.shared_with):
                begin_ns = self._begin_ns(segment)
            elif (begin_ns := implicit_ends.get(id(together), 0)) == 0:
                begin_ns = implicit_ends[id(together)] = max(map(self._begin_ns, together))
            end_ns, real_ns = begin_ns + length_ns, segment.end_ns
            self._ahead_ns[segment.rank] = ahead_ns = real_ns - end_ns
            if ahead_ns > lead_ns:
                lead_ns = ahead_ns
            if not segment.ends_in_wait and (collective := segment.call.collective) is not None:
                arrival, other = (end_ns, real_ns), arrivals.get(collective)
                arrivals[collective] = arrival if other is None or other[0] < end_ns else (other[0], real_ns)
                if not collective.synchronises:
                    arrivals[segment.call] = arrival

        ahead_ns = self._ahead_ns.get(last.rank, 0)
        if not last.ends_in_wait and (collective := last.call.collective) and collective in self._arrivals:
            simulated_ns, real_ns = self._arrivals[collective]
            ahead_ns = real_ns - simulated_ns
        self._parts.append((last.end_ns, ahead_ns - self._job_ahead_ns.get(lowest_rank, 0), excess_ns))
        self._job_ahead_ns[lowest_rank] = ahead_ns

    def forget(self, arrivals_before_ns: int, parts_before_ns: int) -> None:
        while self._arrivals and next(iter(self._arrivals.values()))[1] < arrivals_before_ns:
            self._arrivals.popitem(last=False)
        while self._parts and self._parts[0][0] < parts_before_ns:
            self._parts.popleft()

    def shift(self, by_ns: int) -> None:
        """Closes a gap in the analysis. After it, no rank is ahead of another."""
        for state in (self._ahead_ns, self._arrivals, self._job_ahead_ns):
            state.clear()
        self._parts = deque((end_ns + by_ns, gain, excess) for end_ns, gain, excess in self._parts)

    def gain_ns(self, excess_ns: float, since_ns: int) -> float | None:
        """Scales an excess by the simulated gain per unit of excess. Returns None if too little is known."""
        parts = [part for part in self._parts if part[0] >= since_ns]
        simulated_ns = sum(excess for _, _, excess in parts)
        if simulated_ns <= MIN_SIMULATED_SHARE * excess_ns:
            return None
        return max(0.0, excess_ns * sum(gain for _, gain, _ in parts) / simulated_ns)

    def _begin_ns(self, segment: Segment) -> int:
        ahead_ns = self._ahead_ns.get(segment.rank, 0)
        slowdown = segment.wait.slowdown if self.scenario is Scenario.USUAL_LINKS else None
        begin_ns = segment.wait.ready_ns - ahead_ns
        for source, transfer_ns, done_ns in segment.wait.dependencies:
            arrival = self._arrivals.get(source)  # None if that was before the simulation began
            if slowdown:
                transfer_ns = transfer_ns * slowdown.usual_ns // slowdown.transfer_ns
            elif self._longest_transfers_ns:
                transfer_ns = min(transfer_ns, self._longest_transfers_ns.get(source, transfer_ns))
            if isinstance(source, Collective):
                transfer_ns += source.unseen_ns
            met_ns = done_ns - ahead_ns if arrival is None else arrival[0] + transfer_ns
            if met_ns > begin_ns:
                begin_ns = met_ns
        return begin_ns

    def _lengths_ns(self, segments: Sequence[Segment]) -> list[int]:
        if self.scenario is Scenario.FAST_RANKS:
            return [s.baseline.fast_ns + s.balance.change_ns for s in segments]
        if self.scenario is Scenario.EQUAL_RANKS:
            return [s.baseline.equal_ns + s.balance.change_ns for s in segments]
        if self.scenario is Scenario.BALANCED_STAGES:
            return [s.length_ns + s.balance.change_ns for s in segments]
        return [s.fixed_ns if s.rank in self._fixed else s.end_ns - s.begin_ns for s in segments]
