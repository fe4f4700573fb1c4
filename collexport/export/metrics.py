"""Builds the Prometheus metrics at scrape time, from a copy of each job's counters."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, get_args

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from collexport.analysis.counters import Durations
from collexport.analysis.snapshot import Snapshot
from collexport.export.worst_ranks import MAX_LISTED, MAX_RANKS, OTHER, Series, WorstRanks
from collexport.protocol.events import GENERATIONS, SECOND_NS, Operation
from collexport.report import SLOW_KINDS, Cause, RankInfo, Report, State
from collexport.sums import counts
from collexport.sums.tables import Numbers

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# What slowed a job that has been silent for this long is no longer a reason to alert.
STALE_SECONDS = 300
# In a large job, a rank that has caused this share of all delay gets series of its own.
MIN_SHARE_OF_DELAY = 0.01

_CAUSES = get_args(Cause)
_BOUNDS = [*map(str, counts.DURATION_BOUNDS_SECONDS), "+Inf"]
_FINDING = ("kind", "rank", "node", "cause")
_BY_GENERATION, _BY_OPERATION = ("rank", "generation"), ("operation", "group")
# Each metric has a type, its labels besides `training_job`, and a help text.
METRICS = {
    "collexport_job_state": ("gauge", ("state",), "1 for the state that the job is in."),
    "collexport_lost_ratio": ("gauge", (), "Share of time lost to late ranks, or to the costliest finding."),
    "collexport_silence_seconds": ("gauge", (), "Time since the hub last heard any rank of the job."),
    "collexport_world_size": ("gauge", (), "Ranks in the job."),
    "collexport_ranks_reporting": ("gauge", (), "Ranks that the hub has heard from in the last seconds."),
    "collexport_job_info": ("gauge", ("public_url",), "1, with the address at which people reach the hub."),
    "collexport_finding": ("gauge", _FINDING, "1 while the finding stands."),
    "collexport_finding_lost_ratio": ("gauge", _FINDING, "Share of the job's time that the finding costs."),
    "collexport_caused_delay_seconds_total": (
        "counter",
        ("rank", "cause"),
        "The rank's excess over its peers on the critical path.",
    ),
    "collexport_collectives_total": ("counter", ("rank",), "Calls that the rank has reported."),
    "collexport_events_dropped_total": (
        "counter",
        ("rank",),
        "Events lost because the rank's queue was full.",
    ),
    "collexport_wait_seconds_total": ("counter", ("rank",), "Time spent waiting for other ranks to arrive."),
    "collexport_gc_collections_total": ("counter", _BY_GENERATION, "Runs of Python's garbage collector."),
    "collexport_gc_pause_seconds_total": ("counter", _BY_GENERATION, "Time spent collecting garbage."),
    "collexport_collective_duration_seconds": (
        "histogram",
        _BY_OPERATION,
        "Time from start to end of each rank's call.",
    ),
    "collexport_collective_bytes_total": ("counter", _BY_OPERATION, "Payload of all ranks' calls."),
    "collexport_transfer_seconds_total": (
        "counter",
        _BY_OPERATION,
        "Time from the last member's arrival to the end, once for each collective.",
    ),
    "collexport_steps_total": ("counter", (), "Training steps."),
    "collexport_step_duration_seconds": (
        "histogram",
        (),
        "Time from the end of one step to that of the next.",
    ),
    "collexport_time_seconds_total": ("counter", ("activity",), "The steps' time, averaged over the ranks."),
    "collexport_rank_info": (
        "gauge",
        ("rank", "node", "capture"),
        "1 for each rank that has been heard from.",
    ),
    "collexport_cpu_seconds_total": (
        "counter",
        ("part",),
        "CPU time of the ranks' probes, and of the job's own hub.",
    ),
    "collexport_probe_errors_total": ("counter", (), "Errors of our own that were kept out of the job."),
    "collexport_spans_sent_total": ("counter", (), "Spans that the OTLP endpoint has taken."),
    "collexport_spans_dropped_total": ("counter", (), "Spans that could not be sent."),
    "collexport_webhook_posts_dropped_total": ("counter", (), "Posts that the webhook did not take."),
}
_FAMILIES = {"gauge": GaugeMetricFamily, "counter": CounterMetricFamily, "histogram": HistogramMetricFamily}


@dataclass(frozen=True)
class VerdictView:
    """Holds what the alerts on a job need. That is all that is left of a run whose hub has been replaced."""

    label: str
    report: Report
    silence_seconds: float
    public_url: str | None


@dataclass(frozen=True)
class JobCounts:
    """Holds a copy of a job's counters."""

    samples: Sequence["_Sample | _Histogram"]  # those that are not of one rank
    totals: Numbers  # a column for each rank
    caused_delay_ns: Mapping[tuple[int, str], int]


