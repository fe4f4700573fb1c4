"""The job of docs/getting-started.md: data-parallel training in which rank 2 reads from a slow disk.

torchrun --nproc-per-node 4 examples/getting_started.py [--workers 2]
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import collexport

STEPS = 400
BATCH_SIZE = 4


class Samples(Dataset):
    def __init__(self, on_slow_disk: bool) -> None:
        self.on_slow_disk = on_slow_disk

    def __len__(self) -> int:
        return STEPS * BATCH_SIZE

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.on_slow_disk:
            time.sleep(0.02)
        return torch.randn(32)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=0, help="the data loader's num_workers")
    workers = parser.parse_args().workers

    collexport.enable()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(Samples(on_slow_disk=rank == 2), BATCH_SIZE, num_workers=workers)

    began = time.monotonic()
    for step, inputs in enumerate(loader, start=1):
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        time.sleep(0.08)  # stands for the work of a GPU
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 100 == 0:
            print(f"step {step}: {1000 * (time.monotonic() - began) / 100:.0f} ms per step", flush=True)
            began = time.monotonic()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
