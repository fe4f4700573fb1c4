"""What a rank observes, in the terms that the probe and the analysis share.

All times are nanoseconds of the rank's monotonic clock.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

SECOND_NS = 1_000_000_000
MILLISECOND_NS = 1_000_000
GENERATIONS = range(3)

# Phases. Every call has a START and an END; WAIT marks where a caller began to wait for an
# asynchronous one. Phases and flags are plain integers because enums cost microseconds.
START, WAIT, END = range(3)

# Flags.
BLOCKING = 1  # the caller waits from the START on
UNTIMED = 2  # the END says only that we lost sight of the call, not that it had finished
FAILED = 4

NO_PEER = -1  # a collective, or a receive from any source until its END names the sender
NO_BACKWARD = -1


class Operation(IntEnum):
    OTHER = 0
    ALLGATHER = 1
    ALLREDUCE = 2
    ALLTOALL = 3
    BARRIER = 4
    BROADCAST = 5
    GATHER = 6
    RECV = 7
    REDUCE = 8
    REDUCE_SCATTER = 9
    SCATTER = 10
    SEND = 11


POINT_TO_POINT = frozenset({Operation.SEND, Operation.RECV})


class Event(NamedTuple):
    phase: int
    time_ns: int
    flags: int
    backward: int  # which backward pass the thread was in
    call: int  # the same for all phases of one call
    operation: int
    group: int  # the `index_on_rank` of a Group
    nbytes: int
    peer: int  # a global rank
    tag: int
    sequence: int  # from 0 per group; for SEND and RECV, per peer, direction and tag
    # Collections of each generation as of `time_ns`. The background thread adds them.
    gc0: int
    gc1: int
    gc2: int


CAPTURED_FIELDS = len(Event._fields) - len(GENERATIONS)


class Pause(NamedTuple):
    """One run of the garbage collector."""

    start_ns: int
    end_ns: int
    generation: int
    where: str | None  # the user's line that set it off; taken for long pauses only


class Group(NamedTuple):
    index_on_rank: int
    key: str  # the same on all members
    label: str
    ranks: Sequence[int] | None  # global ranks; None for all, to keep batches small


@dataclass(frozen=True)
class JobInfo:
    name: str
    launch: str  # the same on all ranks of one launch; tells jobs apart on a shared hub
    attempt: int
    world_size: int
    window_seconds: float
    min_lost_fraction: float


@dataclass(frozen=True)
class Source:
    rank: int
    member: str  # differs for each process and each `init_process_group`
    node: str
    host: str
    pid: int
    clock: str  # equal where two processes read the same monotonic clock
    capture: str


Farewell = Literal["finished", "failed", "stopped", "disabled"]


@dataclass(frozen=True)
class Batch:
    """What one rank has seen since its previous batch. The counters are running totals."""

    job: JobInfo
    source: Source
    until_ns: int  # nothing earlier is still to come
    columns: Sequence[Sequence[int]]  # one per field of Event
    groups: Sequence[Group]  # those that the events name
    pauses: Sequence[Pause]
    dropped: int
    gc_collections: Sequence[int]
    gc_pause_ns: Sequence[int]
    run_queue_ns: int  # how long the training thread has waited for a core
    farewell: Farewell | None = None

    def events(self) -> Iterator[Event]:
        return map(Event, *self.columns)