@dataclass(frozen=True)
class JobView(VerdictView):
    """Holds what a scrape reads from a job that the hub has."""

    counts: JobCounts
    worst: WorstRanks
    spans_sent: int
    spans_dropped: int
    posts_dropped: int
    hub_cpu_ns: int | None  # None on a shared hub


def counts_of(snapshot: Snapshot) -> JobCounts:
    errors: _Sample = "probe_errors_total", (), snapshot.probe_errors
    samples = [errors, *_traffic_samples(snapshot), *_step_samples(snapshot)]
    return JobCounts(samples, snapshot.counters.totals.copy(), dict(snapshot.caused_delay_ns))


def render(jobs: Sequence[VerdictView]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_JobsCollector(jobs))
    return generate_latest(registry)


class _JobsCollector(Collector):
    def __init__(self, jobs: Sequence[VerdictView]) -> None:
        self._jobs = jobs

    def collect(self) -> Iterable[Metric]:
        families = {
            name: _FAMILIES[kind](name, text, labels=("training_job", *labels))
            for name, (kind, labels, text) in METRICS.items()
        }
        for job in self._jobs:
            counters = _counter_samples(job) if isinstance(job, JobView) else []
            for name, labels, *value in itertools.chain(_verdict_samples(job), counters):
                families[f"collexport_{name}"].add_metric([job.label, *map(str, labels)], *value)
        return families.values()


_Sample = tuple[str, tuple[object, ...], float]
_Histogram = tuple[str, tuple[object, ...], list[tuple[str, int]], float]


def _verdict_samples(job: VerdictView) -> Iterator[_Sample]:
    report = job.report
    for state in get_args(State):
        yield "job_state", (state,), state == report.state
    yield "lost_ratio", (), report.lost_fraction
    yield "silence_seconds", (), job.silence_seconds
    yield "world_size", (), report.world_size
    yield "ranks_reporting", (), report.ranks_reporting
    yield "job_info", (job.public_url or "",), 1
    is_outdated = report.state == "failed" or job.silence_seconds > STALE_SECONDS
    costs: dict[tuple[str, ...], float] = {}  # Findings with the same labels share one series.
    for finding in report.findings:
        # The report of a job that has ended keeps its findings, but only what ended it goes on alerting.
        if report.state in ("finished", "stopped") or (is_outdated and finding.kind in SLOW_KINDS):
            continue
        culprits = list(zip(map(str, finding.ranks), finding.nodes, strict=True))
        for rank, node in culprits[:MAX_LISTED] or [("", "")]:
            key = (finding.kind, rank, node, finding.cause)
            costs[key] = max(finding.lost_fraction, costs.get(key, 0.0))
    for labels, cost in costs.items():
        yield "finding", labels, 1
        yield "finding_lost_ratio", labels, cost


def _counter_samples(job: JobView) -> Iterator[_Sample | _Histogram]:
    yield "cpu_seconds_total", ("probe",), int(job.counts.totals[counts.CPU_NS].sum()) / SECOND_NS
    if job.hub_cpu_ns is not None:
        yield "cpu_seconds_total", ("hub",), job.hub_cpu_ns / SECOND_NS
    yield "spans_sent_total", (), job.spans_sent
    yield "spans_dropped_total", (), job.spans_dropped
    yield "webhook_posts_dropped_total", (), job.posts_dropped
    yield from _rank_samples(job)
    yield from job.counts.samples


