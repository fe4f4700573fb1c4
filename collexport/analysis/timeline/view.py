"""Cuts excerpts out of a finished copy of the timeline, which any thread may read."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from collexport.analysis.stragglers.graph.matching import RankCall
from collexport.analysis.timeline.costliest import Step
from collexport.analysis.timeline.slices import JOB, Chunk, Slice, of_calls

# An excerpt has this many usual steps before and after its own, and at most this many ranks.
CONTEXT_STEPS = 2
MAX_RANKS = 32

Recent = Sequence[tuple[Chunk, Sequence[Step]]]  # each chunk with the steps that end in it


class NoTimeline(Exception):
    """There is nothing to show. The message is one line with the reason."""


@dataclass(frozen=True)
class Excerpt:
    """Holds a period of the job. Its chunks never change, so it can be read while the analysis goes on."""

    begin_ns: int
    end_ns: int
    chunks: tuple[Chunk, ...]
    step: Step | None  # None if the steps are not known
    excess_ns: int = 0  # without a step, of the work on the critical path that the period is centred on

    def slices(self, rank: int) -> list[Slice]:
        """Returns those that reach into the period, in the order of their beginnings."""
        own = (each for chunk in self.chunks for each in chunk.slices(rank))
        within = (each for each in own if each[2] >= self.begin_ns and each[1] <= self.end_ns)
        return sorted(within, key=lambda each: each[1:3])

    def ranks(self, culprits: Iterable[int]) -> list[int]:
        """Chooses the culprits, the ranks with most of the critical path, and those of which most is kept."""
        kept = Counter(rank for chunk in self.chunks for rank in chunk.packed if rank != JOB)
        path_ns = Counter[int]()
        for kind, begin_ns, end_ns, details in self.slices(JOB):
            if kind == "path":
                path_ns[details[0]] += end_ns - begin_ns
        notable = (culprits, [rank for rank, _ in path_ns.most_common()])
        chosen = [rank for each in notable for rank in [r for r in each if r in kept][: MAX_RANKS // 4]]
        return sorted(islice(dict.fromkeys([*chosen, *(rank for rank, _ in kept.most_common())]), MAX_RANKS))


@dataclass(frozen=True)
class TimelineView:
    """Holds a TimelineBuffer's contents at one moment."""

    recent: Recent
    kept: Excerpt | None
    wanted: int | None
    last_step: int | None
    open_calls: Sequence[RankCall]  # all that can still change in these is that they end

    def excerpt(self, number: int | None = None) -> Excerpt:
        """Returns the period around a recent step, or by default around the one that was kept."""
        number, found = self.wanted if number is None else number, self.kept
        if number is not None and not (found and found.step and holds(found.step, number)):
            recent = [step for _, steps in self.recent for step in steps if holds(step, number)]
            found = around(recent[-1], self.recent) if recent else None
        if found is None:
            raise NoTimeline(self._explain_missing(number))
        if self.open_calls:
            found = replace(found, chunks=(*found.chunks, Chunk(of_calls(self.open_calls))))
        return found

    def _explain_missing(self, number: int | None) -> str:
        if not self.recent:
            return "there is no timeline, since no calls with times have been analysed"
        if self.last_step is None:
            return f"there is no step {number}, since this job's steps are not known"
        if number is None or number > self.last_step:
            return f"there is no step {number}: the last one that was analysed is step {self.last_step}"
        return f"the events of step {number} were not kept; those of step {self.last_step} were"


def holds(step: Step, number: int) -> bool:
    return step.first <= number <= step.last


def around(step: Step, recent: Recent) -> Excerpt:
    context_ns = CONTEXT_STEPS * (step.usual_ns or step.end_ns - step.begin_ns)
    return replace(between(step.begin_ns - context_ns, step.end_ns + context_ns, recent), step=step)


def between(begin_ns: int, end_ns: int, recent: Recent) -> Excerpt:
    chunks = tuple(chunk for chunk, _ in recent if chunk.overlaps(begin_ns, end_ns))
    return Excerpt(begin_ns, end_ns, chunks, None)
