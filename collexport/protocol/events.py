"""Defines the events and records that the probe produces and the analysis reads.

All times are nanoseconds of the rank's monotonic clock.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import compress, islice
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2
from typing import Any, Literal, NamedTuple

from collexport.protocol.readings import GpuReading, HostReading, ThreadDump

SECOND_NS = 1_000_000_000
MILLISECOND_NS = 1_000_000
GENERATIONS = range(3)
# This is the mean time between dense samples.
SAMPLE_NS = 20 * MILLISECOND_NS
# A rank that uses this share of a core is computing. Threads that only wake to check on things use far less.
COMPUTING_SHARE = 0.2
# Under `planned_gc`, a rank that has gained this many container objects collects out of turn.
PLANNED_GC_MAX_OBJECTS = 3_000_000

# These are the phases. Every call has a START and an END; WAIT marks where a caller began to wait for an
# asynchronous one. Phases and flags are plain integers because enums cost microseconds.
START, WAIT, END = range(3)
# These phases belong to no call: `expect_wait` begins or ends, and recording resumes after a break.
EXPECT, UNEXPECT, GAP = range(3, 6)

# These are the bits of an event's flags.
BLOCKING = 1  # the caller waits from the START on
UNTIMED = 2  # the END marks only where tracking stopped, not that the call had finished
FAILED = 4
REJECTED = 8  # it failed on being issued, for its own arguments, and not because of another rank
UNSEEN_WAIT = 16  # there is no WAIT; the caller is taken to have waited if it ended before their next call
DEVICE = 32  # the time is when the GPU reached the event; with UNTIMED, it is an upper bound
SIDE_STREAM = 64  # it blocks a side stream, as in FSDP2; its WAIT is the main stream's position at issue
OPEN_ENDED = 128  # only a wait can show its end, so it may be long over
INEXACT = 256  # the GPU reached the event at this time or later, since polling was delayed
REPLAY = 512  # it stands for all calls of its channel in the replay of a graph, and lasts as long as that
POLLED = 1024  # a START or WAIT can be up to MAX_POLL_GAP_NS too early, and an END as much too late
HOOKED = 2048  # only within a rank: a hook waits for the time of this END
# With DEVICE, the higher bits are the lead: how many nanoseconds earlier the host got there.
LEAD_SHIFT = 16
# If polls were further apart, their times are INEXACT. This is a switch of the GIL and a poll.
MAX_POLL_GAP_NS = 8 * MILLISECOND_NS

NO_PEER = -1  # a collective, or a receive from any source until its END names the sender
NO_BACKWARD = -1
# Some jobs use a new tag for each message. Beyond this many in a group, the least recent count is forgotten.
MAX_TAGS = 4096
MAIN_THREAD = "MainThread"
TORCH_THREAD = "a torch thread"  # the name of any thread that Python did not start, such as autograd's
CAPTURE_STAGE = "capture"  # if this stage fails, a rank's events do not show where it is
JOINING_LAUNCH = "joining at "  # begins the `launch` of a run whose ranks only wait for rank 0
NEW_GROUP_KEY = "new_group"  # the Group that stands for the calls of `new_group`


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
    NEW_GROUP = 12


POINT_TO_POINT = frozenset({Operation.SEND, Operation.RECV})
# In these, every member needs something from every other, so nobody ends before the last arrives.
SYNCHRONISING = frozenset(
    {Operation.ALLGATHER, Operation.ALLREDUCE, Operation.BARRIER, Operation.REDUCE_SCATTER}
)


class Event(NamedTuple):
    phase: int
    time_ns: int
    flags: int
    backward: int  # which backward pass the thread was in
    call: int  # the same for all phases of one call
    operation: int
    group: int  # the `index_on_rank` of a Group
    description: int  # the `id` of a CallMetadata
    nbytes: int
    peer: int  # a global rank
    tag: int
    sequence: int  # from 0 per group; for SEND and RECV, per peer, direction and tag
    # The background thread adds the number of collections of each generation as of `time_ns`.
    gc0: int
    gc1: int
    gc2: int


_AS_EVENT = partial(tuple.__new__, Event)  # Event() itself runs Python code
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
    unseen: int = 0  # calls made before counting began; sequence numbers agree where this does


# More evenly spaced members than this are sent as a marker, and the start, stop and step of their range.
FEW_MEMBERS, _RANGE = 16, -1


def pack_ranks(ranks: Sequence[int] | None) -> Sequence[int] | None:
    if ranks is None or len(ranks) <= FEW_MEMBERS or ranks[1] <= ranks[0]:
        return ranks
    spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
    is_spaced = isinstance(ranks, range) or list(spaced) == list(ranks)
    return [_RANGE, spaced.start, spaced.stop, spaced.step] if is_spaced else ranks


def unpack_ranks(packed: Sequence[int] | None) -> Sequence[int] | None:
    return range(*packed[1:]) if packed and len(packed) == 4 and packed[0] == _RANGE else packed


Activity = Literal["checkpoint", "compiling", "data_loading"]


class HandledError(NamedTuple):
    """The exception that a thread is handling, in an `except` or a `finally`."""

    text: str
    where: str | None  # the user's line that raised it


class CallMetadata(NamedTuple):
    """A call's fingerprint. None means that the field does not apply, or may differ between ranks."""

    id: int
    op_type: str  # as in c10d's OpType
    dtypes: Sequence[str] = ()
    shapes: Sequence[Sequence[int]] | None = None
    device_type: str | None = None
    reduce_op: str | None = None
    root: int | None = None  # a global rank
    ranks: Sequence[int] | None = None  # those given to `new_group`
    # The remaining fields may differ between ranks without a mismatch.
    thread: str = ""
    site: str | None = None
    timeout_seconds: float | None = None
    handling: HandledError | None = None