def _rank_samples(job: JobView) -> Iterator[_Sample]:
    listed, totals, delays_ns = list(job.report.ranks), job.counts.totals, job.counts.caused_delay_ns
    rows: list[tuple[object, Iterable[tuple[Series, int]]]] = []

    def of_rank(rank: int) -> Iterator[tuple[Series, int]]:
        return _counts(totals[:, rank], {cause: delays_ns.get((rank, cause), 0) for cause in _CAUSES})

    if job.report.world_size > MAX_RANKS:
        job.worst.want((rank for rank in _worst_first(job) if _info(job.report, rank)), of_rank)
        listed = [info for rank in sorted(job.worst.listed) if (info := _info(job.report, rank))]
        by_cause = Counter[str]()
        for (_, cause), delay_ns in delays_ns.items():
            by_cause[cause] += delay_ns
        rows.append((OTHER, job.worst.rest(_counts(totals.sum(axis=1), by_cause), of_rank)))
        yield "rank_info", (OTHER, "", ""), 1
    for info in listed:
        rows.append((info.rank, of_rank(info.rank)))
        yield "rank_info", (info.rank, info.node, info.capture), 1
    for label, values in rows:
        for (name, labels), value in values:
            yield name, (label, *labels), value / SECOND_NS if name.endswith("seconds_total") else value


def _info(report: Report, rank: int) -> RankInfo | None:
    place = bisect_left(report.ranks, rank, key=attrgetter("rank"))
    return next((info for info in report.ranks[place : place + 1] if info.rank == rank), None)


def _counts(column: Numbers, delays_ns: Mapping[Any, int]) -> Iterator[tuple[Series, int]]:
    """Yield the value of each counter of a rank or of all, with times in nanoseconds."""
    totals = column.tolist()
    yield ("collectives_total", ()), totals[counts.CALLS]
    yield ("events_dropped_total", ()), totals[counts.DROPPED]
    yield ("wait_seconds_total", ()), totals[counts.WAITED_NS]
    for cause in _CAUSES:
        if delays_ns[cause] or cause in ("gc", "unknown"):
            yield ("caused_delay_seconds_total", (cause,)), delays_ns[cause]
    for generation in GENERATIONS:
        yield ("gc_collections_total", (generation,)), totals[counts.GC_COLLECTIONS][generation]
        yield ("gc_pause_seconds_total", (generation,)), totals[counts.GC_PAUSE_NS][generation]


def _worst_first(job: JobView) -> Iterator[int]:
    delays_ns = Counter[int]()
    for (rank, _), delay_ns in job.counts.caused_delay_ns.items():
        delays_ns[rank] += delay_ns
    least_ns = MIN_SHARE_OF_DELAY * delays_ns.total()
    yield from (rank for finding in job.report.findings for rank in finding.ranks[:MAX_LISTED])
    yield from (rank for rank, delay_ns in delays_ns.most_common(MAX_LISTED) if delay_ns > least_ns)
    yield from np.flatnonzero(job.counts.totals[counts.DROPPED])[:MAX_LISTED].tolist()


def _traffic_samples(snapshot: Snapshot) -> Iterator[_Sample | _Histogram]:
    for (number, group), traffic in sorted(snapshot.counters.traffic.items()):
        operation = Operation(number)
        yield "collective_bytes_total", (operation.name, group), traffic.nbytes
        yield _histogram("collective_duration_seconds", (operation.name, group), traffic)
    for (group, number), transfer_ns in sorted(snapshot.steps.traffic.transfer_ns.items()):
        yield "transfer_seconds_total", (Operation(number).name, group), transfer_ns / SECOND_NS


def _step_samples(snapshot: Snapshot) -> Iterator[_Sample | _Histogram]:
    history = snapshot.steps.history
    # The first step has no duration. `history.count` would fall when an optimizer takes over from the rhythm.
    yield "steps_total", (), sum(history.durations.buckets) + bool(history.ends)
    yield _histogram("step_duration_seconds", (), history.durations)
    for activity, time_ns in snapshot.steps.time_ns.items():
        yield "time_seconds_total", (activity,), time_ns / SECOND_NS


def _histogram(name: str, labels: tuple[object, ...], durations: Durations) -> _Histogram:
    buckets = list(zip(_BOUNDS, itertools.accumulate(durations.buckets), strict=True))
    return name, labels, buckets, durations.duration_ns / SECOND_NS
