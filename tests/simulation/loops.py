"""Whole training loops, with an optimizer. Each part of a step is a fault as in faults.py."""

from collexport.protocol.events import Operation
from tests.simulation.faults import DOINGS, WAITS_FOR_WORKERS
from tests.simulation.ranks import Doing, steps

MODEL = 1


def training(*parts, seconds=60, step_seconds=0.1, length=lambda rank, step: 1, gathers=False):
    """`length` scales a step's input and work. It shows in the calls only with `gathers`.

    A part may be a generator, which makes calls of its own.
    """

    @steps(seconds)
    def program(rank, step):
        for part in parts:
            if hasattr(calls := part(rank, step), "send"):
                yield from calls
        scale = length(rank, step)
        rank.work(
            0.3 * step_seconds * scale, Doing(model_input=None if gathers else (MODEL, int(4096 * scale)))
        )
        if gathers:
            yield from rank.collective(Operation.ALLGATHER, nbytes=int(4096 * scale))
        yield from rank.ddp_backward(0.6 * step_seconds * scale, buckets=2)
        rank.work(0.1 * step_seconds)
        rank.step_optimizer()

    return program


def all_spend(cause, seconds, every=1):
    """`seconds` may be a function of the job's age."""

    def part(rank, step):
        now = seconds(rank.seconds) if callable(seconds) else seconds
        if now and step % every == every - 1:
            rank.collect(now) if cause == "gc" else rank.work(now, DOINGS[cause])

    return part


def starts_workers(seconds, every):
    def part(rank, step):
        if step % every == 0:
            rank.worker_starts.append(rank.now_ns + 1)
            rank.work(seconds, WAITS_FOR_WORKERS)

    return part


def evaluates(seconds, every, loading_share=0.2, batches=5):
    def part(rank, step):
        for _ in range(batches * (step % every == every - 1)):
            rank.work(loading_share * seconds / batches, DOINGS["data_loading"])
            rank.work((1 - loading_share) * seconds / batches)
            yield from rank.collective(nbytes=8)

    return part


def starts_up(seconds, steps=3):
    return lambda rank, step: step < steps and rank.work(seconds, DOINGS["compiling"])


def varying(sigma):
    """Each rank's batches have random lengths."""
    return lambda rank, step: rank.random.lognormvariate(0, sigma)
