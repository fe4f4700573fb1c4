"""A four-rank job of some shape, with faults that are on while the file `fault` exists.

`planted.py SHAPE [FAULT:CULPRIT:SECONDS ...]` forks its ranks, so that torch is imported only once.
Rank 0 writes the time of each step to `steps`.
"""

import gc
import itertools
import os
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import shapes
import torch
import torch._dynamo
import torch.distributed as dist
from torch.utils.data import DataLoader

import collexport
from collexport.demo import faults

RANKS = 4


class KeepsRecords(faults.Fault):
    def set_up(self):
        self.history = deque(maxlen=40)

    def log_step(self, step):
        if self.is_faulty:
            self.history.append(records := [{} for _ in range(int(600_000 * self.seconds))])
            for record in records:
                record["batch"] = records


class ReadsInWorkers(faults.ReadsSlowly):
    """The worker reads ahead, so it must be slower than a whole step to hold anything up."""

    def set_up(self):
        seconds = (shapes.ACCELERATOR_SECONDS + 0.02 + self.seconds) * self.is_faulty
        self.batches = iter(DataLoader(faults._Shards(seconds), num_workers=int(self.is_faulty)))


class AllReadInWorkers(faults.Fault):
    """Storage is equally slow for all ranks, whose two workers each deliver a batch in every `seconds`."""

    def set_up(self):
        self.batches = iter(DataLoader(faults._Shards(2 * self.seconds), num_workers=2))

    def log_step(self, step):
        next(self.batches)


class OthersReadInWorkers(ReadsInWorkers):
    """Only the given rank has the data on its own disk."""

    def set_up(self):
        self.is_faulty = not self.is_faulty
        super().set_up()


class SharesItsCore(faults.Computes):
    """All ranks compute alike, and the culprit has a core to itself, until other processes want that too."""

    WORK_SECONDS = 0.005

    def set_up(self):
        self.burners, cores = [], sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[-1:] if self.is_faulty else cores[:-1] or cores)

    def log_step(self, step):
        while self.is_faulty and len(self.burners) < self.seconds / self.WORK_SECONDS:
            self.burners.append(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
        self.compute_statistics(self.WORK_SECONDS)

    def step_without_fault(self):
        while self.burners:
            self.burners.pop().kill()
        self.compute_statistics(self.WORK_SECONDS)


class SlowsItsLayers(faults.Fault):
    def log_step(self, step):
        if self.is_faulty:
            shapes.Layer.slowness = 1 + self.seconds / shapes.ACCELERATOR_SECONDS

    def step_without_fault(self):
        shapes.Layer.slowness = 1.0


class CollectsInStep(faults.Fault):
    def log_step(self, step):
        if step % 4 == 0:
            gc.collect()


class Collects(faults.Fault):
    def log_step(self, step):
        if self.is_faulty:
            gc.collect()


class Sleeps(faults.Fault):
    def log_step(self, step):
        time.sleep(self.seconds * self.is_faulty)


class WarmsUpEvaluatesAndSaves(faults.Fault):
    def log_step(self, step):
        time.sleep(0.4 * (self.is_faulty and step < 6))
        for _ in range(20 * (step == 40)):
            time.sleep(0.15 if self.is_faulty else 0.02)
            dist.all_reduce(torch.ones(1))
        if self.is_faulty and step == 70:
            faults.Checkpoints(self.rank, self.rank, 0.3).log_step(0)


def plant(description, rank):
    name, culprit, seconds = description.split(":")
    return (globals().get(name) or getattr(faults, name))(rank, int(culprit), float(seconds))


def main(shape, *descriptions):
    rank = next((rank for rank in range(1, RANKS) if os.fork() == 0), 0)
    collexport.enable()
    if os.environ.get("RECORD_CALLS"):
        calls = open(f"calls-{rank}", "w", buffering=1)  # noqa: SIM115
        collexport.hooks.register_collective_end_hook(
            lambda s: print(
                s.pg_name, s.sequence_number, s.operation, s.fingerprint.timestamp, s.duration, file=calls
            )
        )
    dist.init_process_group("gloo", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    step, planted = getattr(shapes, shape)(), [plant(description, rank) for description in descriptions]
    dist.barrier()
    with open("steps", "a", buffering=1) as times:
        for number in itertools.count():
            if rank == 0:
                print(time.monotonic(), file=times)
            step()
            is_on = Path("fault").exists()
            for fault in planted:
                fault.log_step(number) if is_on else fault.step_without_fault()


if __name__ == "__main__":
    main(*sys.argv[1:])
