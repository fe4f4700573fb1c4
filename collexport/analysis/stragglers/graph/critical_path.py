"""The critical path: back from now, through whichever rank came last to each collective."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from operator import attrgetter
from statistics import median_high
from typing import NamedTuple

from collexport.analysis.stragglers.graph import implicit_waits
from collexport.analysis.stragglers.graph.matching import RankCall
from collexport.analysis.stragglers.graph.pipelines import Pipelines
from collexport.analysis.stragglers.graph.segment import Segment
from collexport.analysis.stragglers.graph.timeline import Timeline
from collexport.protocol.events import POINT_TO_POINT, SECOND_NS

# All ranks' paths meet within a step if the ranks depend on each other. After this long, or two
# steps, we take it that they do not.
PATIENCE_NS = 5 * SECOND_NS
# The first so many followed ranks show what the others' programs are like.
MAX_MODELS = 16


class FinalizedPath(NamedTuple):
    """A piece of the job that no later event can change."""

    timelines: dict[int, Timeline]  # of the ranks that the path holds up
    stretches: list[Segment]  # all of theirs, in the order of their ends
    path: list[Segment]  # the latest first


class CriticalPath:
    """Hands out each part of the path once, when no later event can change it, and then lets it go."""

    def __init__(self, first_patience_ns: int = 0) -> None:
        """`first_patience_ns` is for the time in which a step's length is not known yet."""
        self._first_patience_ns = first_patience_ns
        self._began_ns = self._forgot_ns = 0
        self.timelines: dict[int, Timeline] = {}
        self.settled_ns: int | None = None
        self.step_ns = 0
        self.pipelines = Pipelines()
        self.followed: Sequence[int] = ()  # in excerpts; the other ranks are seen only while they matter
        self._count = (0, 0)  # the step and the flush of the first of them
        self._arrivals: dict[RankCall, Segment] = {}
        self._unsettled: dict[int, deque[Segment]] = {}
        self._cohorts: OrderedDict[Hashable, list[Segment]] = OrderedDict()
        self._active: dict[Hashable, Sequence[int]] = {}  # sets of ranks that have communicated lately

    @property
    def patience_ns(self) -> int:
        age_ns = (self.settled_ns or 0) - self._began_ns
        return max(
            PATIENCE_NS, 2 * self.step_ns, self._first_patience_ns * (age_ns < 2 * self._first_patience_ns)
        )

    def timeline(self, rank: int) -> Timeline:
        if rank not in self.timelines:
            self.timelines[rank] = Timeline(rank, self._arrivals.get)
            self._unsettled[rank] = deque()
        return self.timelines[rank]

    def add(self, stretch: Segment) -> None:
        self.timeline(stretch.rank).add(stretch)
        if not stretch.is_wait:
            self._arrivals[stretch.call] = stretch
            if stretch.call.start.operation in POINT_TO_POINT:
                self.pipelines.note(stretch.call)

    def skip(self, until_ns: int) -> None:
        """Give up all that is not settled."""
        for rank, timeline in self.timelines.items():
            timeline.unlinked.clear()
            timeline.head = None
            self._unsettled[rank].clear()
        for pending in (self._arrivals, self._cohorts, self._active):
            pending.clear()
        self.settled_ns = self.settled_ns and max(self.settled_ns, until_ns)
        self.followed = ()

    def advance(self, until_ns: int) -> Iterator[FinalizedPath]:
        """Yield the newly settled parts."""
        grown: dict[int, list[Segment]] = {}
        stages = self.pipelines.stages
        for timeline in self.timelines.values():
            timeline.stage = stages.get(timeline.rank)
            if timeline.unlinked:
                self._link(timeline, until_ns, grown)
        whole = [self.timelines[rank] for rank in self.followed or self.timelines]
        self.step_ns = median_high([timeline.steps.period_ns for timeline in whole] or [0])
        for cohort in grown.values():
            implicit_waits.relink(cohort, self.timelines)
        heads = {line.rank: line.head for line in whole if line.head is not None}
        if not heads:
            return
        if self.settled_ns is None:
            self.settled_ns = self._began_ns = min(q[0].end_ns for q in self._unsettled.values() if q)

        meeting = self._meeting_point(heads.values())
        present = {*heads, *self.followed, *(rank for rank, queue in self._unsettled.items() if queue)}
        parts = [] if meeting is None else [(present, meeting)]
        if not parts and max(head.end_ns for head in heads.values()) - self.settled_ns > self.patience_ns:
            for ranks in _connected(self._active.values()):
                if own := [heads[rank] for rank in ranks if rank in heads]:
                    parts.append((ranks, self._meeting_point(own) or max(own, key=lambda head: head.end_ns)))
        for ranks, last in parts:
            path = list(self._walk(last, ranks))
            timelines = {rank: self.timelines[rank] for rank in sorted(ranks & present)}
            stretches = self._settle(timelines, last.end_ns)
            if self.followed:
                self._lend_to_all(stretches)
            yield FinalizedPath(timelines, stretches, path)
            for stretch in stretches:
                stretch.let_go()
        if parts:
            self._active.clear()
            self._forget(self.settled_ns - self.patience_ns)

    def _link(self, timeline: Timeline, until_ns: int, grown: dict[int, list[Segment]]) -> None:
        for rank in self.followed[:MAX_MODELS]:
            timeline.learn_from(self.timelines[rank])
        while timeline.unlinked and timeline.unlinked[0].end_ns <= until_ns:
            stretch, keys = timeline.link_next()
            self._unsettled[timeline.rank].append(stretch)
            stretch.cohorts = [self._cohorts.setdefault(key, []) for key in keys]
            for cohort in stretch.cohorts:
                cohort.append(stretch)
                grown[id(cohort)] = cohort
            call = stretch.call
            members = (call.rank,) if call.collective is None else call.collective.members
            self._active[tuple(members) if len(members) <= 2 else call.group.key] = members
        timeline.steps.review()

    def _lend_to_all(self, stretches: list[Segment]) -> None:
        """Only a rank that has long been followed can count steps, or knows what transfers used to take."""
        slowdowns = {}
        for stretch in stretches:
            if stretch.rank == self.followed[0]:
                self._count = stretch.step, stretch.flush
            stretch.step, stretch.flush = self._count
            if stretch.slowdown:
                slowdowns[stretch.needs[-1].source] = stretch.slowdown
        for stretch in stretches if slowdowns else ():
            if stretch.needs and (seen := slowdowns.get(stretch.needs[-1].source)) and not stretch.slowdown:
                is_alike = 2 * sum(need.transfer_ns for need in stretch.needs) > seen.transfer_ns
                stretch.slowdown = seen if is_alike else None

    def _is_open(self, stretch: Segment) -> bool:
        queue = self._unsettled[stretch.rank]
        return bool(queue) and stretch.end_ns >= queue[0].end_ns

    def _walk(self, stretch: Segment | None, ranks: set[int]) -> Iterator[Segment]:
        while stretch is not None and stretch.rank in ranks and self._is_open(stretch):
            yield stretch
            stretch = stretch.previous

    def _meeting_point(self, heads: Iterable[Segment]) -> Segment | None:
        """The latest unsettled stretch that lies on all of these paths."""
        latest_first = [(-head.end_ns, number, head) for number, head in enumerate(heads)]
        seen = {head for _, _, head in latest_first}
        heapq.heapify(latest_first)
        while len(latest_first) > 1:
            stretch = heapq.heappop(latest_first)[2]
            if (previous := stretch.previous) is None and not stretch.opens:
                return None
            if previous is not None and previous not in seen:
                seen.add(previous)
                heapq.heappush(latest_first, (-previous.end_ns, len(seen), previous))
        meeting = latest_first[0][2]
        return meeting if self._is_open(meeting) else None

    def _settle(self, ranks: Iterable[int], until_ns: int) -> list[Segment]:
        self.settled_ns = max(self.settled_ns or until_ns, until_ns)
        settled = []
        for rank in ranks:
            queue = self._unsettled[rank]
            while queue and queue[0].end_ns <= until_ns:
                settled.append(queue.popleft())
        return sorted(settled, key=attrgetter("end_ns"))

    def _forget(self, before_ns: int) -> None:
        while self._cohorts and next(iter(self._cohorts.values()))[-1].end_ns < before_ns:
            self._cohorts.popitem(last=False)
        for call in [call for call in self._arrivals if call.start_ns < before_ns]:
            del self._arrivals[call]
        if before_ns - self._forgot_ns < self.patience_ns:
            return
        self._forgot_ns = before_ns
        for rank, timeline in self.timelines.items():
            # A rank in a long stretch still needs the pauses from the beginning of it.
            queue, head = self._unsettled[rank], timeline.head
            needed_ns = queue[0].begin_ns if queue else head.end_ns if head else before_ns
            if self.followed and rank not in self.followed:  # its next stretch may come any time, or never
                needed_ns = before_ns - self.patience_ns
                while queue and queue[0].end_ns < before_ns:
                    queue.popleft().let_go()
            timeline.pauses.forget(min(before_ns, needed_ns))
            timeline.samples.forget(min(before_ns, needed_ns))


def _connected(groups: Iterable[Sequence[int]]) -> list[set[int]]:
    parts: list[set[int]] = []
    for group in groups:
        merged = set(group).union(*(part for part in parts if not part.isdisjoint(group)))
        parts = [part for part in parts if part.isdisjoint(merged)] + [merged]
    return parts
