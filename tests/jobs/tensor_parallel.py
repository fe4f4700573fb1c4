"""Makes about 2,000 calls a second, and computes for the given CPU time between them.

Once there is a file `fault`, rank 1 collects garbage in each step. It ends when there is a file `stop`.
"""

import gc
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import collexport

CALLS_PER_STEP = 100
WORK_NS = int(float(sys.argv[1]) * 1e9)

collexport.enable()
dist.init_process_group("gloo")
# gloo's polling thread would preempt the one that it waits for, and a call would take milliseconds.
for thread in Path("/proc/self/task").iterdir():
    if "loop" in (thread / "comm").read_text():
        os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
rank, stop, ends = dist.get_rank(), torch.zeros(1), []
gc.freeze()
records = [[] for _ in range(500_000)]
while not stop.item():
    activations = torch.ones(1 + len(ends) % 512)  # as sequence lengths vary
    for _ in range(CALLS_PER_STEP - 1):
        due_ns = time.thread_time_ns() + WORK_NS
        while time.thread_time_ns() < due_ns:
            pass
        dist.all_reduce(activations)
    if rank == 1 and os.path.exists("fault"):
        gc.collect()
    stop[0] = os.path.exists("stop")
    dist.all_reduce(stop)
    collexport.step()
    ends.append(time.monotonic())
    if len(ends) == 1:
        Path("running").touch()
Path(f"result-{rank}.json").write_text(json.dumps(ends))
dist.destroy_process_group()
