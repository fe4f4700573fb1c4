"""One case of benchmarks/device.py, on one rank. Calls are in CPU time, and steps in the wall's."""

import math
import os
import statistics
import sys
import time

import accelerator
import torch
import torch.distributed as dist

import collexport

CALLS, REPEATS = 200, int(sys.argv[1])
STEP_CALLS = 100


def call_microseconds(is_async):
    with accelerator.queued_at_once():
        began_ns = time.thread_time_ns()
        for _ in range(CALLS):
            if work := dist.all_reduce(data, async_op=is_async):
                work.wait()
        took_ns = time.thread_time_ns() - began_ns
    torch.cuda.synchronize()
    time.sleep(0.2)  # a thousand calls a second
    return took_ns / CALLS / 1000


def step():
    for _ in range(STEP_CALLS):
        accelerator.work(0.001)
        dist.all_reduce(data)


def overlapping():
    """Takes 10 ms, or 20 if an event behind the first kernel holds up the second."""
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        accelerator.work(0.01)
        dist.all_reduce(data)
    accelerator.work(0.01)
    torch.cuda.current_stream().wait_stream(side)


def milliseconds(function):
    began = time.monotonic()
    function()
    torch.cuda.synchronize()
    return 1000 * (time.monotonic() - began)


def transformer_milliseconds():
    if not accelerator.IS_REAL:
        return math.nan
    import transformer

    train = transformer.training(transformer.ddp, layers=12, width=1024, tokens=16384)

    def ten_steps():
        for _ in range(10):
            train()

    ten_steps()
    torch.cuda.synchronize()
    return median(milliseconds, ten_steps) / 10


def median(measure, argument):
    return statistics.median(measure(argument) for _ in range(REPEATS))


def other_threads_ns():
    return time.process_time_ns() - time.thread_time_ns()


collexport.enable()
accelerator.init()
data, side = accelerator.tensor(), torch.cuda.Stream()
accelerator.IS_REAL or accelerator.controls.set_transfer(0)
step()
accelerator.until(lambda: os.environ.get("COLLEXPORT_DISABLED") or collexport.status().ranks)
before_ns = other_threads_ns()
accelerator.leave(
    step=median(milliseconds, step),
    background=(other_threads_ns() - before_ns) / (REPEATS * STEP_CALLS) / 1000,
    synchronous=median(call_microseconds, False),
    asynchronous=median(call_microseconds, True),
    overlap=median(milliseconds, overlapping),
    replay=median(milliseconds, accelerator.graph_of(overlapping).replay),
    transformer=transformer_milliseconds(),
    machine=f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, torch {torch.__version__}",
)
dist.destroy_process_group()
