"""Simulated jobs for the accuracy benchmark. Their batches go through agents, shards and a hub."""

import functools
import random
from typing import NamedTuple

from benchmarks.scores import Baselines, Outcome, predicted
from tests.simulation import faults, shapes
from tests.simulation.served import Served
from tests.simulation.watching import Played

SHAPES = [*shapes.SHAPES, functools.partial(shapes.pipelined, microbatches=4), shapes.three_dimensions]
FAULTS = ["gc", *faults.DOINGS, "slow node", "slow stage", "two culprits", "rotating gc", "slow link"]
SHARED_FAULTS = ["noisy", "stumbling", "alike in waste", "slow loaders", "mostly slow"]
STEPS = 40
FIRST_FAULTY_STEP = 10


class Load(NamedTuple):
    """How much of the job the hub's analysis can take."""

    allowed_share: float | None = None
    sizes: tuple = ()
    stretch: int = 1  # it is watched this many times as long


USUAL = Load()
SLICES = Load(0.25, (8, 16), stretch=5)


class _Job:
    """Most are small, since a large one takes minutes; but every 120th has 4,096 ranks."""

    def __init__(self, number, load):
        self.chance = chance = random.Random(number)
        sizes = [2**power for power in range(3, 12)]
        self.size = 4096 if number % 120 == 119 else chance.choices(sizes, [size**-1.2 for size in sizes])[0]
        self.size = chance.choice(load.sizes) if load.sizes else self.size
        self.shape = chance.choice(
            SHAPES if self.size <= 512 else [shapes.ddp, shapes.tensor_and_data_parallel]
        )
        self.step_seconds = chance.uniform(0.5, 1.0) * (1 if self.size <= 512 else 2)
        loser, gap = chance.randrange(self.size), chance.randrange(10**9)
        self.drops = chance.random() < 0.2
        self.how = {
            "size": self.size,
            "seed": number,
            "noise": chance.uniform(0.01, 0.06),
            "unknown_ends": chance.choice([0, 0.01]),
            "allowed_share": load.allowed_share,
        }
        if self.drops:  # one rank loses five calls in each hundred
            self.how["keep"] = lambda rank, event: rank != loser or (event.call + gap) % 100 >= 5

    def watch(self, fault, steps=STEPS, **how):
        return Served(self._program(fault, steps), **self.how, **how)

    def play(self, fault, steps, **how):
        return Played(self._program(fault, steps), self.size, self.how["seed"], self.how["noise"], **how)

    def _program(self, fault, steps):
        return self.shape(fault, steps * self.step_seconds, scale=10 * self.step_seconds)

    def __str__(self):
        name = getattr(self.shape, "func", self.shape).__name__
        return f"{name} of {self.size} ranks{', with drops' * self.drops}"


def faulty(number, load=USUAL):
    job, name, baselines = _Job(number, load), FAULTS[number % len(FAULTS)], Baselines()
    fault, expected, how = _plan(name, job)
    began = FIRST_FAULTY_STEP * job.step_seconds * (name == "slow link" or job.chance.random() < 0.5)

    def note(collective):
        calls = collective.calls
        if collective.operation.name != "SEND":
            baselines.note({rank: call.start_ns for rank, call in calls.items()}, {})
        baselines.waited.update(
            {rank: call.end_ns - call.start_ns for rank, call in calls.items() if call.end_ns}
        )

    late = {
        key: (lambda members, age, f=f: f(members, age) if age > began else 0.001) for key, f in how.items()
    }
    steps = load.stretch * STEPS + FIRST_FAULTY_STEP
    watched = job.watch(faults.during(lambda age: age >= began, fault), steps, on_collective=note, **late)
    steps = 90 if job.size <= 64 else 30
    slow, cured = job.play(fault, steps, **how), job.play(faults.nothing, steps)
    findings, first = watched.last.findings, watched.seconds_with_finding()[:1]
    return Outcome(
        name,
        str(job),
        expected,
        watched.ever_found(),
        {(f.kind, f.ranks, f.cause) for f in findings},
        watched.seconds,
        watched.last.state,
        first[0] - began if first else None,
        predicted(watched.last.to_dict(), expected),
        cured.gain_over(slow),
        baselines,
    )


