"""Copies finalized segments into slices of plain values, which keep none of the analysis's objects alive."""

import marshal
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from collexport.analysis.stragglers.graph.matching import RankCall
from collexport.analysis.stragglers.graph.segment import Blocker, Segment
from collexport.analysis.stragglers.graph.timeline import Timeline
from collexport.protocol.events import NO_PEER, REPLAY

JOB = -1  # stands for a rank where slices belong to the whole job

SliceKind = Literal[
    "step",  # the first and the last number, since some ends may not have been sent
    "path",  # the rank
    "work",  # whether it is on the critical path, and how much longer it took than on its peers
    "waiting",  # the rank that came last, or NO_PEER
    "communication",  # whether it is the replay of a CUDA graph, which also computes
    "unknown",  # none
    "call",  # the operation, the group, the sequence number, the bytes, the peer, and whether it has an end
    "gc",  # the generation and the line
    "sample",  # the activity or the thread's state, the line, and the thread that held the GIL
]
# A slice has its kind, its beginning, its end, and the details that are noted above.
Slice = tuple[SliceKind, int, int, tuple[Any, ...]]


class Chunk:
    """Holds the slices of one finalized part of the job, by rank. Packed, each takes about 50 bytes."""

    def __init__(self, slices: Mapping[int, list[Slice]]) -> None:
        self.size = sum(map(len, slices.values()))
        self.begin_ns = min(each[1] for own in slices.values() for each in own)
        self.end_ns = max(each[2] for own in slices.values() for each in own)
        self.packed = {rank: marshal.dumps(own) for rank, own in slices.items() if own}

    def overlaps(self, begin_ns: int, end_ns: int) -> bool:
        return self.begin_ns <= end_ns and self.end_ns >= begin_ns

    def slices(self, rank: int) -> Sequence[Slice]:
        return marshal.loads(self.packed[rank]) if rank in self.packed else ()


def of_segment(
    segment: Segment, before: Segment | None, is_on_path: bool, timeline: Timeline
) -> Iterator[Slice]:
    """Yields the wait since the rank's previous segment, if that one is known, and then the work."""
    begin_ns, wait = segment.begin_ns, segment.wait
    if before is not None:
        if timeline.is_unknown(before, segment):
            yield "unknown", before.end_ns, segment.end_ns, ()
            return
        if (arrived_ns := segment.last_arrival_ns(before)) > before.end_ns:
            last = wait.previous if wait.blocker is Blocker.LAST_ARRIVAL else None
            is_known = last is not None and last.rank != segment.rank
            yield "waiting", before.end_ns, arrived_ns, (last.rank if last and is_known else NO_PEER,)
        if begin_ns > arrived_ns:
            yield "communication", arrived_ns, begin_ns, (bool(before.call.start.flags & REPLAY),)
    if segment.end_ns > begin_ns:
        yield "work", begin_ns, segment.end_ns, (is_on_path, segment.baseline.excess_ns)


def of_calls(calls: Iterable[RankCall]) -> dict[int, list[Slice]]:
    by_rank = defaultdict[int, list[Slice]](list)
    for call in calls:
        start, end_ns = call.start, call.end_ns
        details = int(start.operation), call.group.label, start.sequence, start.nbytes, start.peer
        by_rank[call.rank].append(
            ("call", call.start_ns, end_ns or call.start_ns, (*details, end_ns is not None))
        )
    return by_rank


def of_thread(timeline: Timeline, after_ns: int, until_ns: int) -> Iterator[Slice]:
    """Yields the GC pauses and the samples. A sparse sample shows only the moment at which it was taken."""
    for pause in timeline.pauses.overlapping(after_ns, until_ns):
        if pause.start_ns >= after_ns:
            yield "gc", pause.start_ns, pause.end_ns, (pause.generation, pause.where)
    for sample in timeline.samples.overlapping(after_ns, until_ns):
        if sample.end_ns <= until_ns and (sample.activity or sample.state or sample.where):
            details = (sample.activity or sample.state, sample.where, sample.holder)
            yield "sample", sample.begin_ns if sample.dense else sample.end_ns, sample.end_ns, details
