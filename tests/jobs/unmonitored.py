"""A job without collexport: `unmonitored.py BACKEND FAULT...`. Rank 2 has the faults.

A fault in STOPS ends the job, and leaves its log. Each one in DELAYS leaves a folder of traces with its name.
"""

import datetime
import gc
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

BACKEND, *FAULTS = sys.argv[1:]
RANK, CULPRIT = int(os.environ["RANK"]), 2
DEVICE = torch.device("cpu") if BACKEND == "gloo" else torch.device("cuda", RANK)
DELAY_SECONDS, WORK_SECONDS, TRACED_STEPS = 0.15, 0.05, 4
STOPS = {
    "sleep": lambda: time.sleep(600),
    "sleep_before_pair": lambda: time.sleep(600),
    "kernel": lambda: torch.cuda._sleep(600 * 10**9),
    "raise": lambda: {}["label"],
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(0),
}
DELAYS = ("none", "blocked", "loader", "all_loaders", "gc")


def wait_for(tensor):
    if tensor.is_cuda:
        tensor[0].item()


def stop(fault):
    pair, _ = dist.new_subgroups(2)
    for step in range(4):
        if step == 3:
            time.sleep(1)  # in which the watchdog notes that the earlier calls have finished
            for group in (pair, None):
                dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3), group)
        for group in (pair, None):
            if (step, RANK) == (3, CULPRIT) and (group is pair) == fault.endswith("pair"):
                STOPS[fault]()
            dist.all_reduce(tensor := torch.ones(256, device=DEVICE), group=group)
            wait_for(tensor)
        print(f"step {step} on rank {RANK}", flush=True)


class Samples:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.ones(64)


def trace(fault):
    own = fault if RANK == CULPRIT or fault == "all_loaders" else "none"
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64, False, DEVICE), init_sync=False)
    batches = iter(DataLoader(Samples(DELAY_SECONDS * ("loader" in own))))
    heap = [[] for _ in range(1_500_000 * (own == "gc"))]
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=TRACED_STEPS)
    os.makedirs(fault, exist_ok=True)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU],
        schedule=schedule,
        on_trace_ready=lambda done: done.export_chrome_trace(f"{fault}/rank{RANK}.json"),
        record_shapes=True,
        with_stack=fault == "gc",
    ) as profiler:
        for _ in range(2 + TRACED_STEPS):
            batch = next(batches).to(DEVICE)
            time.sleep(WORK_SECONDS + DELAY_SECONDS * (own == "blocked"))
            if heap:
                gc.collect()
            model(batch).sum().backward()
            dist.all_reduce(loss := torch.ones(1, device=DEVICE))
            wait_for(loss)
            profiler.step()


if DEVICE.type == "cuda":
    torch.cuda.set_device(DEVICE)
dist.init_process_group(BACKEND, device_id=DEVICE if DEVICE.type == "cuda" else None)
for name in FAULTS:
    (stop if name in STOPS else trace)(name)
dist.destroy_process_group()
