"""Reads one rank's trace into the little that the analysis needs of it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from collexport.importers.profiler.busy_time import BusyTime
from collexport.importers.profiler.calls import Call, GroupConfigs, find_calls
from collexport.importers.profiler.events import HostWork, TraceEvents
from collexport.importers.profiler.json_stream import TraceStream
from collexport.importers.trace import MAX_CALLS, MAX_RANKS
from collexport.reader_types import UnreadableInput

# The later of these win where they overlap.
HOST_WORK: tuple[HostWork, ...] = ("sleep", "loader_queue", "data_loading", "checkpoint", "compiling", "gc")
_RANK_IN_NAME = re.compile(r"(?:rank|worker)[-_]?([0-9]{1,5})(?![0-9])", re.IGNORECASE)

_Rank = Annotated[int, Field(ge=0, lt=MAX_RANKS)]


class _GroupConfig(BaseModel):
    pg_name: str | int = ""
    pg_desc: str = ""
    ranks: list[_Rank] = []


class _DistributedInfo(BaseModel):
    rank: _Rank | None = None
    world_size: Annotated[int, Field(ge=0, le=MAX_RANKS)] = 0
    pg_config: list[_GroupConfig] = []


class Step(NamedTuple):
    begin_ns: int
    end_ns: int


@dataclass
class RankTrace:
    """Times count from `origin_ns`, which is on the wall clock of the rank's node."""

    path: Path
    rank: int | None
    world_size: int
    host: str
    groups: GroupConfigs
    origin_ns: int
    calls: list[Call]
    steps: dict[int, Step]  # by number
    busy: BusyTime
    host_work: dict[HostWork, list[tuple[int, int]]]
    # With `enqueue`, the calls ran on a GPU, but the trace has only the host's side of them.
    timing: Literal["device", "host", "enqueue"]
    is_cut_off: bool


def read(path: Path, on_read: Callable[[int], None]) -> RankTrace:
    stream, events = TraceStream(path, on_read), TraceEvents()
    for event in stream.events():
        events.add(event)
        if len(events.spans["call"]) > MAX_CALLS or len(events.spans["nccl"]) > MAX_CALLS:
            raise too_many_calls(path)
    try:
        info = _DistributedInfo.model_validate(stream.value_of("distributedInfo"))
    except ValidationError:
        info = _DistributedInfo()
    base_ns, host, steps = (
        stream.value_of("baseTimeNanoseconds"),
        stream.value_of("host_name"),
        _steps(events),
    )
    groups = {str(group.pg_name): (group.pg_desc, tuple(group.ranks)) for group in info.pg_config}
    calls = find_calls(events, groups, sorted(step.end_ns for step in steps.values()))
    is_enqueued = not events.spans["nccl"] and any(call.backend == "nccl" for call in calls)
    is_on_device = not is_enqueued and bool(events.kernels or events.spans["nccl"])
    # What gloo's workers and other side threads do holds the training up only if it waits for them.
    training = {span.thread for kind in ("step", "optimizer", "issue") for span in events.spans[kind]}
    host_work = {
        kind: sorted(span[:2] for span in events.spans[kind] if kind == "gc" or span.thread in training)
        for kind in HOST_WORK
    }
    if is_on_device:
        busy = BusyTime(np.asarray(events.kernels).reshape(-1, 3)[:, :2])
    else:
        seen = np.array(list(chain.from_iterable(host_work.values())), np.int64).ravel()
        busy = BusyTime(np.concatenate([seen, *(events.operators[thread] for thread in training)]))
    named = _RANK_IN_NAME.findall(path.name)
    return RankTrace(
        path=path,
        rank=int(named[-1]) if info.rank is None and named else info.rank,
        world_size=info.world_size,
        host=host[:255] if isinstance(host, str) else "",
        groups=groups,
        origin_ns=(events.origin_ns or 0) + (base_ns if isinstance(base_ns, int) else 0),
        calls=calls,
        steps=steps,
        busy=busy,
        host_work=host_work,
        timing="enqueue" if is_enqueued else "device" if is_on_device else "host",
        is_cut_off=stream.is_cut_off,
    )


def too_many_calls(path: Path) -> UnreadableInput:
    return UnreadableInput(
        f"{path} is too large: the limit is {MAX_CALLS:,} calls in all. Trace fewer steps."
    )


def _steps(events: TraceEvents) -> dict[int, Step]:
    """A profiler without a schedule marks no steps. Those of the most frequent optimizer are then taken."""
    if spans := sorted(events.spans["step"], key=lambda span: span.begin_ns):
        steps = {int(span.name.partition("#")[2]): Step(span.begin_ns, span.end_ns) for span in spans}
        # The profiler begins one more step just before it stops.
        usual_ns = sorted(step.end_ns - step.begin_ns for step in steps.values())[len(steps) // 2]
        last = steps[max(steps)]
        has_calls = any(span.begin_ns >= last.begin_ns for span in events.spans["call"])
        if 10 * (last.end_ns - last.begin_ns) < usual_ns and not has_calls:
            del steps[max(steps)]
        return steps
    names = [span.name for span in events.spans["optimizer"]]
    name = max(sorted(set(names)), key=names.count, default=None)
    ends_ns = sorted(span.end_ns for span in events.spans["optimizer"] if span.name == name)
    first_ns = min((own[0] for own in events.operators.values()), default=0)
    return {
        number: Step(*pair) for number, pair in enumerate(pairwise([min([first_ns, *ends_ns]), *ends_ns]))
    }
