"""Coalesced calls, as in `batch_isend_irecv`, are launched together, by a method that is no operator."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch.distributed as dist

from collexport.probe.device import waits
from collexport.probe.device.calls import BATCH, batches, learning_stream, mark_launch
from collexport.probe.log import contained
from collexport.probe.torch_internals import watch_coalescing


@functools.cache
def watch() -> None:
    watch_coalescing(_begin, _end)


def _begin(group: dist.ProcessGroup) -> None:
    batches[id(group)] = []


def _end(group: dist.ProcessGroup, launch: Callable[[], Any]) -> Any:
    calls = batches.pop(id(group), [])
    try:
        with learning_stream(calls[0].described.counter, BATCH) if calls else nullcontext():
            work = launch()
    except BaseException as error:
        for call in calls:
            call.end(error=error)
        raise
    with contained("device timing"):
        mark_launch(calls, has_work=work is not None)
        if calls and work is not None:
            waits.follow(calls, work, [])
    return work
