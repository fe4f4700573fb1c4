"""Compares each stretch with its peers: the same stretch of the program on other ranks."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import islice
from statistics import median

from collexport.analysis.stragglers.graph.expected_waits import ExpectedWaits
from collexport.analysis.stragglers.graph.gc_pauses import DELAYING_NS
from collexport.analysis.stragglers.graph.segment import Segment
from collexport.analysis.stragglers.graph.timeline import Timeline

# So many ranks show well enough whether all collected at some time.
MAX_WITNESSES = 16


class Cohort:
    """Stretches that are each other's peers."""

    def __init__(self, members: list[Segment]) -> None:
        self.members = members
        self.lengths = sorted([member.end_ns - member.begin_ns for member in members])
        self.ends = sorted([member.end_ns for member in members])
        self.pauses = sorted([member.paused_ns for member in members])
        unpaused = sorted([member.end_ns - member.begin_ns - member.paused_ns for member in members])
        self.typical_work_ns = unpaused[(len(members) - 1) // 2]
        # A median, so that one slow rank does not set the norm.
        self.mean_work_ns = (self.typical_work_ns + unpaused[len(members) // 2]) // 2


class Peers:
    """For one settled part of the job, whose ranks are those of `timelines`."""

    def __init__(self, timelines: Mapping[int, Timeline], excuses: ExpectedWaits) -> None:
        self.timelines = timelines
        self._excuses = excuses
        self._cohorts: dict[int, Cohort] = {}
        self._witnesses = list(islice(timelines.values(), 0, None, max(1, len(timelines) // MAX_WITNESSES)))

    def cohort(self, stretch: Segment) -> Cohort | None:
        """The largest that it belongs to; None if it is alone."""
        best = None
        for members in stretch.cohorts:
            if len(members) > (1 if best is None else len(best.members)):
                if id(members) not in self._cohorts:
                    self._cohorts[id(members)] = Cohort([m for m in members if m.rank in self.timelines])
                if len((cohort := self._cohorts[id(members)]).members) > (len(best.members) if best else 1):
                    best = cohort
        return best

    def compare(self, stretch: Segment) -> None:
        cohort, length_ns = self.cohort(stretch), stretch.length_ns
        has_pauses = stretch.paused_ns or (cohort is not None and cohort.pauses[-1])
        stretch.usual_paused_ns = self._usual_pause_ns(stretch, cohort) if has_pauses else 0
        stretch.typical_ns = level_ns = length_ns - stretch.paused_ns
        shared_pause_ns = min(stretch.paused_ns, stretch.usual_paused_ns)
        stretch.cured_ns = level_ns + shared_pause_ns
        if cohort is not None and stretch.comparable:
            stretch.judged = True
            stretch.typical_ns, level_ns = cohort.typical_work_ns, cohort.mean_work_ns
            work_ns = median_without(cohort.lengths, length_ns)
            work_ns -= median_without(cohort.pauses, stretch.paused_ns) if has_pauses else 0
            stretch.cured_ns = max(0, work_ns) + stretch.usual_paused_ns
        stretch.level_ns = level_ns + shared_pause_ns
        stretch.fast_ns = stretch.typical_ns + shared_pause_ns

        if excused_ns := self._excuses.total_ns(stretch.begin_ns, stretch.end_ns):
            stretch.cured_ns = min(length_ns, stretch.cured_ns + excused_ns)
            stretch.level_ns = min(length_ns, stretch.level_ns + excused_ns)
            stretch.fast_ns = min(length_ns, stretch.fast_ns + excused_ns)
            stretch.typical_ns = max(0, min(stretch.typical_ns, length_ns - excused_ns))
        # We cannot tell how much of it was the wait.
        stretch.excess_ns = 0 if stretch.waited_with else max(0, length_ns - stretch.cured_ns)

    def _usual_pause_ns(self, stretch: Segment, cohort: Cohort | None) -> int:
        usual_ns = stretch.paused_ns if cohort is None else median_without(cohort.pauses, stretch.paused_ns)
        in_pipeline = self.timelines[stretch.rank].stage is not None
        if min(usual_ns, stretch.paused_ns) >= DELAYING_NS and (cohort is None or in_pipeline):
            # Ranks with other programs reach a planned collection at about the same time, not the same call.
            around = (stretch.begin_ns - stretch.paused_ns, stretch.end_ns + stretch.paused_ns)
            others = [line.pauses.total_ns(*around) for line in self._witnesses if line.rank != stretch.rank]
            usual_ns = min(usual_ns, int(median(others or [usual_ns])))
        return usual_ns


def median_without(ordered: Sequence[int], own: int) -> int:
    """Of the other values, `own` being one of them."""
    place, count = bisect_left(ordered, own), len(ordered) - 1
    low, high = (count - 1) // 2, count // 2
    return (ordered[low + (low >= place)] + ordered[high + (high >= place)]) // 2
