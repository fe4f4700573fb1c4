"""Finds a rank's calls among the events of its trace, with the times at which they arrived and ended."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from collexport.importers.profiler.events import Span, TraceEvents
from collexport.importers.trace import MAX_RANKS, operation_named
from collexport.protocol.events import POINT_TO_POINT, Operation

# A kernel that begins this soon after the one before it on its stream was queued behind that.
QUEUED_NS = 100_000
# The first of these that a type's name contains gives its size. All others have four bytes.
_TYPE_BYTES = {
    "float8": 1,
    "16": 2,
    "half": 2,
    "short": 2,
    "long": 8,
    "double": 8,
    "char": 1,
    "byte": 1,
    "bool": 1,
}
_MESSAGE = re.compile(r"(?:->|<-)(\d{1,6})$")  # the peer's rank within the group
_BEGIN = attrgetter("begin_ns")

GroupConfigs = Mapping[str, tuple[str, tuple[int, ...]]]  # the description and the members, by name


@dataclass(eq=False, slots=True)
class Call:
    issued_ns: int  # on the host
    start_ns: int
    end_ns: int
    operation: Operation
    backend: str
    stream: str  # or gloo's worker thread
    group: str | None  # None if the trace does not tell
    description: str
    sequence: int | None
    peer: int | None  # a global rank
    nbytes: int


def find_calls(events: TraceEvents, groups: GroupConfigs, step_ends_ns: Sequence[int]) -> list[Call]:
    """Returns the calls in the order in which they were issued."""
    on_hosts = sorted(events.spans["call"], key=_BEGIN)
    gloo, nccl = ([span for span in on_hosts if span.name.startswith(name)] for name in ("gloo", "nccl"))
    calls = list(_gloo_calls(gloo, events.spans["issue"]))
    if events.spans["nccl"]:
        calls += _kernel_calls(events, _Enclosing(nccl), groups)
    else:
        calls += _enqueued_calls(nccl, events, groups, step_ends_ns)
    return sorted(calls, key=attrgetter("issued_ns", "start_ns"))


class _Enclosing:
    """Finds the event that a thread was in at some time."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = defaultdict[str, list[Span]](list)
        for span in sorted(spans, key=_BEGIN):
            self._spans[span.thread].append(span)

    def at(self, thread: str, time_ns: int) -> Span | None:
        spans = self._spans[thread]
        count = bisect_right(spans, time_ns, key=_BEGIN)
        return spans[count - 1] if count and spans[count - 1].end_ns >= time_ns else None


def _gloo_calls(spans: Sequence[Span], issues: Sequence[Span]) -> Iterator[Call]:
    """gloo marks a call when a worker thread takes it up. The rank had come when it issued the call."""
    calls, issued_ns = defaultdict[Operation, list[Call]](list), defaultdict[Operation, list[int]](list)
    for span in spans:
        call = _call(span, [span], {})
        calls[call.operation].append(call)
    for span in sorted(issues, key=_BEGIN):
        issued_ns[operation_named(span.name)].append(span.begin_ns)
    for operation, own in calls.items():
        if len(own) == len(issued_ns[operation]):
            for call, time_ns in zip(own, issued_ns[operation], strict=True):
                call.issued_ns = call.start_ns = min(time_ns, call.start_ns)
        yield from own


def _kernel_calls(events: TraceEvents, annotations: _Enclosing, groups: GroupConfigs) -> Iterator[Call]:
    """A kernel's start is its rank's arrival, unless it was ready sooner and queued behind another call."""
    kernels = sorted(events.spans["nccl"], key=_BEGIN)
    wanted = {_integer(kernel.arguments.get("correlation")) for kernel in kernels}
    launches = {
        correlation: (thread, time_ns)
        for thread, own in events.launches.items()
        for correlation, time_ns in zip(own[::2], own[1::2], strict=True)
        if correlation in wanted
    }
    # Correlations count up with the launches. So this tells when all work launched before a call was done.
    work = np.asarray(events.kernels).reshape(-1, 3)
    work = work[np.argsort(work[:, 2])]
    done_ns, correlations = np.maximum.accumulate(work[:, 1]), work[:, 2].copy()
    parameters, free_ns = _Enclosing(events.spans["parameters"]), dict[str, int]()
    for kernel in kernels:
        launch = launches.get(correlation := _integer(kernel.arguments.get("correlation")) or 0)
        on_host = [span for each in (parameters, annotations) if launch and (span := each.at(*launch))]
        call = _call(kernel, [*on_host, kernel], groups)
        if launch:
            call.issued_ns, count = launch[1], int(correlations.searchsorted(correlation))
            if kernel.begin_ns - free_ns.get(kernel.thread, -math.inf) < QUEUED_NS:
                ready_ns = max(call.issued_ns, int(done_ns[count - 1])) if count else call.issued_ns
                call.start_ns = min(call.start_ns, ready_ns)
        free_ns[kernel.thread] = kernel.end_ns
        yield call


