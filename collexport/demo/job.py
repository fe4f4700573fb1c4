"""One rank of the demo's job, which torchrun starts."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import collexport
from collexport.demo import faults
from collexport.demo.scenarios import SCENARIOS

ACCELERATOR_SECONDS = 0.05  # Sleeping stands in for a GPU, so that the ranks fit on any laptop.
HANG_AFTER_SECONDS = 5
MAX_SECONDS = 60
WARM_UP_STEPS = 5


def main(scenario: str, result: str, min_seconds: float, every: int) -> None:
    """Writes the report and the mean step time to `result`. With `every`, collections are planned."""
    collexport.enable(
        job=f"demo-{scenario}", disabled=False, hang_after_seconds=HANG_AFTER_SECONDS, linger_seconds=0
    )
    verdicts: list[collexport.Report] = []
    collexport.on_finding(lambda finding: verdicts.append(collexport.status()))
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    fault = getattr(faults, SCENARIOS[scenario].fault)(rank, seconds=SCENARIOS[scenario].seconds)
    if every:
        collexport.planned_gc(every)

    began, step, done = time.monotonic(), 0, torch.zeros(1)
    while not done.item():
        inputs = torch.randn(16, 32)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        time.sleep(ACCELERATOR_SECONDS)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        fault.log_step(step)
        metrics = fault.metrics(step)
        dtype = torch.int32 if isinstance(metrics[0], int) else torch.float32
        dist.all_reduce(torch.tensor(metrics, dtype=dtype))
        step += 1
        if step == WARM_UP_STEPS:
            began = time.monotonic()

        report, elapsed = collexport.status(), time.monotonic() - began
        report = report if report.findings or not verdicts else verdicts[0]
        has_verdict = bool(report.findings) if SCENARIOS[scenario].expected else report.state == "healthy"
        if every:  # We measure whole intervals, so that the mean has its true share of collections.
            has_verdict = step > WARM_UP_STEPS and (step - WARM_UP_STEPS) % every == 0
        done.fill_(elapsed > MAX_SECONDS or (elapsed > min_seconds and has_verdict))
        dist.broadcast(done, src=0)

    if rank == 0:
        Path(result).write_text(json.dumps([report.to_dict(), elapsed / (step - WARM_UP_STEPS)]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4]))
