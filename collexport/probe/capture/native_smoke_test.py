"""Runs a native build in a process of its own, so that one which would crash a job crashes here first."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers a backend that opens no socket

from collexport.probe.capture.native_kernel import NativeKernel
from collexport.probe.capture.process_groups import GroupRegistry
from collexport.probe.capture.state import capture_state
from collexport.protocol.events import END, START, WAIT
from collexport.protocol.ring import Ring

if __name__ == "__main__":
    dist.init_process_group("fake", store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=2)
    kernel, ring = NativeKernel(Path(sys.argv[1])), Ring(16)
    kernel.install()
    kernel.share(ring)
    capture_state.groups, capture_state.ring = GroupRegistry(2, kernel.new_count), ring
    for _round in range(2):
        work = dist.all_reduce(torch.ones(4), async_op=True)
        assert work is not None
        work.wait()
    phases, *_, sequences = map(list, ring.drain())
    capture_state.groups = None
    assert (sorted(phases), sequences) == (sorted([START, WAIT, END] * 2), [0, 0, 0, 1, 1, 1]), phases
