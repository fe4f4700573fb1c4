"""One case of benchmarks/device.py, on one rank. Calls are in CPU time, and the step in the wall's."""

import statistics
import threading
import time

import accelerator
import torch
import torch.distributed as dist

import collexport
from collexport.probe.threads import cpu_ns

CALLS, ROUNDS = 200, 9


def background_ns():
    return sum(cpu_ns(thread.native_id) for thread in threading.enumerate() if "collexport" in thread.name)


def microseconds(is_async):
    with accelerator.queued_at_once():
        began_ns = time.thread_time_ns()
        for _ in range(CALLS):
            if work := dist.all_reduce(data, async_op=is_async):
                work.wait()
        took_ns = time.thread_time_ns() - began_ns
    torch.accelerator.synchronize()
    time.sleep(0.2)  # a thousand calls a second
    return took_ns / CALLS / 1000


def step_milliseconds():
    began = time.monotonic()
    for _ in range(20):
        accelerator.work(0.001)
        dist.all_reduce(data)
    torch.accelerator.synchronize()
    return 1000 * (time.monotonic() - began)


collexport.enable()
accelerator.init()
data = accelerator.tensor()
if accelerator.IS_REAL:
    machine = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, NCCL {torch.cuda.nccl.version()}"
else:
    machine = "the test device"
    accelerator.native.set_transfer(0)
while collexport.status().state == "starting" and not collexport.status().ranks:
    time.sleep(0.1)
before_ns = background_ns()
accelerator.leave(
    synchronous=statistics.median(microseconds(False) for _ in range(ROUNDS)),
    asynchronous=statistics.median(microseconds(True) for _ in range(ROUNDS)),
    background=(background_ns() - before_ns) / (2 * ROUNDS * CALLS) / 1000,
    step=statistics.median(step_milliseconds() for _ in range(ROUNDS)),
    machine=f"{machine}, torch {torch.__version__}",
)
dist.destroy_process_group()
