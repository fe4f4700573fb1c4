"""Turns a Trace into the batches that live ranks would have sent, and returns the analysis's report."""

import heapq
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from collexport.analysis import offline
from collexport.analysis.failures import logged_failures, offline_hangs
from collexport.analysis.failures.job_log import WORLD, JobLog, LoggedExit
from collexport.analysis.failures.offline_hangs import HangVerdict
from collexport.analysis.offline import Observers
from collexport.analysis.stragglers.detector import StragglerVerdict
from collexport.importers.last_calls import LastCalls
from collexport.importers.trace import BOUNDS, RankProfile, Row, Trace, as_columns
from collexport.protocol.events import (
    BLOCKING,
    END,
    MILLISECOND_NS,
    SECOND_NS,
    START,
    SYNCHRONISING,
    UNSEEN_WAIT,
    UNTIMED,
    WAIT,
    Batch,
    JobInfo,
    Operation,
    RankIdentity,
)
from collexport.reader_types import Progress
from collexport.report import RankInfo, Report, partial, timestamp
from collexport.settings import Settings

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
    trace: Trace, log: JobLog | None, settings: Settings, progress: Progress, observers: Observers
) -> Report:
    """Returns the report on the trace, and on the job's log if that shows a failure."""
    now = timestamp(datetime.now())
    starts = sorted(row.start_ns for rows in trace.rows.values() for row in rows) if trace.is_timed else [0]
    seconds = max(MILLISECOND_NS, starts[-1] - starts[0]) / SECOND_NS
    job = _job(trace.name, max(trace.world_size, log.size if log else 0), seconds, settings)
    hosts = {rank: profile.host for rank, profile in trace.profiles.items()}
    sources = {
        rank: RankIdentity(rank, "", hosts.get(rank, ""), hosts.get(rank, ""), 0, "", trace.capture)
        for rank in sorted(trace.rows)
    }

    pace, notes = None, [*trace.notes, *(log.notes if log else ())]
    if trace.is_timed:
        analysis = offline.PaceAnalysis(job, observers, is_profile=bool(trace.profiles))
        analysis.add_all(_rounds(trace, job, sources, starts, progress), _clock_skew_ns(trace) // 2)
        pace = analysis.verdict(
            now, trace.blind_spot or offline.describe_absent(len(sources), job.world_size)
        )
    if pace and trace.doubt:
        pace = offline.Pace(StragglerVerdict(), pace.steps, pace.traffic)
    stuck = _find_hangs(trace, log, job, sources.values(), now)
    if log is not None:
        stuck = logged_failures.add_log(stuck, log, now)
    elif stuck.state == "hung" and trace.dating_note:
        notes.append(trace.dating_note)

    ranks = [
        RankInfo(
            rank=rank,
            node=source.node,
            host=source.host,
            pid=0,
            collectives=sum(
                row.start_ns > 0 and not (hosts and row.group == BOUNDS) for row in trace.rows[rank]
            ),
            dropped=0,
            capture=trace.capture,
            timing="device" if trace.profiles.get(rank, RankProfile()).is_on_device else "host",
        )
        for rank, source in sources.items()
    ]
    whole = offline.report(job, now, ranks, pace, stuck)
    whole = replace(whole, notes=(*whole.notes, *notes))
    return partial(whole, trace.truncation_note) if trace.truncation_note else whole


def report_on_log(name: str, log: JobLog, settings: Settings) -> Report:
    now, ranks = timestamp(datetime.now()), []
    for rank, own in sorted(log.ranks.items()):
        _, _, pid, host = own.exit or LoggedExit(None, False)
        # Of a rank's calls, a log tells only how many it had made on the default group.
        numbers = [wait.sequence or 0 for wait in own.waits if wait.group == WORLD]
        count = max(0, *numbers, own.counts.enqueued if own.counts else 0)
        ranks.append(
            RankInfo(
                rank=rank,
                node=host,
                host=host,
                pid=pid,
                collectives=count,
                dropped=0,
                capture="log",
                timing="host",
            )
        )
    whole = offline.report(
        _job(name, log.size, 0, settings), now, ranks, None, logged_failures.find_failure(log, now)
    )
    return replace(whole, notes=(*whole.notes, *log.notes))


def _job(name: str, size: int, seconds: float, settings: Settings) -> JobInfo:
    return JobInfo(name, "", 0, size, seconds, settings.min_lost_fraction, 0, settings.accept)


def _find_hangs(
    trace: Trace, log: JobLog | None, job: JobInfo, sources: Iterable[RankIdentity], now: str
) -> HangVerdict:
    # A profiler writes only calls that have ended. In a table, one that seems to be missing may be cut off.
    if trace.profiles or (trace.is_timed and trace.truncation_note):
        return HangVerdict(doubt=trace.doubt)
    last_calls = LastCalls(trace)
    batches = (last_calls.batch(job, source) for source in sources)
    waiting = {rank for rank, own in log.ranks.items() if own.waits} if log else set()
    stuck = offline_hangs.find_hangs(batches, [set(ranks) - waiting for ranks in trace.suspects], now)
    if trace.may_be_running:
        return HangVerdict(
            tuple(finding for finding in stuck.findings if finding.kind != "hang"), doubt=_TOO_SOON
        )
    return stuck


def _rounds(
    trace: Trace, job: JobInfo, sources: dict[int, RankIdentity], starts: Sequence[int], progress: Progress
) -> Iterator[list[Batch]]:
    calls = max(len(sources), min(CALLS_IN_ROUND * len(sources), len(starts) // MIN_ROUNDS))
    limits = sorted({*starts[calls:-1:calls], starts[-1], *(end.time_ns for end in trace.step_ends)})
    streams = [_batches(trace, job, source, limits) for source in sources.values()]
    for number, batches in enumerate(zip(*streams, strict=True)):
        progress("analysing", number / len(limits))
        yield list(batches)


def _batches(trace: Trace, job: JobInfo, source: RankIdentity, limits: Sequence[int]) -> Iterator[Batch]:
    rows, position, profile = trace.rows[source.rank], 0, trace.profiles.get(source.rank, RankProfile())
    groups = [trace.groups[key] for key in dict.fromkeys(row.group for row in rows)]
    events = _events_with_waits(trace, rows) if trace.profiles else _events(trace, rows)
    # Each of these has its time, or its end, as its second field.
    streams = (_until(limits, each) for each in (events, profile.samples, profile.pauses, trace.step_ends))
    for until_ns, due, samples, pauses, steps in zip(limits, *streams, strict=True):
        yield Batch(
            job=job,
            source=source,
            until_ns=until_ns,
            position=position,
            columns=as_columns(due),
            groups=groups,
            samples=samples,
            pauses=pauses,
            steps=steps,
        )
        position += len(due)


def _until(limits: Iterable[int], records: Iterable[Any]) -> Iterator[list[Any]]:
    """Yields, for each limit, the records up to that time."""
    rest = iter(records)
    record = next(rest, None)
    for until_ns in limits:
        due = []
        while record is not None and record[1] <= until_ns:
            due.append(record)
            record = next(rest, None)
        yield due


def _events_with_waits(trace: Trace, rows: Sequence[Row]) -> Iterator[_Fields]:
    """Events of the same time keep the order that they have in the program."""
    events = []
    for call, row in enumerate(rows):
        events.append((row.start_ns, call, START, call))
        events += [(row.wait.time_ns, row.wait.after, WAIT, call)] if row.wait else []
        events.append((row.end_ns or row.start_ns, call, END, call))
    for time_ns, _, phase, call in sorted(events):
        yield phase, time_ns, 0 if rows[call].wait else BLOCKING, *trace.event_fields(rows[call], call)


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
