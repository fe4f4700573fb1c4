"""A job of one of the shapes in shapes_on_device.py, in which one rank has faults.

A fault is on while a file of its name exists, and from the start if it is among the arguments.
"""

import argparse
import ctypes
import gc
import itertools
import os
import time
from collections import deque

import accelerator
import shapes_on_device as shapes
import torch
import torch.distributed as dist
from accelerator import RANK, SIZE

import collexport

PAUSE_SECONDS = 0.08
SLOWNESS = 1.6
WARM_UP_STEPS = 12  # DDP synchronises the device in its first ten
FAULTS = ["slow", "gc", "sleep", "loader", "link", "stuck_kernel", "stuck_host", "device_error"]
pause_until = 0.0


def lengthen(phase, info):
    """So that a collection takes as long on any machine. Like any other, it keeps the GIL."""
    if phase == "start" and (left := pause_until - time.monotonic()) > 0:
        ctypes.PyDLL(None).usleep(int(left * 1e6))


def collect():
    global pause_until
    pause_until = time.monotonic() + PAUSE_SECONDS
    gc.collect()


class SlowFiles(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield time.sleep(PAUSE_SECONDS) or 0


def plant(faults, loader):
    """Before a step."""
    shapes.slowness = SLOWNESS if "slow" in faults else 1.0
    shapes.hang_once = "stuck_kernel" in faults
    if "gc" in faults:
        collect()
    if "sleep" in faults:
        time.sleep(PAUSE_SECONDS)
    if "loader" in faults:
        next(loader)
    if "link" in faults:
        accelerator.controls.set_transfer(0.1)
    if "stuck_host" in faults:
        time.sleep(3600)
    if "device_error" in faults:
        accelerator.fail()


def replayed(step, is_culprit):
    """Returns the step as a replay. A kernel's time is fixed at capture, so each fault has a graph."""
    graphs = {}
    for fault in ["stuck_kernel", "slow", None]:
        plant([fault] * is_culprit, loader=None)
        graphs[fault] = accelerator.graph_of(step)
    # NCCL wants all ranks to replay graphs of the same capture.
    return lambda faults: graphs[next(filter(faults.__contains__, graphs), None)].replay()


def train(options):
    step, ends = getattr(shapes, options.shape)(accelerator.tensor()), deque()
    loader, is_culprit = iter(torch.utils.data.DataLoader(SlowFiles())), options.culprit == RANK
    for _ in range(WARM_UP_STEPS if options.shape == "ddp" else 2):
        step()
    run = replayed(step, is_culprit) if options.graph else lambda faults: step()
    gc.freeze()
    gc.callbacks.append(lengthen)
    with open(f"steps-{RANK}", "a", buffering=1) as steps:
        for number in itertools.count():
            faults = {*filter(os.path.exists, FAULTS), *options.faults} if number > 2 else set()
            plant(faults if is_culprit else (), loader)
            run(faults)
            print(time.monotonic(), file=steps)
            ends.append(torch.cuda.current_stream().record_event())
            if len(ends) > options.ahead:
                ends.popleft().synchronize()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("shape")
    parser.add_argument("faults", nargs="*")
    parser.add_argument("--culprit", type=int, default=SIZE // 2)
    parser.add_argument(
        "--ahead", type=int, default=0, help="steps that the host may queue beyond the device's"
    )
    parser.add_argument("--graph", action="store_true", help="replay each step from a CUDA graph")
    parser.add_argument("--own-stream", action="store_true", help="compute on another than the default one")
    options = parser.parse_args()
    collexport.enable()
    accelerator.init()
    dist.all_reduce(accelerator.tensor())
    # A backward pass is captured only if its parameters were made on another stream than the default one.
    with torch.cuda.stream(torch.cuda.Stream() if options.own_stream or options.graph else None):
        train(options)


main()
