"""Simulated training loops for the accuracy benchmark: with a bottleneck, with a slowdown, or healthy."""

import random

from benchmarks.scores import Outcome
from tests.simulation import faults, loops
from tests.simulation.served import Served
from tests.simulation.watching import Played

BOTTLENECKS = ["data_loading", "gc", "checkpoint", "compiling", "cpu_starved", "gil_contention"]
FAULTS = [*BOTTLENECKS, "slow workers", "epoch starts", "sudden slowdown", "creeping slowdown"]
ONSET_SECONDS = 30
CREEP_SECONDS = 60


class _Loop:
    """It starts slowly, evaluates and saves now and then, and its batches may vary in length."""

    def __init__(self, number, longest_step):
        self.chance = chance = random.Random(number)
        self.step_seconds = step = 0.2 * (longest_step / 0.2) ** chance.random()
        self.how = {
            "size": chance.choice([2, 2, 4, 4, 8]),
            "seed": number,
            "noise": chance.uniform(0.01, 0.06),
        }
        self.sigma, self.gathers = chance.choice([0, 0.03, 0.1, 0.3]), chance.random() < 0.3
        evaluate_every, save_every = chance.randrange(20, 150), chance.randrange(30, 200)
        self.parts = [
            loops.starts_up(chance.uniform(0, 10), steps=chance.randrange(1, 4)),
            loops.all_spend("data_loading", chance.uniform(0, 0.03) * step),
            loops.evaluates(chance.uniform(0.02, 0.2) * evaluate_every * step, evaluate_every),
            loops.all_spend("checkpoint", chance.uniform(0.01, 0.07) * save_every * step, save_every),
        ]

    def program(self, *more, seconds, longer=lambda step: 1):
        def length(rank, step):
            # All ranks get batches of about the same length, as when they are grouped by it.
            common = random.Random(f"{self.how['seed']} {step}").lognormvariate(0, self.sigma)
            return longer(step) * common * rank.random.uniform(0.99, 1.01) ** bool(self.sigma)

        options = {"seconds": seconds, "step_seconds": self.step_seconds, "gathers": self.gathers}
        return loops.training(*self.parts, *more, length=length, **options)

    def __str__(self):
        return f"{self.how['size']} ranks, steps of {self.step_seconds:.1f} s that vary by {self.sigma:.0%}"


def healthy(number):
    """A third of these jobs go over to longer sequences."""
    loop = _Loop(number, longest_step=5)
    steps, growth = 200, loop.chance.choice([1, 1, loop.chance.uniform(1.15, 3)])
    switch = loop.chance.randrange(steps // 4, steps // 2)
    seconds = min(steps * loop.step_seconds, 240)
    program = loop.program(seconds=seconds, longer=lambda step: growth if step > switch else 1)
    watched = Served(program, **loop.how)
    last = watched.last
    return Outcome(
        "none", str(loop), set(), watched.ever_found(), set(), watched.seconds, last.state, None, 0
    )


def faulty(number):
    """Each fault makes the steps about 27% longer, which costs a little over 20% of the time."""
    loop, name = _Loop(number, longest_step=1), FAULTS[number % len(FAULTS)]
    loop.parts, loop.sigma = loop.parts[:2], min(loop.sigma, 0.1)
    step, cause = loop.step_seconds, loop.chance.choice(["compute", "blocked"])
    more, every = 0.27 * step, max(1, round(loop.chance.uniform(0, 6) / step))
    reached = ONSET_SECONDS + CREEP_SECONDS * (name == "creeping slowdown")
    expected = ("slowdown", (), cause) if "slowdown" in name else ("bottleneck", (), "data_loading")
    if name in BOTTLENECKS:
        fault, expected = loops.all_spend(name, more * every, every), ("bottleneck", (), name)
    elif name == "slow workers":
        fault = faults.prefetches(
            lambda rank: 2 * (step + more) * rank.random.uniform(0.9, 1.1) * (rank.seconds > reached)
        )
    elif name == "epoch starts":
        fault = loops.starts_workers(more * max(every, 8), max(every, 8))
    else:
        fault = loops.all_spend(cause, lambda age: more * min(1, (age - ONSET_SECONDS) / CREEP_SECONDS))
        fault = fault if name == "creeping slowdown" else loops.all_spend(cause, more)
    if name != "slow workers":
        fault = faults.during(lambda age: age > ONSET_SECONDS, fault)

    watched = Served(loop.program(fault, seconds=reached + 50), **loop.how)
    shorter, longer = (Played(loop.program(fault, seconds=reached + n), **loop.how) for n in (10, 300))
    cured = [Played(loop.program(seconds=reached + n), **loop.how) for n in (10, 300)]
    paces = [(b.seconds - a.seconds) / (b.steps - a.steps) for a, b in (cured, (shorter, longer))]
    findings, first = watched.last.findings, watched.seconds_with_finding()[:1]
    return Outcome(
        name,
        str(loop),
        {expected},
        watched.ever_found(),
        {(f.kind, f.ranks, f.cause) for f in findings},
        watched.seconds,
        watched.last.state,
        first[0] - reached if first else None,
        findings[0].lost_fraction if findings else 0,
        1 - paces[0] / paces[1],
    )
