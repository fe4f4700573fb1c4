"""Registers the test device `sim` and its backend `simccl`. SIM_LIBRARY is the build of tests/device/sim."""

import functools
import importlib.util
import os
import types
import uuid
from contextlib import nullcontext

import torch
import torch.distributed as dist

from collexport.probe import native_kernel

torch.utils.rename_privateuse1_backend("sim")
_spec = importlib.util.spec_from_file_location("sim_native", os.environ["SIM_LIBRARY"])
native = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(native)


def uuid_of(rank):
    return str(uuid.UUID(int=rank + 1))


def _backend(store, rank, size, timeout):
    file = store.compare_set("file", "", os.path.abspath(f"meetings-{uuid.uuid4()}")).decode()
    return native.backend(file, rank, size)


module = types.ModuleType("torch.sim")
vars(module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: None,
    device_count=lambda: 2,
    current_device=torch.accelerator.current_device_index,
    set_device=torch.accelerator.set_device_index,
    current_stream=torch.accelerator.current_stream,
    synchronize=torch.accelerator.synchronize,
    stream=lambda stream: stream or nullcontext(),
    Stream=functools.partial(torch.Stream, "sim"),
    Event=functools.partial(torch.Event, "sim"),
    get_device_properties=lambda index: types.SimpleNamespace(uuid=uuid_of(dist.get_rank())),
)
torch._register_device_module("sim", module)
dist.Backend.register_backend("simccl", _backend, devices=["sim"])
# Like NCCL's, its Work has nothing that Python could miss.
native_kernel.PLAIN_DEVICE_BACKENDS.add("simccl")
