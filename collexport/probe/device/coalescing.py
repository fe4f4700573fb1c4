"""Times coalesced calls, as in `batch_isend_irecv`. A method that is not an operator launches them."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from collexport.probe.device import waits
from collexport.probe.device.backend_streams import finding_stream
from collexport.probe.device.calls import BATCH, DeviceCall, batches, record_launch
from collexport.probe.log import contained
from collexport.probe.torch_patches import watch_coalescing, watch_functional_batches

# With the native kernel, these begin a group's batch there, and end it and return its calls.
native_batches: list[tuple[Callable[[Any], None], Callable[[Any], list[DeviceCall]]]] = []


@functools.cache
def watch() -> None:
    watch_coalescing(_begin, _end)
    watch_functional_batches(_run_functionally)


def _begin(group: dist.ProcessGroup) -> None:
    batches[id(group)] = []
    for begin, _ in native_batches:
        begin(group)


def _take_calls(group: dist.ProcessGroup) -> list[DeviceCall]:
    calls = batches.pop(id(group), [])
    for _, end in native_batches:
        calls += end(group)
    return calls


def _end(group: dist.ProcessGroup, end_coalescing: Callable[[], Any]) -> Any:
    calls = _take_calls(group)
    may_find_stream = any(call.launch.is_asynchronous and not call.is_captured for call in calls)
    try:
        with finding_stream(group, calls[0].info.counter, BATCH) if may_find_stream else nullcontext():
            work = end_coalescing()
    except BaseException as error:
        _fail(calls, error)
        raise
    with contained("device timing"):
        if record_launch(calls, has_work=work is not None):
            waits.track(calls, work, [])
    return work


def _run_functionally(group: dist.ProcessGroup, run: Callable[[], list[torch.Tensor]]) -> list[torch.Tensor]:
    """Compiled code makes and launches its batch in one operator, and waits for the tensors."""
    _begin(group)
    try:
        outputs = run()
    except BaseException as error:
        _fail(_take_calls(group), error)
        raise
    calls = _take_calls(group)
    with contained("device timing"):
        if record_launch(calls, has_work=True):
            waits.track(calls, None, outputs)
    return outputs


def _fail(calls: list[DeviceCall], error: BaseException) -> None:
    for call in calls:
        call.end(error=error)
