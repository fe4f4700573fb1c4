"""The faults that the demo can plant."""

import gc
import itertools
import os
import random
import socket
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch.utils.data import DataLoader, IterableDataset

import collexport
from collexport.demo.scenarios import FAULTY_RANK, RANKS

FAULTY_STEP = 20
EPOCH_STEPS = 25
# A slowdown is measured against the steps before it, which must have lasted some seconds.
FAST_STEPS = 150
SO_MAX_PACING_RATE = 47  # from <asm-generic/socket.h>


class Fault:
    """The base class, which does nothing. Each rank has one instance, and calls it once in each step.

    Where a fault has a size, it delays the faulty rank by about `seconds` in each step.
    """

    def __init__(self, rank: int, faulty_rank: int = FAULTY_RANK, seconds: float = 0.04) -> None:
        self.rank = rank
        self.is_faulty = rank == faulty_rank
        self.seconds = seconds
        self.set_up()

    def set_up(self) -> None:
        pass

    def log_step(self, step: int) -> None:
        pass

    def step_without_fault(self) -> None:
        """Runs in place of `log_step` while the fault is switched off."""

    def metrics(self, step: int) -> list[float] | list[int]:
        """Returns the values that this rank adds to the step's all-reduce."""
        return [0.5, 0.25]


class KeepsAGraph(Fault):
    """Nobody calls the collector. It runs by itself, and each full run must follow all edges of the graph."""

    def set_up(self) -> None:
        self.graph: list[list[object]] = [[] for _ in range(30_000 * self.is_faulty)]
        shuffled = random.Random(0).sample(self.graph, len(self.graph))
        for number, node in enumerate(self.graph):
            node += shuffled[number : number + 400]
        self.history: deque[list[list[int]]] = deque(maxlen=40)

    def log_step(self, step: int) -> None:
        if self.is_faulty:
            self.history.append([[step] for _ in range(int(200_000 * self.seconds))])


class CollectsInTurn(Fault):
    def log_step(self, step: int) -> None:
        if step % (2 * RANKS) == 2 * self.rank:
            gc.collect()


class _Shards(IterableDataset[int]):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __iter__(self) -> Iterator[int]:
        while True:
            time.sleep(self.seconds)
            yield 0


class ReadsSlowly(Fault):
    batches: Iterator[object]

    def set_up(self) -> None:
        self.batches = iter(DataLoader(_Shards(self.seconds * self.is_faulty)))

    def log_step(self, step: int) -> None:
        next(self.batches)


class AllReadSlowly(ReadsSlowly):
    def set_up(self) -> None:
        self.batches = iter(DataLoader(_Shards(self.seconds)))


class _IndexedShards(IterableDataset[int]):
    """Each worker that starts must first read an index, which takes `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __iter__(self) -> Iterator[int]:
        time.sleep(self.seconds)
        yield from range(EPOCH_STEPS)


class RestartsWorkers(ReadsSlowly):
    def set_up(self) -> None:
        loader = DataLoader(_IndexedShards(EPOCH_STEPS * self.seconds), num_workers=1)
        self.batches = (batch for _ in itertools.count() for batch in loader)


class LogsToASlowingServer(Fault):
    def log_step(self, step: int) -> None:
        if step >= FAST_STEPS:
            time.sleep(self.seconds)


class Uploads(Fault):
    def log_step(self, step: int) -> None:
        if self.is_faulty and step % 4 == 0:
            self.upload_metrics()

    def upload_metrics(self) -> None:
        time.sleep(4 * self.seconds)


class Checkpoints(Fault):
    def log_step(self, step: int) -> None:
        until = time.monotonic() + 10 * self.seconds
        while self.is_faulty and step % 10 == 0 and time.monotonic() < until:
            with tempfile.TemporaryFile() as file:
                torch.save([torch.ones(2000) for _ in range(100)], file)


class Recompiles(Fault):
    def set_up(self) -> None:
        if self.is_faulty:
            torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**6
            self.pool = torch.compile(lambda x, label: x.sum() + len(label), backend="eager")
            self.pool(torch.ones(4), "")
        self.owed = 0.0

    def log_step(self, step: int) -> None:
        self.owed += self.seconds * self.is_faulty
        while self.owed > 0:
            began = time.monotonic()
            self.pool(torch.ones(4), f"batch of {began}")
            self.owed -= time.monotonic() - began


class Computes(Fault):
    def log_step(self, step: int) -> None:
        if self.is_faulty:
            self.compute_statistics(self.seconds)

    def compute_statistics(self, seconds: float) -> None:
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            torch.ones(64, 64).matmul(torch.ones(64, 64))


class HasUnevenBatches(Computes):
    def log_step(self, step: int) -> None:
        self.compute_statistics(self.seconds * (random.Random(step).randrange(RANKS) == self.rank))


class SharesTheGil(Fault):
    """In some steps a thread runs Python code, and the training thread needs the GIL after each operator."""

    def set_up(self) -> None:
        self.busy = threading.Event()
        threading.Thread(target=self.summarise, name="summariser", daemon=True).start()

    def log_step(self, step: int) -> None:
        self.busy.clear()
        if self.is_faulty and step % max(1, round(0.1 / self.seconds)) == 0:
            self.busy.set()

    def summarise(self) -> None:
        while self.busy.wait():
            sum(range(10_000))

    def step_without_fault(self) -> None:
        self.busy.clear()


class HasTooManyThreads(Fault):
    """All ranks do the same small operations, which one rank splits among more threads than cores."""

    def set_up(self) -> None:
        self.numbers = torch.ones(2**21, dtype=torch.int8)

    def log_step(self, step: int) -> None:
        self.scale(threads=32 * (os.cpu_count() or 1) if self.is_faulty else 1)

    def step_without_fault(self) -> None:
        self.scale(threads=1)

    def scale(self, threads: int) -> None:
        torch.set_num_threads(threads)
        for _ in range(round(1000 * self.seconds)):
            self.numbers.add_(1)
        torch.set_num_threads(1)


class LosesBandwidth(Fault):
    """After a while Linux paces all that the faulty rank sends, so that 100 kB take `seconds`."""

    is_slow = False

    def log_step(self, step: int) -> None:
        if self.is_faulty and step >= FAULTY_STEP and not self.is_slow:
            self.is_slow = True
            for fd in map(int, os.listdir("/proc/self/fd")):
                with suppress(OSError):  # The descriptor is not a socket.
                    link = socket.socket(fileno=fd)
                    try:
                        link.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, int(100_000 / self.seconds))
                    finally:
                        link.detach()


class UploadsForEver(Fault):
    def log_step(self, step: int) -> None:
        if self.is_faulty and step == FAULTY_STEP:
            self.upload_metrics()

    def upload_metrics(self) -> None:
        while not collexport.status().findings:  # The demo must end, so the upload ends with the verdict.
            time.sleep(1.5)


class SumsIntegers(Fault):
    """One rank sends integers of the floats' size, so gloo adds up their bits and reports no error."""

    def metrics(self, step: int) -> list[float] | list[int]:
        return [1, 0] if self.is_faulty and step == FAULTY_STEP else super().metrics(step)