def _enqueued_calls(
    spans: Sequence[Span], events: TraceEvents, groups: GroupConfigs, step_ends_ns: Sequence[int]
) -> Iterator[Call]:
    """Without kernels, a call lasts until the host's longest wait for the GPU, or its step's end."""
    parameters, syncs = _Enclosing(events.spans["parameters"]), sorted(events.spans["sync"], key=_BEGIN)
    longest: list[Span] = []  # for each of those waits, the longest from there to the end of its step
    for sync in reversed(syncs):
        is_later = longest and bisect_left(step_ends_ns, longest[-1].begin_ns) > bisect_left(
            step_ends_ns, sync.begin_ns
        )
        rivals = [sync] if is_later else [sync, *longest[-1:]]
        longest.append(max(rivals, key=lambda span: span.end_ns - span.begin_ns))
    for span in spans:
        call = _call(span, [*filter(None, [parameters.at(span.thread, span.begin_ns)]), span], groups)
        step, later = (
            bisect_left(step_ends_ns, span.begin_ns),
            len(syncs) - bisect_left(syncs, span.end_ns, key=_BEGIN),
        )
        ends_ns = [*step_ends_ns[step : step + 1], *([longest[later - 1].end_ns] if later else [])]
        call.end_ns, call.stream = max(span.end_ns, min(ends_ns, default=0)), ""
        yield call


def _call(timed: Span, described: Sequence[Span], groups: GroupConfigs) -> Call:
    """Each of the events that describe a call may lack any of its fields."""
    fields = {name: value for span in described for name, value in span.arguments.items()}
    names = [str(fields.get("Collective name", "")), *(span.name.partition("(")[0] for span in described)]
    operation = next(filter(None, map(operation_named, names)), Operation.OTHER)
    name = fields.get("Process Group Name", fields.get("Process Group ID"))
    description, members = groups.get(str(name), (str(fields.get("Process Group Description", "")), ()))
    # Groups that were split from one parent may share a name.
    group = (
        None
        if name in (None, "")
        else f"{name}:{members[0] if members else fields.get('Process Group Ranks')}"
    )
    peer = _peer(operation, fields, names, members) if operation in POINT_TO_POINT else None
    backend = "gloo" if timed.name.startswith("gloo") else "nccl"
    times = timed.begin_ns, timed.begin_ns, timed.end_ns
    sequence = _integer(fields.get("Seq"))
    return Call(
        *times, operation, backend, timed.thread, group, description[:80], sequence, peer, _nbytes(fields)
    )


def _peer(
    operation: Operation, fields: Mapping[str, Any], names: Sequence[str], members: Sequence[int]
) -> int | None:
    within = next((int(match[1]) for match in map(_MESSAGE.search, names) if match), len(members))
    peer = _integer(fields.get("Dst Rank" if operation is Operation.SEND else "Src Rank"))
    return (
        members[within] if within < len(members) else peer if peer is not None and peer < MAX_RANKS else None
    )


def _nbytes(fields: Mapping[str, Any]) -> int:
    with suppress(LookupError, TypeError):
        if "In msg nelems" in fields:
            sizes, name = [fields["In msg nelems"]], fields.get("dtype")
        else:
            sizes, name = fields["Input Dims"][0][:16], fields["Input type"][0]
        width = next((size for part, size in _TYPE_BYTES.items() if part in str(name).lower()), 4)
        return _integer(width * math.prod(_integer(size) or 0 for size in sizes)) or 0
    return 0


def _integer(value: object) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 2**62 else None
