"""Simulated ranks with a GPU. `now_ns` is the device's time, and the host runs ahead of it."""

from bisect import bisect_right
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field

from collexport.protocol.events import (
    BLOCKING,
    DEVICE,
    END,
    INEXACT,
    LEAD_SHIFT,
    MILLISECOND_NS,
    NO_BACKWARD,
    POLLED,
    REPLAY,
    SECOND_NS,
    SIDE_STREAM,
    UNTIMED,
    WAIT,
    Device,
    Operation,
)
from tests.simulation.ranks import BOOT_NS, CALL_NS, COMPUTING, Doing, Handle, Rank, steps
from tests.simulation.watching import Watched

IN_ITEM = Doing("asleep", where="train.py:52 in step")
POLL_NS = MILLISECOND_NS


@dataclass
class DeviceRank(Rank):
    """`work` and `collect` take the host's time, and `kernel` the device's, which `stall` slows."""

    host_ns: int = BOOT_NS
    kernels: list = field(default_factory=list)  # their ends and beginnings
    step_ends: deque = field(default_factory=deque)
    is_on_host: bool = False

    def work(self, seconds, doing=COMPUTING):
        with self._on_host():
            stall, self.stall = self.stall, 0
            super().work(seconds, doing)
            self.stall = stall

    def collect(self, seconds, where="train.py:88 in log_step"):
        with self._on_host():
            super().collect(seconds, where)

    def step_optimizer(self):
        self.step_times.append(self.host_ns)

    def kernel(self, seconds):
        begin_ns = max(self.now_ns, self.host_ns)
        self.now_ns = begin_ns + int(
            seconds * SECOND_NS * (1 + self.stall + self.noise * self.random.random())
        )
        self.kernels.append((self.now_ns, begin_ns))

    def item(self):
        self.work(max(0, self.now_ns - self.host_ns) / SECOND_NS / (1 + self.noise), IN_ITEM)
        self.host_ns = max(self.host_ns, self.now_ns)

    def end_step(self, ahead):
        """The host waits until at most this many steps are queued."""
        self.step_ends.append(self.now_ns)
        if len(self.step_ends) > ahead:
            self.host_ns = max(self.host_ns, self.step_ends.popleft())

    def issue(self, *arguments, flags=0, **options):
        self.host_ns += CALL_NS
        self.now_ns = max(self.now_ns, self.host_ns)
        return super().issue(*arguments, flags=flags | DEVICE | self._lead(), **options)

    def wait(self, handle, in_sight=True):
        self.now_ns = max(self.now_ns, self.host_ns)
        start = handle.start and handle.start._replace(
            flags=handle.start.flags % (1 << LEAD_SHIFT) | self._lead()
        )
        began_ns = self.now_ns
        yield from super().wait(Handle(handle.meeting, start), in_sight)
        self.kernels.append((self.now_ns, began_ns))  # a stream that waits is busy too

    def aside(self, operation):
        """The call runs on a side stream, which waits for the main one first."""
        handle = self.issue(operation, flags=SIDE_STREAM)
        self.events.append(handle.start._replace(phase=WAIT))
        return handle

    def replay(self, groups, inside):
        """`inside` is the program of a graph that uses these groups, whose calls are not seen."""
        handles = [self.issue(ranks=ranks, flags=BLOCKING | REPLAY) for ranks in groups]
        yield from inside
        for handle in handles:
            self.handles[handle.start.call] = Handle(
                type(handle.meeting)((), done_ns=self.now_ns), handle.start
            )

    def busy_share(self, begin_ns, end_ns):
        busy_ns = 0
        for index in range(bisect_right(self.kernels, (begin_ns,)), len(self.kernels)):
            to_ns, from_ns = self.kernels[index]
            if from_ns >= end_ns:
                break
            busy_ns += min(to_ns, end_ns) - max(from_ns, begin_ns)
        return busy_ns / (end_ns - begin_ns)

    def all_events(self, unknown_ends=0.0):
        ends = [start._replace(phase=END, time_ns=m.done_ns) for m, start in self.handles if m.done_ns]
        events = map(self.as_read, self.events + ends)
        return sorted(
            events,
            key=lambda event: (
                event.time_ns,
                event.phase == END and event.flags & REPLAY,
                event.call,
                event.phase,
            ),
        )

    def as_read(self, event):
        return event

    def _lead(self):
        return self.now_ns - self.host_ns << LEAD_SHIFT

    @contextmanager
    def _on_host(self):
        if self.is_on_host:
            yield
            return
        device_ns, self.now_ns, self.is_on_host = self.now_ns, self.host_ns, True
        yield
        self.now_ns, self.host_ns, self.is_on_host = device_ns, self.now_ns, False


@dataclass
class UnknownEndsRank(DeviceRank):
    """It learns when an asynchronous call ended only if its GPU had to wait, as on the older NCCL backend."""

    idle_waits: dict = field(default_factory=dict)  # the times of those that did not block, by call

    def wait(self, handle, in_sight=True):
        before_ns = max(self.now_ns, self.host_ns)
        yield from super().wait(handle, in_sight)
        if in_sight and self.now_ns == before_ns:
            self.idle_waits[handle.start.call] = before_ns

    def as_read(self, event):
        if event.phase != END or event.call not in self.idle_waits:
            return event
        return event._replace(time_ns=self.idle_waits[event.call], flags=event.flags | UNTIMED)


