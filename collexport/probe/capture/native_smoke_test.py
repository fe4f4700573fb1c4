"""Runs a native build in a process of its own, so that one which would crash a job crashes here first."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers a backend that opens no socket

from collexport.probe.capture.install import ensure_installed
from collexport.probe.capture.native_kernel import NativeKernel
from collexport.probe.capture.state import capture_state
from collexport.protocol.events import END, START, WAIT, Event
from collexport.protocol.ring import BASE_MASK, Ring


def call(size: int) -> None:
    work = dist.all_reduce(torch.ones(size), async_op=True)
    assert work is not None
    dist.Work.wait(work)  # the fake backend has a method of its own


if __name__ == "__main__":
    dist.init_process_group("fake", store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=2)
    ensure_installed(2, "python")
    capture_state.ring = ring = Ring(16)
    for size in range(1, 4):
        if size == 2:
            NativeKernel(Path(sys.argv[1])).install()
        call(size)
    columns = dict(zip(Event._fields, map(list, ring.drain()), strict=False))
    capture_state.groups = None
    assert sorted(columns["phase"]) == sorted([START, WAIT, END] * 3), columns
    assert columns["sequence"] == [0, 0, 0, 1, 1, 1, 2, 2, 2], columns
    assert columns["description"][-1] > BASE_MASK, "the native kernel has not taken the call"
