"""Defines the Trace, the common form of the calls that any other tool has recorded."""

import functools
import os
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from collexport.protocol.events import (
    NO_BACKWARD,
    NO_PEER,
    CallMetadata,
    Event,
    Group,
    Operation,
    Pause,
    Sample,
    StepEnd,
)

MAX_RANKS = 2**17
MAX_CALLS = 3_000_000  # of all ranks
BOUNDS = "trace"  # the group of the two calls that mark where a rank's profile begins and ends
_INTERNAL_PATH = re.compile(r"/torch/|/collexport/probe/|/lib/python[\d.]+/(?!\w+-packages/)")
# A name stands for the first of these that it contains, so ALLGATHER must come before GATHER.
_OPERATIONS = "BARRIER ALLGATHER ALLREDUCE ALLTOALL REDUCE_SCATTER BROADCAST GATHER SCATTER REDUCE SEND RECV"


class Frame(NamedTuple):
    path: str
    line: str
    function: str


class Wait(NamedTuple):
    """Tells when a rank began to wait for a call."""

    after: int  # the index of the rank's latest row by then
    time_ns: int


class RankProfile(NamedTuple):
    """Describes what a rank did between its calls."""

    host: str = ""
    is_on_device: bool = False
    samples: Sequence[Sample] = ()
    pauses: Sequence[Pause] = ()


class Row(NamedTuple):
    """One call that one rank has made."""

    start_ns: int  # 0 for a call that is known only from a counter
    group: str
    operation: Operation
    sequence: int
    peer: int  # NO_PEER in a collective
    end_ns: int | None  # None if it never finished
    description: CallMetadata | None = None
    nbytes: int = 0
    step: int = NO_BACKWARD  # a step stands in for its backward pass, by which the analysis tells steps apart
    wait: Wait | None = None

    def channel(self, rank: int) -> Hashable:
        """Sequence numbers count within a channel. All ranks that take part get the same value."""
        if self.peer == NO_PEER:
            return self.group
        if self.operation is Operation.SEND:
            return self.group, rank, self.peer
        return self.group, self.peer, rank


@dataclass(frozen=True, kw_only=True)
class Trace:
    name: str
    capture: str
    world_size: int
    rows: Mapping[int, Sequence[Row]]  # by rank, in the order in which they were issued
    groups: Mapping[str, Group]  # by key
    is_timed: bool  # whether its times are on one clock, and show when calls ended
    suspects: Sequence[Sequence[int]] = ()  # sets of ranks that left no trace, the likeliest to blame first
    may_be_running: bool = False  # its unfinished calls had only just begun when it was taken
    ranks_with_gaps: Sequence[int] = ()  # these may have finished calls that the trace does not show
    truncation_note: str | None = None  # set if a part of the input could not be read
    notes: Sequence[str] = ()
    dating_note: str | None = None  # what a hang rests on, unless a log confirms it
    # Only a profiler's traces have these. Their rows then have waits.
    profiles: Mapping[int, RankProfile] = field(default_factory=dict)
    step_ends: Sequence[StepEnd] = ()  # the first is the beginning of the first step
    doubt: str = ""  # why the ranks cannot be compared
    blind_spot: str = ""  # work that is not seen

    def member_count(self, row: Row) -> int:
        return 2 if row.peer != NO_PEER else len(self.groups[row.group].ranks or ())

    def event_fields(self, row: Row, call: int) -> tuple[int, ...]:
        """Returns the fields of an Event that follow its phase, its time and its flags."""
        group = self.groups[row.group].index_on_rank
        description = row.description.id if row.description else 0
        return (
            row.step,
            call,
            row.operation,
            group,
            description,
            row.nbytes,
            row.peer,
            0,
            row.sequence,
            0,
            0,
            0,
        )


def as_columns(events: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Transposes events into the columns of a Batch."""
    return list(zip(*events, strict=True)) or [() for _ in Event._fields]


def call_site(frames: Iterable[Frame]) -> str | None:
    """Returns the first line of the user's code, or else of a library other than torch, from the inside."""
    own = (frame for frame in frames if frame.path.endswith(".py") and not _INTERNAL_PATH.search(frame.path))
    frame = min(own, key=lambda frame: "-packages/" in frame.path, default=None)
    return frame and f"{os.path.basename(frame.path)}:{frame.line} in {frame.function}"


def group_label(description: str) -> str:
    return (
        "world"
        if description == "default_pg"
        else "other"
        if description in ("", "undefined")
        else description
    )


@functools.lru_cache(maxsize=1024)
def operation_named(name: str) -> Operation:
    """Accepts the name as torch, NCCL or a person may spell it."""
    letters = re.sub("[^A-Z]", "", name.upper()).replace("RECEIVE", "RECV")
    contained = (known for known in _OPERATIONS.split() if known.replace("_", "") in letters)
    return Operation[next(contained, "OTHER")]
