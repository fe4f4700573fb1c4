"""Decodes a rank's request, and refuses what no rank could have sent before any job has seen it."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from collexport.hub.api import limits
from collexport.hub.api.limits import Refused
from collexport.protocol import wire
from collexport.protocol.decoding import decode_request, validate
from collexport.protocol.events import END, GENERATIONS, NO_PEER, START, Batch, Event, Operation
from collexport.sums import arrivals, counts
from collexport.sums.messages import NodeHeader, NodeSums, split_blobs, table_from

# This is 73 years. The analysis adds times and their offsets as 64-bit integers.
MAX_NS = 2**61
# This bounds the durations among the settings, which allow a day.
MAX_SECONDS = 10**7
# Up to this length, Python's `min` and `max` are faster than NumPy's.
FEW_EVENTS = 256
_PHASE, _TIME, _OPERATION, _PEER = map(Event._fields.index, ["phase", "time_ns", "operation", "peer"])
_OPERATIONS = range(len(Operation))


def split_parts(body: bytes, lengths: str | None) -> list[bytes]:
    """Cut a node's body into its ranks' requests, by the header that gives their lengths."""
    numbers = [str(len(body))] if lengths is None else lengths.split(",")
    if not all(n.isascii() and n.isdecimal() and len(n) < 20 for n in numbers) or sum(
        map(int, numbers)
    ) != len(body):
        raise Refused(400, "malformed batch: its parts do not add up. Give hub and job the same release.")
    return [body[begin:end] for begin, end in pairwise(accumulate(map(int, numbers), initial=0))]


def read_request(body: bytes) -> wire.Request:
    """Decode and check a request. Raises Refused if it is malformed or beyond a limit."""
    if wire.header_bytes(body) < len(body):  # Otherwise the body is no batch at all.
        limits.METADATA_BYTES.check(wire.header_bytes(body))
    try:
        request = decode_request(body)
        _check_limits(request.batch)
        _check_records(request)
        _check_events(request.batch)
    except ValueError as error:
        raise Refused(400, f"malformed batch: {error}. Give hub and job the same release.") from None
    return request


def read_sums(body: bytes) -> NodeSums:
    """Decode and check a node's sums. Raises Refused."""
    try:
        text, ranks, arrived, awaited, *notices = split_blobs(body)
        header, table = validate(NodeHeader, text), table_from(arrived, arrivals.ROWS)
        sums = NodeSums(header, table_from(ranks, counts.ROWS), table, table_from(awaited, 1)[0], notices)
        for each in header.traffic:
            _require(each.operation in _OPERATIONS, "a call has an unknown operation")
            _require(len(each.buckets) == counts.BUCKETS, "a histogram has other buckets")
        lengths = {len(event) for each in header.fetched for event in each.events}
        _require(lengths <= {len(Event._fields) + 2}, "an event has other fields")
    except ValueError as error:
        raise Refused(400, f"malformed sums: {error}. Give hub and job the same release.") from None
    return sums


def _check_limits(batch: Batch) -> None:
    job, source = batch.job, batch.source
    limits.RANKS.check(job.world_size)
    limits.GROUPS.check(len(batch.groups))
    limits.NAME_LENGTH.check(max(map(len, [job.name, source.node, source.host])))


def _check_records(request: wire.Request) -> None:
    batch, job = request.batch, request.batch.job
    _require(0 < job.window_seconds <= MAX_SECONDS, "the window is out of range")
    _require(0 < job.hang_after_seconds <= MAX_SECONDS, "the limit for hangs is out of range")
    _require(0 <= job.min_lost_fraction <= 1, "the smallest loss is no fraction")
    for totals in (batch.gc_collections, batch.gc_pause_ns):
        _require(len(totals) >= len(GENERATIONS), "a generation lacks its totals")
    _require(all(pause.generation in GENERATIONS for pause in batch.pauses), "a pause is of no generation")
    shares = [share for sample in batch.samples for share in (sample.device_share, sample.busy_workers or 0)]
    _require(all(0 <= share <= 1 for share in shares), "a share is no fraction")
    for group in batch.groups:
        _require(_is_within(group.ranks or (), range(job.world_size)), "a group has a rank outside the job")
    numbers = [
        job.attempt,
        batch.length,
        batch.position,
        batch.dropped,
        *batch.gc_collections,
        *batch.gc_pause_ns,
    ]
    numbers += [batch.source.cores, batch.cpu_ns, *(end.number for end in batch.steps)]
    numbers += [ns for sample in batch.samples for ns in (sample.weight_ns or 0, sample.late_ns)]
    _require(_is_within(numbers, range(MAX_NS)), "a count is out of range")
    times_ns = [
        request.sent_ns,
        *(request.echo or ()),
        *(request.offset or ()),
        batch.until_ns,
        *(end.time_ns for end in batch.steps),
    ]
    times_ns += [request.observation.gone_ns or 0] if request.observation else []
    _require(_is_within(times_ns, range(-MAX_NS, MAX_NS)), "a time is out of range")


def _check_events(batch: Batch) -> None:
    columns, peers = batch.columns, range(NO_PEER, batch.job.world_size)
    _require(_is_within(columns[_PHASE], range(START, MAX_NS)), "an event has a negative phase")
    _require(_is_within(columns[_TIME], range(-MAX_NS, MAX_NS)), "an event's time is out of range")
    _require(_calls_are_within(batch, _PEER, peers), "a call has a peer outside the job")
    _require(_calls_are_within(batch, _OPERATION, _OPERATIONS), "a call has an unknown operation")


def _calls_are_within(batch: Batch, field: int, allowed: range) -> bool:
    """An event that belongs to no call may have any value in the field."""
    column = batch.columns[field]
    of_calls = (n for phase, n in zip(batch.columns[_PHASE], column, strict=True) if phase <= END)
    return _is_within(column, allowed) or all(n in allowed for n in of_calls)


def _is_within(numbers: Sequence[int], allowed: range) -> bool:
    numbers = [*numbers[:1], *numbers[-1:]] if isinstance(numbers, range) else numbers
    if len(numbers) <= FEW_EVENTS or not isinstance(numbers, array):
        return not numbers or (min(numbers) in allowed and max(numbers) in allowed)
    view = np.asarray(numbers)
    return int(view.min()) in allowed and int(view.max()) in allowed


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
