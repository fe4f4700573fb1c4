"""Keeps the slices of the last seconds and of one step's surroundings, within a bounded size."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from collexport.analysis.rank_names import spread
from collexport.analysis.steps.analysis import StepAnalysis
from collexport.analysis.stragglers.detector import StragglerDetector
from collexport.analysis.stragglers.graph.critical_path import FinalizedPath
from collexport.analysis.stragglers.graph.matching import RankCall
from collexport.analysis.stragglers.graph.segment import Blocker, Segment
from collexport.analysis.timeline import slices
from collexport.analysis.timeline.costliest import Step, StepCosts
from collexport.analysis.timeline.slices import JOB, Chunk, Slice
from collexport.analysis.timeline.view import (
    CONTEXT_STEPS,
    MAX_RANKS,
    Excerpt,
    TimelineView,
    around,
    between,
    holds,
)
from collexport.protocol.events import SECOND_NS

RECENT_NS = 20 * SECOND_NS
# This many slices take about 5 MB. The chunks around the costliest step may hold half as many again.
MAX_SLICES = 100_000
MAX_EXCERPT_SLICES = 3 * MAX_SLICES // 2
# Without steps, an excerpt has this much time before and after the costliest work.
CONTEXT_NS = SECOND_NS
# A job with many calls in a step gets fewer ranks than MAX_RANKS, so that the steps fit.
MIN_RANKS = 2
SLICES_PER_CALL = 4
# Suspects, and the ranks with most of the critical path, are kept besides: up to this many of each.
MAX_NOTABLE_RANKS = 4
MAX_OPEN_CALLS = 4096


class TimelineBuffer:
    """Observes an analysis. It keeps the surroundings of the costliest step, or else of step `wanted`."""

    def __init__(self, wanted: int | None = None) -> None:
        self._wanted = wanted
        self._recent: deque[tuple[Chunk, Sequence[Step]]] = deque()  # each with the steps that end in it
        self._size = 0  # of the recent chunks
        self._kept: Excerpt | None = None
        self._last_step: int | None = None
        self._open_calls: list[RankCall] = []

    def attach(self, stragglers: StragglerDetector, steps: StepAnalysis) -> None:
        """Call this before the first batch, and again with the new objects if the analysis starts afresh."""
        self._stragglers = stragglers
        self._costs = StepCosts(steps, stragglers.expected_waits)
        self._previous: dict[int, Segment] = {}  # each rank's latest segment
        self._skipped_ns, self._seen_since_ns = -1, 0
        stragglers.on_path.append(self._add_part)

    def view(self) -> TimelineView:
        recent, open_calls = tuple(self._recent), tuple(self._open_calls)
        return TimelineView(recent, self._kept, self._wanted, self._last_step, open_calls)

    def _add_part(self, part: FinalizedPath) -> None:
        if self._stragglers.skipped_ns != self._skipped_ns:
            self._skipped_ns = self._stragglers.skipped_ns
            self._seen_since_ns = min(segment.begin_ns for segment in part.segments)
            self._previous.clear()
        if len(self._previous) > 2 * len(self._stragglers.ranks):  # the hub has stopped tracking many
            self._previous = {rank: own for rank, own in self._previous.items() if rank in part.timelines}
        path, first = _traced(part.path), min(self._stragglers.followed)
        call_times_ns = (s.end_ns for s in part.segments if s.rank == first and not s.ends_in_wait)
        steps = self._costs.advance(call_times_ns, self._seen_since_ns, part.path[0].end_ns)
        by_rank = self._copy(part, set(path), self._choose_ranks(path))
        by_rank[JOB] = [("path", each.begin_ns, each.end_ns, (each.rank,)) for each in path]
        by_rank[JOB] += [("step", step.begin_ns, step.end_ns, (step.first, step.last)) for step in steps]
        if sum(map(len, by_rank.values())) > MAX_SLICES:
            by_rank = {rank: own[-(MAX_SLICES // len(by_rank)) :] for rank, own in by_rank.items()}
        self._append(Chunk(by_rank), steps)
        if steps:
            self._last_step = steps[-1].last
            self._keep_step(steps)
        elif self._wanted is None and not (self._kept and self._kept.step):
            self._keep_work(max(path, key=lambda segment: segment.baseline.excess_ns))

    def _choose_ranks(self, path: Iterable[Segment]) -> set[int]:
        per_rank = SLICES_PER_CALL * max(1, self._costs.usual_calls) * (CONTEXT_STEPS + 1)
        count, followed = min(MAX_RANKS, max(MIN_RANKS, MAX_SLICES // per_rank)), self._stragglers.followed
        ordered, path_ns = sorted(followed), Counter[int]()
        for segment in path:
            path_ns[segment.rank] += segment.length_ns
        return {
            *(ordered[index] for index in _spread_indices(len(ordered))[:count]),
            *self._stragglers.focus().suspects[:MAX_NOTABLE_RANKS],
            *(rank for rank, _ in path_ns.most_common(MAX_NOTABLE_RANKS)),
        }

    def _copy(self, part: FinalizedPath, path: set[Segment], ranks: set[int]) -> dict[int, list[Slice]]:
        by_rank, since_ns, calls = defaultdict[int, list[Slice]](list), dict[int, int](), self._open_calls
        for segment in part.segments:
            rank = segment.rank
            before, self._previous[rank] = None if segment.follows_gap else self._previous.get(rank), segment
            if rank in ranks:
                since_ns.setdefault(rank, before.end_ns if before else segment.begin_ns)
                by_rank[rank] += slices.of_segment(segment, before, segment in path, part.timelines[rank])
                if not segment.ends_in_wait:
                    calls.append(segment.call)
        for rank, after_ns in since_ns.items():
            by_rank[rank] += slices.of_thread(part.timelines[rank], after_ns, self._previous[rank].end_ns)
        # A call may outlast its segment by far. It goes into the chunk of the time at which it has ended.
        self._open_calls = [call for call in calls if not call.has_ended][-MAX_OPEN_CALLS:]
        is_open = set(self._open_calls).__contains__
        for rank, own in slices.of_calls(call for call in calls if not is_open(call)).items():
            by_rank[rank] += own
        return by_rank

    def _append(self, chunk: Chunk, steps: Sequence[Step]) -> None:
        if (kept := self._kept) and chunk.overlaps(kept.begin_ns, kept.end_ns):
            has_room = sum(each.size for each in kept.chunks) + chunk.size <= MAX_EXCERPT_SLICES
            self._kept = replace(kept, chunks=(*kept.chunks, chunk)) if has_room else kept
        self._recent.append((chunk, steps))
        self._size += chunk.size
        # The steps of this chunk, and the one that is running, may have begun longer ago.
        costs = self._costs
        began_ns = steps[0].begin_ns if steps else costs.previous.time_ns if costs.previous else chunk.end_ns
        needed_ns = min(chunk.end_ns - RECENT_NS, began_ns - CONTEXT_STEPS * costs.usual_ns)
        while self._size > MAX_SLICES or self._recent[0][0].end_ns < needed_ns:
            self._size -= self._recent.popleft()[0].size

    def _keep_step(self, steps: Iterable[Step]) -> None:
        fitting = (step for step in steps if self._wanted is None or holds(step, self._wanted))
        best = max(fitting, key=lambda step: step.cost, default=None)
        kept = self._kept.step if self._kept else None
        if best and (kept is None or best.cost > kept.cost):
            self._kept = around(best, self._recent)

    def _keep_work(self, segment: Segment) -> None:
        if self._kept is None or segment.baseline.excess_ns > self._kept.excess_ns:
            excerpt = between(segment.begin_ns - CONTEXT_NS, segment.end_ns + CONTEXT_NS, self._recent)
            self._kept = replace(excerpt, excess_ns=segment.baseline.excess_ns)


def _traced(path: Sequence[Segment]) -> Sequence[Segment]:
    """Behind a wait for an unknown rank, the path is only a guess."""
    unknown = (index for index, segment in enumerate(path) if segment.wait.blocker is Blocker.UNKNOWN)
    return path[: next(unknown, len(path)) + 1]


def _spread_indices(size: int) -> list[int]:
    return list(islice(dict.fromkeys(islice(spread(size), 2 * MAX_RANKS)), MAX_RANKS))
