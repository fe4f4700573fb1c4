"""One rank of the demo's job. torchrun starts it with a scenario's name and a file for the report."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import collexport
from collexport.demo.scenarios import SCENARIOS

ACCELERATOR_SECONDS = 0.05  # sleeping stands in for a GPU, so that the ranks fit on any laptop
MIN_SECONDS = 8
MAX_SECONDS = 60


def main(scenario: str, result: str) -> None:
    collexport.enable(job=f"demo-{scenario}", disabled=False, linger_seconds=0)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    fault = SCENARIOS[scenario].fault(rank)

    began, step, done = time.monotonic(), 0, torch.zeros(1)
    while not done.item():
        inputs = torch.randn(16, 32)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        time.sleep(ACCELERATOR_SECONDS)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        fault.log_step(step)
        step += 1

        report, elapsed = collexport.status(), time.monotonic() - began
        has_verdict = report.state == ("degraded" if SCENARIOS[scenario].answer else "healthy")
        done.fill_(elapsed > MAX_SECONDS or (elapsed > MIN_SECONDS and has_verdict))
        dist.broadcast(done, src=0)

    if rank == 0:
        Path(result).write_text(json.dumps(report.to_dict()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
