"""Simulated jobs, for testing the analysis in milliseconds.

A program is a generator function of a `Rank`. It uses `yield from` wherever it may have to wait.
"""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timezone

from collexport.analysis.analyzer import Analyzer, Presence
from collexport.events import (
    BLOCKING,
    END,
    NO_BACKWARD,
    NO_PEER,
    SECOND_NS,
    START,
    UNTIMED,
    WAIT,
    Batch,
    Event,
    Group,
    JobInfo,
    Operation,
    Pause,
    Source,
)

BOOT_NS = 1000 * SECOND_NS
TRANSFER_NS = 1_000_000
BATCH_NS = SECOND_NS // 2


@dataclass
class Handle:
    key: tuple
    size: int
    start: Event


@dataclass
class Rank:
    rank: int
    size: int
    arrivals: dict
    random: random.Random
    noise: float
    now_ns: int = BOOT_NS
    backward: int = NO_BACKWARD
    flags: int = 0
    events: list = field(default_factory=list)
    handles: list = field(default_factory=list)
    pauses: list = field(default_factory=list)
    groups: dict = field(default_factory=dict)
    counts: Counter = field(default_factory=Counter)

    @property
    def seconds(self):
        return (self.now_ns - BOOT_NS) / SECOND_NS

    def work(self, seconds):
        self.now_ns += int(seconds * SECOND_NS * (1 + self.random.uniform(0, self.noise)))

    def collect(self, seconds, where="train.py:88 in log_step"):
        start_ns = self.now_ns
        self.work(seconds)
        self.pauses.append(Pause(start_ns, self.now_ns, 2, where))

    def issue(self, operation=Operation.ALLREDUCE, ranks=None, peer=NO_PEER, nbytes=4096, flags=0):
        ranks = ranks and tuple(ranks)
        group = self.groups.setdefault(
            ranks, Group(len(self.groups), str(ranks), "other" if ranks else "world", ranks)
        )
        channel, size = (ranks,), len(ranks or range(self.size))
        if peer != NO_PEER:
            channel, size = (
                ((self.rank, peer) if operation == Operation.SEND else (peer, self.rank), "message"),
                2,
            )
        sequence = self.counts[channel]
        self.counts[channel] += 1
        self.now_ns += 20_000
        fields = (
            len(self.handles),
            operation,
            group.index_on_rank,
            0,
            nbytes,
            peer,
            0,
            sequence,
            0,
            0,
            len(self.pauses),
        )
        start = Event(START, self.now_ns, flags | self.flags, self.backward, *fields)
        self.events.append(start)
        self.handles.append(handle := Handle((channel, sequence), size, start))
        self.arrivals[handle.key].append(self.now_ns)
        return handle

    def wait(self, handle, in_sight=True):
        if in_sight:
            self.events.append(handle.start._replace(phase=WAIT, time_ns=self.now_ns, backward=self.backward))
        while len(self.arrivals[handle.key]) < handle.size:
            yield
        self.now_ns = max(self.now_ns, max(self.arrivals[handle.key]) + TRANSFER_NS)

    def collective(self, operation=Operation.ALLREDUCE, ranks=None, nbytes=4096):
        yield from self.wait(self.issue(operation, ranks, nbytes=nbytes, flags=BLOCKING), in_sight=False)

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

    def all_events(self):
        ends = []
        for handle in self.handles:
            start, arrivals = handle.start, self.arrivals[handle.key]
            if start.flags & UNTIMED:
                ends.append(start._replace(phase=END))
            elif len(arrivals) == handle.size:
                end_ns = max(arrivals) + TRANSFER_NS
                # Stamping an end needs the GIL, so a pause that has just begun delays it.
                held = (p.end_ns for p in self.pauses[start.gc2 :] if p.start_ns <= end_ns < p.end_ns)
                ends.append(start._replace(phase=END, time_ns=next(held, end_ns)))
        return sorted(self.events + ends, key=lambda event: (event.time_ns, event.call, event.phase))


