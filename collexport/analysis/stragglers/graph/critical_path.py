"""Finds the critical path, by walking back from now through whichever rank came last to each collective.

Counting last arrivals, or summing waits, would instead blame ranks that only pass a delay on.
"""

import heapq
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from operator import attrgetter
from statistics import median_high
from typing import NamedTuple

from collexport.analysis.stragglers.graph.like_links import LikeLinks
from collexport.analysis.stragglers.graph.matching import RankCall
from collexport.analysis.stragglers.graph.pipelines import Pipelines
from collexport.analysis.stragglers.graph.segment import Segment
from collexport.analysis.stragglers.graph.timeline import Timeline, relink_implicit_wait
from collexport.protocol.events import POINT_TO_POINT, SECOND_NS

# All ranks' paths meet within a step if the ranks depend on each other. After this long, or two
# steps, we take it that they do not.
TIMEOUT_NS = 5 * SECOND_NS
# A step's length is not known at first, so this many times the longest segment must have passed too.
TIMEOUT_SEGMENTS = 4
# In a large job, this many of the followed ranks show what the others' programs are like.
MAX_EXAMPLE_RANKS = 16


class FinalizedPath(NamedTuple):
    """Holds a part of the job that no later event can change."""

    timelines: dict[int, Timeline]  # of the ranks that the path holds up
    segments: list[Segment]  # all segments of those ranks, in the order of their ends
    path: list[Segment]  # the latest first


