"""What the jobs need of their device: the test device, or with TEST_DEVICE=cuda a GPU under NCCL."""

import contextlib
import functools
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
IS_REAL = os.environ.get("TEST_DEVICE") == "cuda"

if IS_REAL:
    DEVICE, BACKEND = torch.device("cuda", RANK % torch.cuda.device_count()), "nccl"
    # NCCL lets two ranks share a GPU only if it takes them for two hosts.
    os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
else:
    from sim_device import native

    DEVICE, BACKEND = torch.device("sim", 1), "simccl"


def init(set_device=True, **options):
    if set_device:
        torch.accelerator.set_device_index(DEVICE.index)
    dist.init_process_group(BACKEND, rank=RANK, world_size=int(os.environ["WORLD_SIZE"]), **options)
    work(0)


def work(seconds):
    """Queue that much on the current stream."""
    with torch.accelerator.device_index(DEVICE.index):
        torch.cuda._sleep(int(seconds * _cycles_per_second())) if IS_REAL else native.work(seconds)


@functools.cache
def _cycles_per_second(cycles=10**6):
    """By the quickest of some short runs, since the other rank may have the GPU meanwhile."""
    events = [torch.Event(DEVICE, enable_timing=True) for _ in range(50)]
    for event in events:
        torch.cuda._sleep(cycles)
        event.record()
    torch.accelerator.synchronize()
    return 1000 * cycles / min(map(torch.Event.elapsed_time, events, events[1:]))


@contextlib.contextmanager
def queued_at_once():
    """The current stream begins none of it until all is queued. On a GPU, the host gets half a second."""
    work(0.5) if IS_REAL else native.shut()
    yield
    IS_REAL or native.open()


def timing_records():
    """Only the test device counts them. On a GPU, one too many makes the capture of a graph fail."""
    return 0 if IS_REAL else native.books()["timing_records"]


@contextlib.contextmanager
def capturing():
    if IS_REAL:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            yield
    else:
        native.capture(True)
        yield
        native.capture(False)


def tensor():
    return torch.ones(256, device=DEVICE)


def leave(**result):
    Path(f"result-{RANK}.json").write_text(json.dumps(result))
