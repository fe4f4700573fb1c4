"""Runs a simulated job.

A program is a generator function of a `Rank`. It uses `yield from` wherever it may have to wait.
"""

import functools
import itertools
import random
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from collexport.protocol.events import (
    BLOCKING,
    END,
    NO_BACKWARD,
    NO_PEER,
    SECOND_NS,
    START,
    UNTIMED,
    WAIT,
    Event,
    Group,
    Operation,
    Pause,
)

BOOT_NS = 1000 * SECOND_NS
TRANSFER_SECONDS = 0.001
CALL_NS = 20_000


class Doing(NamedTuple):
    state: str = "cpu"  # or run_queue, gil, asleep
    activity: str | None = None
    where: str | None = "train.py:40 in step"
    holder: str | None = None
    waits_for_queue: bool = False
    model_input: tuple | None = None


COMPUTING = Doing()


@dataclass
class Meeting:
    members: range | tuple
    arrived: int = 0
    last_ns: int = 0
    done_ns: int | None = None


class Handle(NamedTuple):
    meeting: Meeting
    start: Event


@dataclass
class Rank:
    rank: int
    size: int
    meetings: dict
    random: random.Random
    noise: float
    transfer: object  # seconds, from the members and the job's age
    now_ns: int = BOOT_NS
    backward: int = NO_BACKWARD
    flags: int = 0
    steps: int = 0
    stall: float = 0.0  # it sleeps for this share of each computation on top
    events: list = field(default_factory=list)
    handles: list = field(default_factory=list)
    pauses: list = field(default_factory=list)
    step_times: list = field(default_factory=list)  # of its optimizer
    worker_starts: list = field(default_factory=list)
    tasks: dict = field(default_factory=lambda: defaultdict(list))  # when each worker begins and ends each
    doings: list = field(default_factory=list)  # with their ends and beginnings; between them it waits
    groups: dict = field(default_factory=dict)  # the current ones, by their ranks
    all_groups: list = field(default_factory=list)
    generations: Counter = field(default_factory=Counter)
    counts: Counter = field(default_factory=Counter)

    @property
    def seconds(self):
        return (self.now_ns - BOOT_NS) / SECOND_NS

    def work(self, seconds, doing=COMPUTING):
        begin_ns = self.now_ns
        self.now_ns += int(seconds * SECOND_NS * (1 + self.noise * self.random.random()))
        if seconds:
            self.doings.append((self.now_ns, begin_ns, doing))
        if self.stall and doing is COMPUTING:
            self.work(self.stall * seconds, Doing("asleep"))

    def collect(self, seconds, where="train.py:88 in log_step"):
        start_ns = self.now_ns
        self.work(seconds, Doing(where=where))
        self.pauses.append(Pause(start_ns, self.now_ns, 2, where))

    def step_optimizer(self):
        self.step_times.append(self.now_ns)

    def make_group(self, ranks=None):
        """From now on, calls among these ranks use a new group."""
        self.generations[ranks] += 1
        self.groups.pop(ranks, None)

    def meet(self, channel, members):
        """Without a call, this is a collective that we do not see."""
        sequence = self.counts[channel]
        self.counts[channel] += 1
        meeting = self.meetings.setdefault((channel, sequence), Meeting(members))
        meeting.arrived, meeting.last_ns = meeting.arrived + 1, max(meeting.last_ns, self.now_ns)
        if meeting.arrived == len(members):
            seconds = self.transfer(members, (meeting.last_ns - BOOT_NS) / SECOND_NS)
            jitter = 1 + 5 * self.noise * self.random.random()
            meeting.done_ns = meeting.last_ns + int(seconds * jitter * SECOND_NS)
            del self.meetings[channel, sequence]
        return meeting, sequence

    def issue(self, operation=Operation.ALLREDUCE, ranks=None, peer=NO_PEER, nbytes=4096, flags=0):
        ranks = tuple(ranks) if isinstance(ranks, list) else ranks
        if ranks not in self.groups:
            self.groups[ranks] = _group(len(self.all_groups), ranks, self.generations[ranks])
            self.all_groups.append(self.groups[ranks])
        group = self.groups[ranks]
        channel, members = group.key, ranks or range(self.size)
        if peer != NO_PEER:
            members = (self.rank, peer) if operation == Operation.SEND else (peer, self.rank)
            channel = (members, "message")
        self.now_ns += CALL_NS
        meeting, sequence = self.meet(channel, members)
        call = (len(self.handles), operation, group.index_on_rank, 0, nbytes, peer, 0, sequence)
        start = Event(START, self.now_ns, flags | self.flags, self.backward, *call, 0, 0, len(self.pauses))
        self.events.append(start)
        self.handles.append(handle := Handle(meeting, start))
        return handle

    def wait(self, handle, in_sight=True):
        if in_sight:
            self.events.append(handle.start._replace(phase=WAIT, time_ns=self.now_ns, backward=self.backward))
        while handle.meeting.done_ns is None:
            yield
        self.now_ns = max(self.now_ns, handle.meeting.done_ns)

    def collective(self, operation=Operation.ALLREDUCE, ranks=None, nbytes=4096):
        yield from self.wait(self.issue(operation, ranks, nbytes=nbytes, flags=BLOCKING), in_sight=False)

    def unseen_collective(self, ranks):
        yield from self.wait(Handle(self.meet((ranks, "unseen"), ranks)[0], None), in_sight=False)

    def recv(self, peer):
        yield from self.wait(self.issue(Operation.RECV, peer=peer))

    def send(self, peer):
        yield from self.wait(self.issue(Operation.SEND, peer=peer))

    def ddp_backward(self, seconds, buckets=1):
        """Buckets go out while the backward pass runs, and are waited for out of our sight."""
        self.backward, handles = len(self.handles), []
        for _ in range(buckets):
            self.work(seconds / buckets)
            handles.append(self.issue())
        self.backward = NO_BACKWARD
        for handle in handles:
            yield from self.wait(handle, in_sight=False)

    def busy_share(self, begin_ns, end_ns):
        """Of this period, in which its GPU had work."""
        return 0.0

    def busy_workers(self, time_ns):
        seconds = (time_ns - BOOT_NS) / SECOND_NS
        busy = [bisect_right(times, seconds) % 2 for times in self.tasks.values()]
        return sum(busy) / len(busy) if busy else None

    def all_events(self, unknown_ends=0.0):
        ends = []
        for meeting, start in self.handles:
            if start.flags & UNTIMED:
                ends.append(start._replace(phase=END))
            elif (end_ns := meeting.done_ns) is not None:
                # Stamping an end needs the GIL, so a pause that has just begun delays it.
                held = (p.end_ns for p in self.pauses[start.gc2 :] if p.start_ns <= end_ns < p.end_ns)
                flags = start.flags | (UNTIMED if self.random.random() < unknown_ends else 0)
                ends.append(start._replace(phase=END, time_ns=next(held, end_ns), flags=flags))
        return sorted(self.events + ends, key=lambda event: (event.time_ns, event.call, event.phase))


@functools.cache
def _group(index, ranks, generation):
    return Group(
        index, str(ranks) + f"/{generation}" * bool(generation), "other" if ranks else "world", ranks
    )


def steps(seconds):
    """Turns `step(rank, number)` into a program that runs for about this long on every rank."""

    def program_of(step):
        stops = {}

        def program(rank):
            for rank.steps in itertools.count():
                if stops.setdefault(rank.steps, rank.seconds > seconds):
                    return
                yield from step(rank, rank.steps)

        return program

    return program_of


def play(program, size=4, seed=0, noise=0.02, transfer=lambda members, seconds: TRANSFER_SECONDS, kind=Rank):
    """Each piece of work takes up to `noise` longer, and each transfer five times that."""
    meetings = {}
    ranks = [kind(n, size, meetings, random.Random(f"{seed} {n}"), noise, transfer) for n in range(size)]
    running = {rank.rank: program(rank) for rank in ranks}
    while running:
        before = len(running), sum(rank.now_ns for rank in ranks)
        running = {rank: steps for rank, steps in running.items() if next(steps, "ended") != "ended"}
        assert before != (len(running), sum(rank.now_ns for rank in ranks)), "the program deadlocks"
    return ranks
