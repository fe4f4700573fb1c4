"""The faults of simulated jobs. Each is a function of a rank and the number of its step."""

from tests.simulation.ranks import Doing

DOINGS = {
    "data_loading": Doing("asleep", "data_loading", "train.py:31 in epoch"),
    "checkpoint": Doing("cpu", "checkpoint", "train.py:70 in save"),
    "compiling": Doing("cpu", "compiling", "train.py:35 in forward"),
    "cpu_starved": Doing("run_queue"),
    "gil_contention": Doing("gil", holder="summariser"),
    "blocked": Doing("asleep", where="train.py:60 in upload"),
    "compute": Doing("cpu", where="train.py:50 in histogram"),
}


def nothing(rank, step):
    pass


def collects(culprit=2, seconds=0.25, every=5, until=1e9):
    def fault(rank, step):
        if rank.rank == culprit and step % every == 0 and rank.seconds < until:
            rank.collect(seconds)

    return fault


def spends(cause, seconds, *culprits, every=1):
    culprits = set(culprits)

    def fault(rank, step):
        if rank.rank in culprits and step % every == 0:
            rank.collect(seconds) if cause == "gc" else rank.work(seconds, DOINGS[cause])

    return fault


def sleeps(seconds, *culprits):
    return spends("blocked", seconds, *culprits)


def slows(factor, *culprits):
    return lambda rank, step: setattr(rank, "stall", (factor - 1) * (rank.rank in culprits))


def both(*faults):
    return lambda rank, step: [fault(rank, step) for fault in faults]


def during(is_on, fault):
    """`is_on` is a function of the job's age in seconds."""
    return lambda rank, step: is_on(rank.seconds) and fault(rank, step)