class CriticalPath:
    """Everything before the point where all ranks' paths meet is final. It is yielded once, then freed."""

    def __init__(self, first_timeout_ns: int = 0) -> None:
        """`first_timeout_ns` applies at the start of a job, while the length of a step is not known."""
        self._first_timeout_ns = first_timeout_ns
        self._began_ns = self._forgot_ns = 0
        self.timelines: dict[int, Timeline] = {}
        self.finalized_ns: int | None = None
        self.step_ns = 0
        self.pipelines = Pipelines()
        self.like_links = LikeLinks()
        self.followed: Sequence[int] = ()  # while agents send sums, the ranks whose events are all fetched
        self._step_count = 0  # of the first followed rank
        self._arrivals: dict[RankCall, Segment] = {}
        self._pending: dict[int, deque[Segment]] = {}
        self._peer_sets: OrderedDict[Hashable, list[Segment]] = OrderedDict()
        self._communicating: dict[Hashable, Sequence[int]] = {}  # sets of ranks, since the latest part

    @property
    def timeout_ns(self) -> int:
        age_ns = (self.finalized_ns or 0) - self._began_ns
        is_starting = age_ns < 2 * self._first_timeout_ns
        return max(TIMEOUT_NS, 2 * self.step_ns, self._first_timeout_ns if is_starting else 0)

    def timeline(self, rank: int) -> Timeline:
        if rank not in self.timelines:
            self.timelines[rank] = Timeline(rank, self._arrivals.get, self.like_links)
            self._pending[rank] = deque()
        return self.timelines[rank]

    def remove(self, rank: int) -> None:
        del self.timelines[rank], self._pending[rank]

    def add(self, segment: Segment) -> None:
        self.timeline(segment.rank).add(segment)
        if not segment.ends_in_wait:
            self._arrivals[segment.call] = segment
            if segment.call.start.operation in POINT_TO_POINT:
                self.pipelines.note(segment.rank, segment.call.start, segment.call.start_ns)

    def skip(self, until_ns: int) -> None:
        """Discards all that is not finalized, in order to go on from a later time."""
        for rank, timeline in self.timelines.items():
            timeline.unlinked.clear()
            timeline.head = None
            self._pending[rank].clear()
        for pending in (self._arrivals, self._peer_sets, self._communicating):
            pending.clear()
        self.finalized_ns = self.finalized_ns and max(self.finalized_ns, until_ns)
        self.followed = ()

    def advance(self, until_ns: int, is_last: bool = False) -> Iterator[FinalizedPath]:
        """Links the segments that end by `until_ns`, and yields the parts of the path that become final.

        With `is_last` no event will follow, so all that remains is final.
        """
        grown: dict[int, list[Segment]] = {}
        stages = self.pipelines.stages
        for timeline in self.timelines.values():
            timeline.stage = stages.get(timeline.rank)
            if timeline.unlinked:
                self._link(timeline, until_ns, grown)
        followed = [self.timelines[rank] for rank in self.followed or self.timelines]
        self.step_ns = median_high([timeline.steps.period_ns for timeline in followed] or [0])
        for peer_set in grown.values():
            relink_implicit_wait(peer_set, self.timelines)
        heads = {each.rank: each.head for each in followed if each.head is not None}
        if not heads:
            return
        if self.finalized_ns is None:
            self.finalized_ns = self._began_ns = min(q[0].end_ns for q in self._pending.values() if q)

        meeting = self._meeting_point(heads.values())
        if is_last and self._is_pending(latest := max(heads.values(), key=attrgetter("end_ns"))):
            meeting = latest
        present = {*heads, *self.followed, *(rank for rank, queue in self._pending.items() if queue)}
        parts = [] if meeting is None else [(present, meeting)]
        if not parts and self._is_overdue(max(head.end_ns for head in heads.values()) - self.finalized_ns):
            for ranks in _connected(self._communicating.values()):
                if own := [heads[rank] for rank in ranks if rank in heads]:
                    parts.append((ranks, self._meeting_point(own) or max(own, key=lambda head: head.end_ns)))
        for ranks, last in parts:
            path = list(self._walk(last, ranks))
            timelines = {rank: self.timelines[rank] for rank in sorted(ranks & present)}
            segments = self._finalize(timelines, last.end_ns)
            if self.followed:
                self._share_from_followed(segments)
            yield FinalizedPath(timelines, segments, path)
            for segment in segments:
                segment.release()
        if parts:
            self._communicating.clear()
            self._forget(self.finalized_ns - self.timeout_ns)

    def _is_overdue(self, pending_ns: int) -> bool:
        lengths = (segment.length_ns for queue in self._pending.values() for segment in queue)
        return pending_ns > self.timeout_ns and pending_ns > TIMEOUT_SEGMENTS * max(lengths, default=0)

    def _link(self, timeline: Timeline, until_ns: int, grown: dict[int, list[Segment]]) -> None:
        for rank in self.followed[:MAX_EXAMPLE_RANKS]:
            timeline.learn_from(self.timelines[rank])
        while timeline.unlinked and timeline.unlinked[0].end_ns <= until_ns:
            segment, keys = timeline.link_next()
            self._pending[timeline.rank].append(segment)
            segment.peer_sets = [self._peer_sets.setdefault(key, []) for key in keys]
            for peer_set in segment.peer_sets:
                peer_set.append(segment)
                grown[id(peer_set)] = peer_set
            call = segment.call
            members = (call.rank,) if call.collective is None else call.collective.members
            self._communicating[tuple(members) if len(members) <= 2 else call.group.key] = members
        timeline.steps.update_period()

    def _share_from_followed(self, segments: list[Segment]) -> None:
        """Copies step counts and slowdowns to the other ranks, since only followed ranks can know them."""
        slowdowns = {}
        for segment in segments:
            if segment.rank == self.followed[0]:
                self._step_count = segment.step
            segment.step = self._step_count
            if segment.wait.slowdown:
                slowdowns[segment.wait.dependencies[-1].source] = segment.wait.slowdown
        for wait in (segment.wait for segment in segments) if slowdowns else ():
            if (
                wait.dependencies
                and not wait.slowdown
                and (seen := slowdowns.get(wait.dependencies[-1].source))
            ):
                is_alike = 2 * sum(each.transfer_ns for each in wait.dependencies) > seen.transfer_ns
                wait.slowdown = seen if is_alike else None

    def _is_pending(self, segment: Segment) -> bool:
        queue = self._pending[segment.rank]
        return bool(queue) and segment.end_ns >= queue[0].end_ns

    def _walk(self, segment: Segment | None, ranks: set[int]) -> Iterator[Segment]:
        while segment is not None and segment.rank in ranks and self._is_pending(segment):
            yield segment
            later, segment = segment, segment.wait.previous
            # Where a rank's times are out of order, an end may have moved since it was linked to.
            if segment is not None and segment.rank != later.rank and segment.end_ns >= later.end_ns:
                return

    def _meeting_point(self, heads: Iterable[Segment]) -> Segment | None:
        """Returns the latest pending segment that lies on the paths back from all of these heads."""
        latest_first = [(-head.end_ns, number, head) for number, head in enumerate(heads)]
        seen = {head for _, _, head in latest_first}
        heapq.heapify(latest_first)
        while len(latest_first) > 1:
            segment = heapq.heappop(latest_first)[2]
            if (previous := segment.wait.previous) is None and not segment.follows_gap:
                return None
            if previous is not None and previous not in seen:
                seen.add(previous)
                heapq.heappush(latest_first, (-previous.end_ns, len(seen), previous))
        meeting = latest_first[0][2]
        return meeting if self._is_pending(meeting) else None

    def _finalize(self, ranks: Iterable[int], until_ns: int) -> list[Segment]:
        self.finalized_ns = max(self.finalized_ns or until_ns, until_ns)
        finalized = []
        for rank in ranks:
            queue = self._pending[rank]
            while queue and queue[0].end_ns <= until_ns:
                finalized.append(queue.popleft())
        return sorted(finalized, key=attrgetter("end_ns"))

    def _forget(self, before_ns: int) -> None:
        while self._peer_sets and next(iter(self._peer_sets.values()))[-1].end_ns < before_ns:
            self._peer_sets.popitem(last=False)
        for call in [call for call in self._arrivals if call.start_ns < before_ns]:
            del self._arrivals[call]
        if before_ns - self._forgot_ns < self.timeout_ns:
            return
        self._forgot_ns = before_ns
        for rank, timeline in self.timelines.items():
            # A rank in a long segment still needs the pauses from the beginning of it.
            queue, head = self._pending[rank], timeline.head
            needed_ns = queue[0].begin_ns if queue else head.end_ns if head else before_ns
            if self.followed and rank not in self.followed:  # its next segment may come any time, or never
                needed_ns = before_ns - self.timeout_ns
                while queue and queue[0].end_ns < before_ns:
                    queue.popleft().release()
            timeline.pauses.forget(min(before_ns, needed_ns))
            timeline.samples.forget(min(before_ns, needed_ns))


def _connected(groups: Iterable[Sequence[int]]) -> list[set[int]]:
    parts: list[set[int]] = []
    for group in groups:
        merged = set(group).union(*(part for part in parts if not part.isdisjoint(group)))
        parts = [part for part in parts if part.isdisjoint(merged)] + [merged]
    return parts
