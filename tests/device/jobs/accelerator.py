"""What the jobs need of their device, be that a GPU or the stand-in."""

import contextlib
import functools
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
IS_REAL = "ON_STAND_IN" not in os.environ
# No rank has device 0 if there are enough, so that a context there shows.
DEVICE = torch.device("cuda", (RANK + 1) % torch.cuda.device_count())

if IS_REAL:
    # NCCL lets two ranks share a GPU only if it takes them for two hosts.
    os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
else:
    import controls


def init(set_device=True, **options):
    if set_device:
        torch.cuda.set_device(DEVICE)
    options = {"backend": os.environ.get("BACKEND", "nccl"), "device_id": DEVICE} | options
    work(0)
    dist.init_process_group(rank=RANK, world_size=SIZE, **options)


def is_nccl2():
    return "2" in type(dist.group.WORLD._get_backend(DEVICE)).__name__


def work(seconds):
    """Queue that much on the current stream."""
    with torch.cuda.device(DEVICE):
        torch.cuda._sleep(int(seconds * (_cycles_per_second() if IS_REAL else 1e9)))


@functools.cache
def _cycles_per_second(cycles=10**6):
    """By the quickest of some short runs, since the other rank may have the GPU meanwhile."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(200)]
    for event in events:
        torch.cuda._sleep(cycles)
        event.record()
    torch.cuda.synchronize()
    return 1000 * cycles / min(map(torch.cuda.Event.elapsed_time, events, events[1:]))


@contextlib.contextmanager
def queued_at_once():
    """The current stream begins none of it until all is queued. On a GPU, the host gets half a second."""
    work(0.5) if IS_REAL else controls.shut()
    yield
    IS_REAL or controls.switch("is_shut", False)


def fail():
    """Queue a kernel that causes a sticky error."""
    torch._assert_async(torch.zeros((), device=DEVICE))


def graph_of(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph


def tensor():
    return torch.ones(256, device=DEVICE)


def until(condition):
    while not condition():
        time.sleep(0.01)


def leave(**result):
    Path(f"result-{RANK}.json").write_text(json.dumps(result))
