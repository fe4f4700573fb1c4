"""Writes an excerpt of a job as a timeline in the Chrome trace format, which Perfetto opens.

The job and each rank are a process, and each of their tracks is a thread. No two slices of a track overlap.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from collexport.analysis.rank_names import rank_list, who
from collexport.analysis.timeline.slices import JOB, Slice
from collexport.analysis.timeline.view import Excerpt
from collexport.export.text import duration
from collexport.protocol.events import MILLISECOND_NS, NO_PEER, SECOND_NS, Operation
from collexport.report import Report

# A piece of this many events takes a few milliseconds to write.
EVENTS_IN_PIECE = 250
# Calls that overlap get a track each. Beyond this many, a call is drawn from when a track is free.
MAX_CALL_TRACKS = 8
# Perfetto shows a process's id after its name, and treats 0 specially. So the id ends in the rank.
RANK_0_PID = 1_000_000
STEPS, PATH, TIME, CALLS, GC, SAMPLES, NOTES = (
    "steps", "critical path", "work and waits", "calls", "GC pauses", "samples", "notes",
)  # fmt: skip

Event = dict[str, Any]


class _Label(NamedTuple):
    track: str
    name: str
    args: dict[str, Any]


def pieces(excerpt: Excerpt, report: Report) -> Iterator[str]:
    """Yields the JSON in short pieces, so that a hub can do its other work in between."""
    ranks = excerpt.ranks(rank for finding in report.findings for rank in finding.ranks)
    notes = _notes(excerpt, report, ranks)
    step = excerpt.step.last if excerpt.step else None
    about = {"job": report.job, "run_id": report.run_id, "step": step, "ranks": ranks, "notes": notes}
    yield f'{{"displayTimeUnit":"ms","otherData":{json.dumps(about)},"traceEvents":[\n'
    events, separator = _events(excerpt, report, ranks, notes), ""
    while piece := list(islice(events, EVENTS_IN_PIECE)):
        yield separator + json.dumps(piece, separators=(",", ":"))[1:-1]
        separator = ",\n"
    yield "\n]}\n"


def _notes(excerpt: Excerpt, report: Report, ranks: Sequence[int]) -> list[str]:
    if step := excerpt.step:
        took = f"took {duration((step.end_ns - step.begin_ns) / SECOND_NS)}"
        usual = f", and a usual step {duration(step.usual_ns / SECOND_NS)}" * bool(step.usual_ns)
        notes = [f"This is the time around {_step_name(step.first, step.last)}, which {took}{usual}."]
        notes += ["The steps are inferred from the rhythm of the calls."] * (not step.is_counted)
    else:
        notes = ["The job's steps are not known. This is the time around the longest delay by one rank."]
    if len(ranks) < report.world_size:
        notes.append(
            f"Of {report.world_size:,} ranks, {report.world_size - len(ranks):,} are left out. "
            f"This shows {rank_list(ranks)}, with the culprits and most of the critical path."
        )
    if any(info.timing == "device" for info in report.ranks):
        notes.append("Work, waits and calls have the GPU's times. Steps, pauses and samples have the host's.")
    return notes


def _events(excerpt: Excerpt, report: Report, ranks: Sequence[int], notes: Sequence[str]) -> Iterator[Event]:
    of_job, thread_ids = excerpt.slices(JOB), count(1)
    steps = [each for each in of_job if each[0] == "step"]
    job = _Process(JOB, excerpt, thread_ids)
    yield from job.header(f"job {report.job}")
    for note in notes:
        yield from job.add(_Label(NOTES, note, {}), excerpt.begin_ns, excerpt.end_ns, len(notes))
    for kind, begin_ns, end_ns, details in of_job:
        yield from job.add(_label(kind, details), begin_ns, end_ns)
    nodes = {info.rank: info.node for info in report.ranks}
    for rank in ranks:
        process = _Process(rank, excerpt, thread_ids)
        yield from process.header(who([rank], [nodes.get(rank, "")]))
        yield from _rank_events(process, [*steps, *excerpt.slices(rank)], excerpt)


def _rank_events(process: "_Process", slices: Sequence[Slice], excerpt: Excerpt) -> Iterator[Event]:
    """A gap in a rank's time would look like idleness, so it is marked."""
    left_out, known_ns = _Label(TIME, "left out", {}), excerpt.begin_ns
    for kind, begin_ns, end_ns, details in slices:
        label = _label(kind, details)
        if label.track == TIME:
            if begin_ns - known_ns > MILLISECOND_NS:
                yield from process.add(left_out, known_ns, begin_ns)
            known_ns = max(known_ns, end_ns)
        yield from process.add(label, begin_ns, end_ns, MAX_CALL_TRACKS if label.track == CALLS else 1)
    if excerpt.end_ns - known_ns > MILLISECOND_NS:
        yield from process.add(left_out, known_ns, excerpt.end_ns)