def steps(seconds):
    """Turns `step(rank, number)` into a program that runs for about this long on every rank."""

    def program_of(step):
        stops = {}

        def program(rank):
            for number in itertools.count():
                if stops.setdefault(number, rank.seconds > seconds):
                    return
                yield from step(rank, number)

        return program

    return program_of


def play(program, size=4, seed=0, noise=0.02):
    arrivals = defaultdict(list)
    ranks = [Rank(rank, size, arrivals, random.Random(f"{seed} {rank}"), noise) for rank in range(size)]
    running = {rank.rank: program(rank) for rank in ranks}
    while running:
        before = len(running), sum(len(rank.handles) for rank in ranks)
        running = {rank: steps for rank, steps in running.items() if next(steps, "ended") != "ended"}
        assert before != (len(running), sum(len(rank.handles) for rank in ranks)), "the program deadlocks"
    return ranks


def batches(rank, job, until_ns, keep=None, clock_ns=0, starved=0.0):
    """A rank's batches, one for each BATCH_NS. `keep(rank, event)` says which events are not dropped."""
    source = Source(
        rank.rank, f"member-{rank.rank}", f"node-{rank.rank // 2}", "host", 100 + rank.rank, "", "python"
    )
    events, pauses, dropped = defaultdict(list), defaultdict(list), 0
    position = 0
    for event in rank.all_events():
        events[(event.time_ns - BOOT_NS) // BATCH_NS].append(event)
    for pause in rank.pauses:
        pauses[(pause.start_ns - BOOT_NS) // BATCH_NS].append(pause)
    for number in range((until_ns - BOOT_NS) // BATCH_NS + 1):
        kept = [
            e._replace(time_ns=e.time_ns + clock_ns) for e in events[number] if not keep or keep(rank.rank, e)
        ]
        dropped += len(events[number]) - len(kept)
        yield Batch(
            job=job,
            source=source,
            until_ns=BOOT_NS + (number + 1) * BATCH_NS + clock_ns,
            position=position,
            columns=list(zip(*kept, strict=True)) or [() for _ in Event._fields],
            groups=list(rank.groups.values()),
            pauses=[
                p._replace(start_ns=p.start_ns + clock_ns, end_ns=p.end_ns + clock_ns) for p in pauses[number]
            ],
            dropped=dropped,
            gc_collections=[0, 0, 0],
            gc_pause_ns=[0, 0, 0],
            run_queue_ns=int(starved * number * BATCH_NS),
        )
        position += len(kept)


def job_info(size=4, window=60.0, name="sim", launch="launch"):
    return JobInfo(
        name,
        launch,
        attempt=0,
        world_size=size,
        window_seconds=window,
        min_lost_fraction=0.05,
        hang_after_seconds=60,
    )


class Watched:
    """A simulated job, analysed as the hub would: `reports[i]` is the report after `i / 2` seconds."""

    def __init__(self, program, size=4, window=60.0, seed=0, noise=0.02, silent=(), idle_seconds=0, **how):
        ranks = play(program, size, seed, noise)
        self.seconds = max(rank.seconds for rank in ranks)
        self.analyzer = Analyzer(job_info(size, window), "run")
        until_ns = max(rank.now_ns for rank in ranks) + idle_seconds * SECOND_NS
        heard = [rank for rank in ranks if rank.rank not in silent]
        self.reports, self.collectives = [], []
        for each in zip(*(batches(rank, self.analyzer.job, until_ns, **how) for rank in heard), strict=True):
            for batch in each:
                self.analyzer.add(batch)
            self.collectives += self.analyzer.pace.advance(each[0].until_ns)
            now = datetime.fromtimestamp(each[0].until_ns / SECOND_NS, timezone.utc)
            self.reports.append(
                self.analyzer.report(Presence(each[0].until_ns, now, [rank.rank for rank in heard]))
            )
        self.last = self.reports[-1]

    def ever_found(self):
        return {(f.kind, f.ranks, f.cause) for report in self.reports for f in report.findings}

    def seconds_with_finding(self):
        return [(i + 1) / 2 for i, report in enumerate(self.reports) if report.findings]
