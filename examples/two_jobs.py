"""A runtime that runs two pipelines on overlapping groups of one world.

    torchrun --nproc-per-node 4 examples/two_jobs.py

Each job numbers its ranks its own way. collexport reports global ranks, under the groups' names.
"""

import argparse
import time

import torch
import torch.distributed as dist

import collexport

# For each job, the global rank of each of its stages.
PLACEMENTS = {"encoder": [0, 1, 2], "decoder": [3, 2, 1]}
MICROBATCHES = 2
MAX_DIMENSIONS = 4


class Job:
    def __init__(self, name: str, placement: list[int]) -> None:
        self.placement = placement
        self.group = dist.new_group(placement)  # on all ranks, members or not
        collexport.name_group(self.group, name)
        self.stage = placement.index(dist.get_rank()) if dist.get_rank() in placement else None
        # Nobody waits for these, but gloo gives up a send whose Work is freed before it is done.
        self._sending: list[dist.Work] = []

    def send(self, tensor: torch.Tensor, stage: int, tag: int) -> None:
        """The shape goes first, so that the receiver can make room."""
        shape = torch.tensor([*tensor.shape, *[-1] * (MAX_DIMENSIONS - tensor.dim())])
        for part, part_tag in [(shape, 2 * tag), (tensor, 2 * tag + 1)]:
            self._sending.append(dist.isend(part, self.placement[stage], self.group, part_tag))

    def receive(self, stage: int, tag: int) -> torch.Tensor:
        shape = torch.empty(MAX_DIMENSIONS, dtype=torch.long)
        dist.recv(shape, self.placement[stage], self.group, 2 * tag)
        tensor = torch.empty(shape[shape >= 0].tolist())
        dist.recv(tensor, self.placement[stage], self.group, 2 * tag + 1)
        return tensor

    def step(self, number: int) -> float:
        """Each stage adds one. Returns the mean of what leaves the last."""
        total = torch.zeros(1)
        for tag in range(MICROBATCHES):
            x = (
                torch.zeros(1 + (number + tag) % 7, 8)
                if self.stage == 0
                else self.receive(self.stage - 1, tag)
            )
            # Stands for the stage's layers. The first has twice as many, since its rank serves one job only.
            # They must outweigh the calls, of which the ranks that serve both make more.
            time.sleep(0.04 if self.stage == 0 else 0.02)
            if self.stage + 1 < len(self.placement):
                self.send(x + 1, self.stage + 1, tag)
            else:
                total += (x + 1).mean() / MICROBATCHES
        dist.all_reduce(total, group=self.group)
        self._sending.clear()  # every receiver has joined the all-reduce, so it has all that we sent
        return total.item()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps

    collexport.enable()
    dist.init_process_group("gloo")
    jobs = {name: Job(name, placement) for name, placement in PLACEMENTS.items()}
    for number in range(steps):
        results = {name: job.step(number) for name, job in jobs.items() if job.stage is not None}
    print(f"rank {dist.get_rank()}: {results}, findings: {len(collexport.status().findings)}\n", end="")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
