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
WAITS_FOR_WORKERS = DOINGS["data_loading"]._replace(waits_for_queue=True)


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


def prefetches(batch_seconds, workers=2, depth=2, is_data_loader=True):
    """Each step takes a batch from a loader whose workers need `batch_seconds(rank)` for each."""
    ready = {}  # for each rank, when its batches are ready

    def fault(rank, step):
        times = ready[rank.rank] = ready[rank.rank] if step else []
        while len(times) <= step + workers * depth:
            idle_since = times[-workers] if len(times) >= workers else 0
            times.append((begin := max(idle_since, rank.seconds)) + batch_seconds(rank))
            if is_data_loader:
                rank.tasks[(len(times) - 1) % workers] += [begin, times[-1]]
        rank.work(max(0, times[step] - rank.seconds) / (1 + rank.noise / 2), WAITS_FOR_WORKERS)

    return fault


def varies(seconds, cause="compute", sigma=1.0):
    """Each rank takes a random extra time in each step, with a long tail and a median of `seconds`."""
    return lambda rank, step: rank.work(seconds * rank.random.lognormvariate(0, sigma), DOINGS[cause])


def stumbles(seconds, chance, cause="blocked"):
    """Any rank may lose this same time in any step."""
    return lambda rank, step: rank.random.random() < chance and spends(cause, seconds, rank.rank)(rank, step)


def both(*faults):
    return lambda rank, step: [fault(rank, step) for fault in faults]


def during(is_on, fault):
    """`is_on` is a function of the job's age in seconds."""
    return lambda rank, step: is_on(rank.seconds) and fault(rank, step)