# Calls that agree in these fit together. Some that differ do too, as a list and a flat tensor can.
COMPARED_FIELDS = ("device_type", "dtypes", "reduce_op", "root", "shapes", "ranks")


def metadata_from(fields: Sequence[Any]) -> CallMetadata:
    """Rebuild the metadata from its fields as JSON has them."""
    metadata = CallMetadata(*fields)
    return metadata._replace(handling=metadata.handling and HandledError(*metadata.handling))


class Stack(NamedTuple):
    thread: str
    frames: Sequence[str]  # innermost last
    where: str | None  # the user's innermost line
    activity: Activity | None
    in_torch_wait: bool  # it is where torch waits for collectives, unseen by the probe
    awake_ns: int = 0  # how long the thread has run, or waited for a core, in all
    is_working: bool = False  # the rank has visibly worked since its previous stack
    is_polling: bool = False  # the thread only waits for a condition
    waits_for_device: bool = False
    handling: HandledError | None = None
    other_threads: Sequence[tuple[str, Sequence[str]]] = ()  # the name and the frames of each


class Joining(NamedTuple):
    """A rank's wait for the others in `init_process_group`."""

    since_ns: int
    timeout_seconds: float | None


# What a thread does at one moment. With "device", its GPU has work, and so the thread holds nothing up.
ThreadMoment = Literal["running", "asleep", "device"]


class ModelInput(NamedTuple):
    module: int  # an id that is valid on this rank
    elements: int  # of the tensors that the module was called with


class StepEnd(NamedTuple):
    number: int  # from 0 in each process
    time_ns: int


class Sample(NamedTuple):
    """A sample shows how the thread that issues the calls spent a period. For the rest of it, it slept."""

    begin_ns: int
    end_ns: int
    dense: bool
    cpu_ns: int
    run_queue_ns: int
    gil_ns: int  # waiting for the GIL
    # These two describe the thread at the end of the period.
    activity: Activity | None
    where: str | None
    # These two name the thread that held the GIL, and its line.
    holder: str | None = None
    holder_where: str | None = None
    device_share: float = 0.0  # the share of the period in which the GPU had work, which hides host delays
    waits_for_queue: bool = False  # it is blocked on an empty queue, such as that of a loader's workers
    # The end of the period was drawn at random, and stands for this much time. It is 0 if a batch was due.
    weight_ns: int | None = None
    late_ns: int = 0  # the period was meant to end this much sooner
    state: ThreadMoment | None = None
    model_input: ModelInput | None = None  # if the thread is in a forward pass
    busy_workers: float | None = None  # the share of a DataLoader's workers that have a batch to make
    file: str | None = None  # the name of the innermost frame's, which may be a library's


# `spare` is one of the others on an interface that NCCL uses beside its main one.
Flaw = Literal["missing", "down", "loopback", "bridge", "veth", "link_local", "spare"]


class InterfaceSelection(NamedTuple):
    """The interface that a backend will use. Only a `missing` one harms a job on one node."""

    backend: str
    interface: str
    address: str
    routes: Sequence[str]  # the networks of that address's family which the node has a route to
    flaw: Flaw | None = None
    problem: str = ""
    remedy: str = ""


class Device(NamedTuple):
    """The accelerator that a rank's calls run on."""

    type: str
    index_on_rank: int
    uuid: str | None
    problem: str | None = None  # why its calls are timed on the host
    is_followed: bool = False  # whether its events come when it reaches them, be they timed or not
    uncertainty_ns: int = 0  # the error bound of its times in this batch, against the rank's clock
    behind_since_ns: int | None = None  # when the host queued the first call that it has not reached
    has_graphs: bool = False  # it replays a graph whose calls are not timed
    busy_since_ns: int | None = None  # its main stream has had work since then; known while stacks are taken
    is_stalled: bool = False  # its driver does not answer, so it may have reached calls that are not reported
    name: str | None = None  # of its model


@dataclass(frozen=True)
class JobInfo:
    name: str
    launch: str  # the same on all ranks of one launch; tells jobs apart on a shared hub
    attempt: int
    world_size: int
    window_seconds: float
    min_lost_fraction: float
    hang_after_seconds: float
    accept: str = ""  # the setting of that name
    scheduler_job_id: str | None = None
    user: str | None = None


