"""Compares each segment with its peers: the same segment of the program on other ranks."""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from statistics import median

from collexport.analysis.stragglers.graph.expected_waits import ExpectedWaits
from collexport.analysis.stragglers.graph.gc_pauses import LONG_PAUSE_NS
from collexport.analysis.stragglers.graph.segment import Baseline, Segment
from collexport.analysis.stragglers.graph.timeline import Timeline

# This many ranks show well enough whether all collected their garbage at about the same time.
MAX_SAMPLED_RANKS = 16


class PeerSet:
    """Holds segments that are each other's peers, and the sorted lengths, ends and pauses of the usual ones.

    Those are the segments of the ranks in `norm`, or all if none of those is a member.
    """

    def __init__(self, members: list[Segment], norm: Collection[int]) -> None:
        self.members = members
        usual = [member for member in members if member.rank in norm] if norm else None
        self._norm, usual = norm if usual else (), usual or members
        self.lengths = sorted([member.end_ns - member.begin_ns for member in usual])
        self.ends = sorted([member.end_ns for member in usual])
        self.pauses = sorted([member.paused_ns for member in usual])
        unpaused = sorted([member.end_ns - member.begin_ns - member.paused_ns for member in usual])
        self.typical_work_ns = unpaused[(len(usual) - 1) // 2]
        # A median, so that one slow rank does not set the norm.
        self.mean_work_ns = (self.typical_work_ns + unpaused[len(usual) // 2]) // 2

    def median_of_others(self, ordered: Sequence[int], own: int) -> int:
        """Returns the median of one of the sorted lists. Without a norm, a member's own value is left out."""
        place, count = (len(ordered),) * 2 if self._norm else (bisect_left(ordered, own), len(ordered) - 1)
        low, high = (count - 1) // 2, count // 2
        return (ordered[low + (low >= place)] + ordered[high + (high >= place)]) // 2


class PeerComparison:
    """Gives each segment of one finalized part its `Baseline`. `timelines` has the ranks of that part."""

    def __init__(
        self, timelines: Mapping[int, Timeline], expected_waits: ExpectedWaits, norm: Collection[int]
    ) -> None:
        self.timelines = timelines
        self._norm = norm
        self._expected_waits = expected_waits
        self._peer_sets: dict[int, PeerSet] = {}
        self._some_ranks = list(
            islice(timelines.values(), 0, None, max(1, len(timelines) // MAX_SAMPLED_RANKS))
        )

    def peer_set(self, segment: Segment) -> PeerSet | None:
        """Returns the largest set that the segment belongs to, or None if it has no peers."""
        best = None
        for members in segment.peer_sets:
            if len(members) > (1 if best is None else len(best.members)):
                if id(members) not in self._peer_sets:
                    present = [member for member in members if member.rank in self.timelines]
                    self._peer_sets[id(members)] = PeerSet(present, self._norm)
                if len(self._peer_sets[id(members)].members) > (len(best.members) if best else 1):
                    best = self._peer_sets[id(members)]
        return best

    def compare(self, segment: Segment) -> None:
        peer_set, length_ns, paused_ns = self.peer_set(segment), segment.length_ns, segment.paused_ns
        has_pauses = paused_ns or (peer_set is not None and peer_set.pauses[-1])
        usual_paused_ns = self._usual_pause_ns(segment, peer_set) if has_pauses else 0
        shared_pause_ns = min(paused_ns, usual_paused_ns)
        typical_ns = length_ns - paused_ns
        fixed_ns = equal_ns = typical_ns + shared_pause_ns
        has_peers = False
        if peer_set is not None and segment.comparable:
            has_peers, typical_ns = True, peer_set.typical_work_ns
            equal_ns = peer_set.mean_work_ns + shared_pause_ns
            work_ns = peer_set.median_of_others(peer_set.lengths, length_ns)
            work_ns -= peer_set.median_of_others(peer_set.pauses, paused_ns) if has_pauses else 0
            fixed_ns = max(0, work_ns) + usual_paused_ns
        fast_ns = typical_ns + shared_pause_ns

        if expected_ns := self._expected_waits.total_ns(segment.begin_ns, segment.end_ns):
            fixed_ns = min(length_ns, fixed_ns + expected_ns)
            equal_ns, fast_ns = min(length_ns, equal_ns + expected_ns), min(length_ns, fast_ns + expected_ns)
            typical_ns = max(0, min(typical_ns, length_ns - expected_ns))
        # After an implicit wait, we cannot tell how much of the segment was that wait.
        excess_ns = 0 if segment.wait.shared_with else max(0, length_ns - fixed_ns)
        segment.baseline = Baseline(
            has_peers, usual_paused_ns, excess_ns, typical_ns, fixed_ns, equal_ns, fast_ns
        )

    def _usual_pause_ns(self, segment: Segment, peer_set: PeerSet | None) -> int:
        usual_ns = (
            segment.paused_ns
            if peer_set is None
            else peer_set.median_of_others(peer_set.pauses, segment.paused_ns)
        )
        in_pipeline = self.timelines[segment.rank].stage is not None
        if min(usual_ns, segment.paused_ns) >= LONG_PAUSE_NS and (peer_set is None or in_pipeline):
            # Ranks with other programs reach a planned collection at about the same time, not the same call.
            around = (segment.begin_ns - segment.paused_ns, segment.end_ns + segment.paused_ns)
            others = [line.pauses.total_ns(*around) for line in self._some_ranks if line.rank != segment.rank]
            usual_ns = min(usual_ns, int(median(others or [usual_ns])))
        return usual_ns