class LateEndsRank(DeviceRank):
    """Now and then, the main stream has gone on before a side stream records the end of its call."""

    def as_read(self, event):
        is_late = event.phase == END and event.flags & SIDE_STREAM and self.random.random() < 0.2
        return event._replace(time_ns=event.time_ns + 300_000) if is_late else event


class PolledRank(DeviceRank):
    """Its events have no timestamps."""

    def as_read(self, event):
        time_ns = event.time_ns // POLL_NS * POLL_NS + POLL_NS // 2
        return event._replace(time_ns=time_ns, flags=event.flags | POLLED)


class SeldomPolledRank(PolledRank):
    """Its thread lacks a core, and polls every 7 ms, at other moments than those of its peers."""

    def as_read(self, event):
        period_ns = 7 * POLL_NS
        time_ns = event.time_ns - (event.time_ns + 2 * self.rank * POLL_NS) % period_ns
        time_ns += period_ns * (event.phase == END)
        return event._replace(time_ns=time_ns, flags=event.flags | POLLED)


class BusyLaunchingRank(PolledRank):
    """Its host holds up the polls as it begins a step, unless it is rank 2."""

    def as_read(self, event):
        is_held_up = self.rank != 2 and event.phase != END and event.sequence % 10 == 0
        return super().as_read(event._replace(flags=event.flags | INEXACT * is_held_up))


class PolledWithGilRank(PolledRank):
    """Its pauses also hold up the polls."""

    def as_read(self, event):
        index = bisect_right(self.pauses, event.time_ns, key=lambda pause: pause.end_ns)
        if index == len(self.pauses) or event.time_ns < (pause := self.pauses[index]).start_ns:
            return super().as_read(event)
        if event.phase == END:
            return event._replace(time_ns=pause.end_ns, flags=event.flags | UNTIMED)
        flags, lead_ns = event.flags % (1 << LEAD_SHIFT), event.flags >> LEAD_SHIFT
        lead_ns = max(0, lead_ns - (event.time_ns - pause.start_ns))
        return event._replace(time_ns=pause.start_ns, flags=flags | INEXACT | lead_ns << LEAD_SHIFT)


def watched(program, kind=DeviceRank, has_graphs=False, **how):
    uncertainty_ns = POLL_NS // 2 if issubclass(kind, PolledRank) else 100_000
    device = Device("cuda", 0, None, None, True, uncertainty_ns, has_graphs=has_graphs)
    return Watched(program, kind=kind, device=device, **how)


def shape(step):
    """Turns `step(rank)`, which queues about 0.1 s of work, into a shape as in shapes.py."""

    def program_of(fault, ahead=0, seconds=30):
        @steps(seconds)
        def program(rank, number):
            fault(rank, number)
            yield from step(rank)
            rank.end_step(ahead)

        return program

    program_of.__name__ = step.__name__
    return program_of


@shape
def ddp(rank):
    rank.kernel(0.03)
    rank.backward, handles = len(rank.handles), []
    for _ in range(3):
        rank.kernel(0.02)
        handles.append(rank.issue())
    rank.backward = NO_BACKWARD
    for handle in handles:
        yield from rank.wait(handle, in_sight=False)
    rank.kernel(0.01)


@shape
def fsdp(rank):
    for _ in range(3):
        yield from rank.wait(rank.aside(Operation.ALLGATHER), in_sight=False)
        rank.kernel(0.01)
    rank.backward, reducing = len(rank.handles), None
    for _ in range(3):
        rank.kernel(0.02)
        yield from rank.wait(reducing, in_sight=False) if reducing else ()
        reducing = rank.aside(Operation.REDUCE_SCATTER)
    rank.backward = NO_BACKWARD
    yield from rank.wait(reducing, in_sight=False)
    rank.kernel(0.01)


@shape
def prefetches(rank):
    """Each layer's weights are fetched as soon as those of the layer before have come."""
    fetching = rank.aside(Operation.ALLGATHER)
    for layer in range(5):
        yield from rank.wait(fetching, in_sight=False)
        fetching = rank.aside(Operation.ALLGATHER) if layer < 4 else None
        rank.kernel(0.02)
    yield from rank.collective()


@shape
def tensor_parallel(rank):
    for _ in range(10):
        rank.kernel(0.01)
        yield from rank.collective()


@shape
def short_layers(rank):
    """A slow GPU is late for each call by less than the time between two polls."""
    for _ in range(50):
        rank.kernel(0.0012)
        yield from rank.collective()


@shape
def reads_its_loss(rank):
    rank.kernel(0.1)
    rank.item()
    yield from rank.collective()


@shape
def graph_on_a_mesh(rank):
    """Most ranks share no group with any one other."""
    first = rank.rank & ~1
    groups = [(first, first + 1), range(rank.rank % 2, rank.size, 2)]

    def inside():
        for ranks in groups:
            rank.kernel(0.045)
            yield from rank.unseen_collective(ranks)

    yield from rank.replay(groups, inside())
    rank.kernel(0.01)
