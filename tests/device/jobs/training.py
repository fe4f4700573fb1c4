"""`training.py SHAPE FAULT [STEPS_AHEAD]`: the last rank has the fault.

The host queues at most STEPS_AHEAD steps beyond the one that the device is at. With 0 it waits for each.
"""

import gc
import itertools
import os
import sys
import time
from collections import deque

import accelerator
import torch
import torch.distributed as dist
from accelerator import DEVICE, RANK, work

import collexport

STEP_SECONDS, LAYERS = 0.12, 4
PAUSE_SECONDS = 0.08
SIZE = int(os.environ["WORLD_SIZE"])
slowness = 1.0


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, batch):
        work(slowness * STEP_SECONDS / LAYERS / 3)
        return batch.clone()

    @staticmethod
    def backward(context, gradient):
        work(slowness * STEP_SECONDS / LAYERS * 2 / 3)
        return gradient


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(256, device=DEVICE))

    def forward(self, batch):
        return Kernel.apply(batch * self.weight)


def layers():
    return torch.nn.Sequential(*(Layer() for _ in range(LAYERS)))


def sync(data):
    def step():
        work(slowness * STEP_SECONDS)
        dist.all_reduce(data)

    return step


def overlapped(data):
    def step():
        work(slowness * STEP_SECONDS * 2 / 3)
        handle = dist.all_reduce(data, async_op=True)
        work(slowness * STEP_SECONDS / 3)
        handle.wait()

    return step


def ring(data):
    def step():
        work(slowness * STEP_SECONDS)
        send = dist.P2POp(dist.isend, data, (RANK + 1) % SIZE)
        for handle in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, data.clone(), (RANK - 1) % SIZE)]):
            handle.wait()

    return step


def pipeline(data):
    def step():
        for direction in (1, -1):
            for _ in range(LAYERS):
                if 0 <= RANK - direction < SIZE:
                    dist.recv(data, RANK - direction)
                work(slowness * STEP_SECONDS / LAYERS / 2)
                if 0 <= RANK + direction < SIZE:
                    dist.send(data, RANK + direction)

    return step


def ddp(data):
    model = torch.nn.parallel.DistributedDataParallel(layers(), init_sync=False, bucket_cap_mb=0.001)
    return lambda: model(data).sum().backward()


def fsdp(data):
    from torch.distributed.fsdp import fully_shard

    model, mesh = layers(), dist.init_device_mesh(DEVICE.type, (SIZE,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return lambda: model(data).sum().backward()


def lengthen(phase, info):
    """So that a collection takes as long on any machine."""
    while phase == "start" and time.monotonic() < pause_until:
        time.sleep(0.001)


def collect():
    global pause_until
    pause_until = time.monotonic() + PAUSE_SECONDS
    gc.collect()


def main(shape, fault, steps_ahead="0"):
    global slowness
    collexport.enable()
    accelerator.init()
    step, ends = globals()[shape](accelerator.tensor()), deque()
    step()
    gc.freeze()
    gc.callbacks.append(lengthen)
    is_culprit = RANK == SIZE - 1
    slowness = 1.5 if is_culprit and "slow" in fault else 1.0
    with open(f"steps-{RANK}", "a", buffering=1) as steps:
        for number in itertools.count():
            if is_culprit and "pause" in fault:
                collect()
            if is_culprit and "sleep" in fault:
                time.sleep(PAUSE_SECONDS)
            if is_culprit and "stuck" in fault and number == 5:
                work(3600)
            step()
            print(time.monotonic(), file=steps)
            ends.append(torch.accelerator.current_stream().record_event())
            if len(ends) > int(steps_ahead):
                ends.popleft().synchronize()


pause_until = 0.0
if __name__ == "__main__":
    main(*sys.argv[1:])