def _label(kind: str, details: tuple[Any, ...]) -> _Label:
    row: tuple[Any, ...] = (kind, *details)
    match row:
        case "step", first, last:
            return _Label(STEPS, _step_name(first, last), {"step": last})
        case "path", rank:
            return _Label(PATH, f"rank {rank}", {"rank": rank})
        case "work", is_on_path, excess_ns:
            args = {"excess_over_peers_seconds": excess_ns / SECOND_NS} if excess_ns > 0 else {}
            return _Label(TIME, "work on the critical path" if is_on_path else "work", args)
        case "waiting", rank:
            return _Label(TIME, "waiting" if rank == NO_PEER else f"waiting for rank {rank}", {})
        case "communication", is_replay:
            return _Label(TIME, "CUDA graph" if is_replay else "communication", {})
        case "call", operation, group, sequence, nbytes, peer, has_end:
            args = {"sequence_number": sequence, "bytes": nbytes, "end_known": has_end}
            return _Label(CALLS, f"{Operation(operation).name} {group}", args | _peer(peer))
        case "gc", generation, where:
            return _Label(GC, f"GC of generation {generation}", {"where": where} if where else {})
        case "sample", doing, where, holder:
            name = " at ".join(filter(None, [doing, where]))
            return _Label(SAMPLES, name, {"gil_holder": holder} if holder else {})
    return _Label(TIME, "unknown", {})


def _peer(peer: int) -> dict[str, int]:
    return {} if peer == NO_PEER else {"peer": peer}


def _step_name(first: int, last: int) -> str:
    return f"step {last}" if first == last else f"steps {first} to {last}"


class _Process:
    """Lays out the slices of the job or of one rank. Those of a track must come in order."""

    def __init__(self, rank: int, excerpt: Excerpt, thread_ids: Iterator[int]) -> None:
        self._pid = RANK_0_PID + rank
        self._excerpt = excerpt
        tracks = (NOTES, STEPS, PATH) if rank == JOB else (STEPS, TIME, CALLS, GC, SAMPLES)
        # Perfetto sorts threads by their ids, so each track gets its range before any is used.
        self._thread_ids = {track: list(islice(thread_ids, MAX_CALL_TRACKS)) for track in tracks}
        self._free_us: dict[str, list[int]] = {track: [] for track in tracks}  # for each of its rows

    def header(self, name: str) -> Iterator[Event]:
        yield {"ph": "M", "name": "process_name", "pid": self._pid, "args": {"name": name}}
        yield {"ph": "M", "name": "process_sort_index", "pid": self._pid, "args": {"sort_index": self._pid}}

    def add(self, label: _Label, begin_ns: int, end_ns: int, max_rows: int = 1) -> Iterator[Event]:
        """Times are whole microseconds, since rounding a fraction could make two slices overlap."""
        begin_us, end_us, free_us = self._us(begin_ns), self._us(end_ns), self._free_us[label.track]
        row = next((row for row, time_us in enumerate(free_us) if time_us <= begin_us), len(free_us))
        if row == max_rows:
            row, args = free_us.index(min(free_us)), label.args
            label = label._replace(args=args | {"began_seconds_earlier": (free_us[row] - begin_us) / 1e6})
            begin_us, end_us = free_us[row], max(free_us[row], end_us)
        where = {"pid": self._pid, "tid": self._thread_ids[label.track][row]}
        if row == len(free_us):
            free_us.append(0)
            yield {"ph": "M", "name": "thread_name", **where, "args": {"name": label.track}}
        free_us[row] = end_us
        span = {"ph": "X", "dur": end_us - begin_us} if end_us > begin_us else {"ph": "i", "s": "t"}
        yield {"name": label.name, "cat": label.track, "ts": begin_us, **span, **where, "args": label.args}

    def _us(self, time_ns: int) -> int:
        excerpt = self._excerpt
        return (min(max(time_ns, excerpt.begin_ns), excerpt.end_ns) - excerpt.begin_ns) // 1000