def healthy(number, load=USUAL):
    job = _Job(number, load)
    watched = job.watch(faults.nothing, load.stretch * STEPS)
    last = watched.last
    return Outcome(
        "none",
        str(job),
        set(),
        watched.ever_found(),
        set(),
        watched.seconds,
        last.state,
        None,
        last.lost_fraction,
    )


def shared(number):
    """In these jobs many ranks are late, in turn or together. Their steps take up to 16 s."""
    chance, name = random.Random(number), SHARED_FAULTS[number % len(SHARED_FAULTS)]
    size, step_seconds = chance.choice([2, 4, 4, 8, 16]), 2 ** chance.uniform(-2, 4)
    shape, seconds = chance.choice(shapes.SHAPES[:4]), chance.uniform(0.3, 1) * step_seconds
    cause, most = chance.choice(["data_loading", "checkpoint"]), tuple(range(max(1, size // 4), size))
    fault = {
        "noisy": faults.varies(seconds / 4),
        "stumbling": faults.stumbles(seconds, chance.uniform(0.02, 0.2)),
        "alike in waste": faults.varies(seconds, cause, sigma=0.2),
        "slow loaders": faults.prefetches(
            lambda rank: 2 * (step_seconds + seconds) * rank.random.uniform(0.9, 1.1)
        ),
        "mostly slow": faults.spends(cause, seconds, *most),
    }[name]
    slow, cured = (
        shape(f, max(45, STEPS * step_seconds), scale=10 * step_seconds) for f in (fault, faults.nothing)
    )
    watched, has_culprits = Served(slow, size, seed=number), name == "mostly slow"
    expected = {("straggler", most, cause)} if has_culprits else set()
    # Any of them may get a `rotating` finding, which names no rank.
    return Outcome(
        name,
        f"{shape.__name__} of {size} ranks, with steps of {step_seconds:.1f} s",
        expected,
        {found for found in watched.ever_found() if found[1]},
        {(f.kind, f.ranks, f.cause) for f in watched.last.findings if f.ranks},
        watched.seconds,
        watched.last.state,
        next(iter(watched.seconds_with_finding()), None),
        predicted(watched.last.to_dict(), expected),
        Played(cured, size).gain_over(watched) * has_culprits,
    )


def _plan(name, job):
    """The fault, its right findings, and how it changes the network."""
    chance, size = job.chance, job.size
    (culprit, second), seconds = chance.sample(range(size), 2), chance.uniform(0.2, 0.7) * job.step_seconds
    if name == "slow stage":
        job.shape, stage = SHAPES[-2], chance.randrange(4)
        ranks = tuple(range(stage * size // 4, (stage + 1) * size // 4))
        return faults.slows(1 + 2 * seconds / job.step_seconds, *ranks), {("straggler", ranks, "blocked")}, {}
    if name in ("slow node", "two culprits", "rotating gc", "slow link"):
        job.shape = chance.choice(shapes.SHAPES[: 4 if size <= 512 else 1])
    if name == "slow node":
        ranks = tuple(range(first := culprit - culprit % (width := min(8, size // 4)), first + width))
        return faults.spends("compute", seconds, *ranks), {("straggler", ranks, "compute")}, {}
    if name == "two culprits":
        fault = faults.both(
            faults.spends("data_loading", seconds, culprit), faults.collects(second, 4 * seconds, 3)
        )
        return fault, {("straggler", (culprit,), "data_loading"), ("straggler", (second,), "gc")}, {}
    if name == "rotating gc":
        turns = [chance.randrange(size) for _ in range(4 * STEPS)]
        return (
            lambda rank, step: turns[step % len(turns)] == rank.rank and rank.collect(seconds),
            {("rotating", (), "gc")},
            {},
        )
    if name == "slow link":
        return (
            faults.nothing,
            {("slow_transfer", (), "unknown")},
            {"transfer": lambda members, age: seconds / 2},
        )
    every = chance.choice([1, 3])
    return faults.spends(name, seconds * every, culprit, every=every), {("straggler", (culprit,), name)}, {}