@dataclass(frozen=True)
class RankIdentity:
    rank: int
    member: str  # differs for each process and each `init_process_group`
    node: str
    host: str
    pid: int
    clock: str  # equal where two processes read the same monotonic clock
    capture: str
    origin: int = 0  # the position of its first event; higher after each `enable()`
    memory: str = ""  # equal where two ranks share memory; empty if unknown
    is_node_given: bool = True  # False if `node` was taken from the host, and not from a setting
    network: str = ""  # equal where two processes share their network interfaces
    agent_pid: int | None = None  # torchrun's process, which outlives the job's restarts
    cores: int = 0  # of the whole machine; 0 if unknown
    versions: str = ""  # lines such as "torch 2.13.0"; empty on all but the first rank of a node


STOP_SIGNALS = frozenset({SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2})
Outcome = Literal["finished", "failed", "stopped", "disabled"]


class ExitInfo(NamedTuple):
    outcome: Outcome
    time_ns: int
    error: str | None = None
    where: str | None = None
    signal: int | None = None  # the one that stopped it
    is_final: bool = False  # the launcher will kill the process, so its exit code is meaningless
    is_device_error: bool = False  # its GPU has failed for good; the process may still run


@dataclass(frozen=True, kw_only=True)
class Batch:
    """A batch holds what one rank has recorded since its previous batch. The counters are running totals."""

    job: JobInfo
    source: RankIdentity
    until_ns: int  # the watermark: later batches hold no earlier event
    position: int  # the index of the first event among all that the rank has queued
    columns: Sequence[Sequence[int]]  # one per field of Event
    groups: Sequence[Group] = ()  # the groups that the events refer to
    descriptions: Sequence[CallMetadata] = ()  # the metadata that the events refer to
    pauses: Sequence[Pause] = ()
    dropped: int = 0
    gc_collections: Sequence[int] = (0, 0, 0)
    gc_pause_ns: Sequence[int] = (0, 0, 0)
    gc_threshold: int | None = None  # new objects per automatic collection; 0 if those are off
    gc_planned_every: int | None = None
    run_queue_ns: int = 0  # how long the thread that issues the calls has waited for a core
    samples: Sequence[Sample] = ()
    # With dense samples, this is how long native threads waited for a core, in this batch alone.
    native_run_queue_ns: int | None = None
    expects_wait: bool = False
    choices: Sequence[InterfaceSelection] = ()
    is_connecting: bool = False  # it is still in `init_process_group`
    stack: Stack | None = None  # if the hub has asked for it
    farewell: ExitInfo | None = None
    device: Device | None = None
    errors: Sequence[tuple[str, int]] = ()  # how often each stage of the probe has failed
    joining: Joining | None = None  # while it `is_connecting`
    keeps_reporting: bool = False  # despite its farewell, until its process ends
    got_sigterm: bool | None = None  # None if SIGTERM could end it without the agent's knowledge
    steps: Sequence[StepEnd] = ()  # unless the hub samples this rank, only the latest
    worker_starts: Sequence[int] = ()  # when a data loader started its workers
    cpu_ns: int = 0  # of the probe's own threads
    capture_problem: str | None = None  # why capture stays in Python, with the remedy
    is_building: bool = False  # it has native capture compiled beside the job
    unseen_calls: Sequence[str] = ()  # the ways in which it also communicates, and that are not captured
    # The node's agent adds these to some batches.
    gpu_reading: GpuReading | None = None
    host_reading: HostReading | None = None
    thread_dump: ThreadDump | None = None
    # An agent that sends sums abridges the batch. Of its `length` events, only those at these places remain.
    places: Sequence[int] | None = None
    length: int = 0

    @property
    def is_abridged(self) -> bool:
        return self.places is not None

    @property
    def end_position(self) -> int:
        return self.position + (len(self.columns[0]) if self.places is None else self.length)

    def without_events(self, until_ns: int) -> "Batch":
        """Return the batch that follows this one if nothing has happened."""
        columns = [()] * len(Event._fields)
        empty: dict[str, Any] = dict.fromkeys(
            ["groups", "descriptions", "pauses", "samples", "steps", "worker_starts"], ()
        )
        empty |= dict.fromkeys(["native_run_queue_ns", "stack", "places"])
        return replace(self, until_ns=until_ns, position=self.end_position, columns=columns, **empty)

    def events(self, since: int = 0) -> Iterator[Event]:
        """Return the events from position `since` on."""
        rows, skipped = zip(*self.columns, strict=True), max(0, since - self.position)
        if self.places is None:
            return map(_AS_EVENT, islice(rows, skipped, None))
        return map(_AS_EVENT, compress(rows, (place >= skipped for place in self.places)))


def empty_batch(job: JobInfo, source: RankIdentity, until_ns: int) -> Batch:
    """Return a batch for a rank of whose calls nothing is known."""
    columns = [()] * len(Event._fields)
    return Batch(
        job=job, source=source, until_ns=until_ns, position=source.origin, columns=columns, places=()
    )
