"""Turns a Trace into the batches that live ranks would have sent, and returns the analysis's report."""

import heapq
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from collexport.analysis import offline
from collexport.analysis.failures import offline_hangs
from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.importers.last_calls import LastCalls
from collexport.importers.trace import Row, Trace, as_columns
from collexport.protocol.events import (
    END,
    MILLISECOND_NS,
    SECOND_NS,
    START,
    SYNCHRONISING,
    UNSEEN_WAIT,
    UNTIMED,
    Batch,
    JobInfo,
    Operation,
    RankIdentity,
)
from collexport.reader_types import Progress, no_progress
from collexport.report import RankInfo, Report, partial, timestamp

# A round of batches has this many calls of each rank, unless that would make too few rounds.
CALLS_IN_ROUND = 64
MIN_ROUNDS = 4 * offline.SUSPECT_CHOICES
# A call that overlaps the next by less than this was over first: a tracer's stamps are no more exact.
OVERLAP_NS = MILLISECOND_NS
# Calls that end this long before their last member came do not belong together, whatever the clocks.
MAX_SKEW_NS = 50 * MILLISECOND_NS
_TOO_SOON = (
    "no call had waited long enough to tell a hang from a running job; "
    "if the job was stuck, analyse it again with COLLEXPORT_HANG_AFTER_SECONDS=0.1"
)

_Fields = tuple[int, ...]


def report(
    trace: Trace,
    min_lost_fraction: float,
    progress: Progress = no_progress,
    lost_time: LostTimeHistory | None = None,
) -> Report:
    """Returns the report on the trace, and fills in `lost_time` on the way."""
    now = timestamp(datetime.now())
    starts = sorted(row.start_ns for rows in trace.rows.values() for row in rows) if trace.is_timed else [0]
    seconds = max(MILLISECOND_NS, starts[-1] - starts[0]) / SECOND_NS
    job = JobInfo(trace.name, "", 0, trace.world_size, seconds, min_lost_fraction, hang_after_seconds=0)
    sources = {rank: RankIdentity(rank, "", "", "", 0, "", trace.capture) for rank in sorted(trace.rows)}

    slow = None
    if trace.is_timed:
        rounds = _rounds(trace, job, sources, starts, progress)
        slow = offline.find_stragglers(job, rounds, _clock_skew_ns(trace) // 2, now, lost_time)
    stuck = offline_hangs.HangVerdict()
    if not (trace.is_timed and trace.truncation_note):  # a call that seems to be missing may just be cut off
        last_calls = LastCalls(trace)
        batches = (last_calls.batch(job, source) for source in sources.values())
        stuck = offline_hangs.find_hangs(batches, trace.suspects, now)
    if trace.may_be_running:
        mismatches = tuple(finding for finding in stuck.findings if finding.kind != "hang")
        stuck = replace(stuck, findings=mismatches, is_stuck=False, doubt=_TOO_SOON)

    ranks = [
        RankInfo(
            rank=rank,
            node="",
            host="",
            pid=0,
            collectives=sum(row.start_ns > 0 for row in trace.rows[rank]),
            dropped=0,
            capture=trace.capture,
            timing="host",
        )
        for rank in sources
    ]
    whole = replace(offline.report(job, now, ranks, slow, stuck), notes=tuple(trace.notes))
    return partial(whole, trace.truncation_note) if trace.truncation_note else whole


def _rounds(
    trace: Trace, job: JobInfo, sources: dict[int, RankIdentity], starts: Sequence[int], progress: Progress
) -> Iterator[list[Batch]]:
    calls = max(len(sources), min(CALLS_IN_ROUND * len(sources), len(starts) // MIN_ROUNDS))
    limits = [*starts[calls:-1:calls], starts[-1]]
    streams = [_batches(trace, job, source, limits) for source in sources.values()]
    for number, batches in enumerate(zip(*streams, strict=True)):
        progress("analysing", number / len(limits))
        yield list(batches)


def _batches(trace: Trace, job: JobInfo, source: RankIdentity, limits: Sequence[int]) -> Iterator[Batch]:
    rows, position = trace.rows[source.rank], 0
    groups = [trace.groups[key] for key in dict.fromkeys(row.group for row in rows)]
    events = _events(trace, rows)
    event = next(events, None)
    for until_ns in limits:
        due = []
        while event is not None and event[1] <= until_ns:
            due.append(event)
            event = next(events, None)
        columns = as_columns(due)
        yield Batch(
            job=job, source=source, until_ns=until_ns, position=position, columns=columns, groups=groups
        )
        position += len(due)


def _events(trace: Trace, rows: Sequence[Row]) -> Iterator[_Fields]:
    """Yields the START and END events of one rank's calls, in the order of their times."""
    starts = [row.start_ns for row in rows]
    ends: list[tuple[int, int, _Fields]] = []
    for call, row in enumerate(rows):
        while ends and ends[0][0] <= row.start_ns:
            yield heapq.heappop(ends)[2]
        fields = trace.event_fields(row, call)
        yield START, row.start_ns, UNSEEN_WAIT, *fields
        end_ns = row.start_ns if row.end_ns is None else row.end_ns
        later = bisect_left(starts, max(end_ns - OVERLAP_NS, (row.start_ns + end_ns) // 2 + 1), call)
        end_ns = min(end_ns, starts[later]) if later < len(starts) else end_ns
        heapq.heappush(ends, (end_ns, call, (END, end_ns, UNTIMED if row.end_ns is None else 0, *fields)))
    yield from (event for _, _, event in sorted(ends))


def _clock_skew_ns(trace: Trace) -> int:
    """Estimates how far the ranks' clocks differ, from calls that seem to end before a partner began."""
    began_ns: dict[Hashable, int] = {}
    ended_ns: dict[Hashable, int] = {}
    for rank, rows in trace.rows.items():
        for row in rows:
            key, needs_all = (row.channel(rank), row.sequence), row.operation in SYNCHRONISING
            if needs_all or row.operation is Operation.SEND:
                began_ns[key] = max(row.start_ns, began_ns.get(key, 0))
            if row.end_ns is not None and (needs_all or row.operation is Operation.RECV):
                ended_ns[key] = min(row.end_ns, ended_ns.get(key, row.end_ns))
    early = (began_ns.get(key, 0) - end_ns for key, end_ns in ended_ns.items())
    return max((ns for ns in early if 0 < ns <= MAX_SKEW_NS), default=0)
