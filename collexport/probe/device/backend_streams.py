"""Finds the stream on which a backend runs asynchronous calls. Their end events are recorded there."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from collexport.probe.capture.process_groups import GroupCounter
from collexport.probe.capture.state import capture_state
from collexport.probe.device import runtime
from collexport.probe.device.timer import timer
from collexport.probe.log import contained
from collexport.probe.torch_internals import nccl2_backend, nccl2_stream

# The native kernel's StreamFinder, if it is loaded. Only C++ sees the stream of the old NCCL backend.
finder_classes: list[Callable[[Any], Any]] = []


def has_looked(counter: GroupCounter, channel: Hashable) -> bool:
    """A stream that Python could not find is looked for again when C++ is there."""
    return counter.streams.get(channel) is not None or (channel, timer.is_native) in counter.searches


@contextmanager
def finding_stream(group: dist.ProcessGroup, counter: GroupCounter, channel: Hashable) -> Iterator[None]:
    """Launch the call inside this. It looks only once for each channel, since looking has side effects.

    A StreamFinder makes a Work keep the thread's state. Asking nccl2 makes its stream wait for the caller's,
    which it has just done for the call itself.
    """
    backend = finder = None
    if is_new := not has_looked(counter, channel):
        with contained("device timing"):
            counter.searches.add((channel, is_native := timer.is_native))
            if (backend := nccl2_backend(group)) is None and is_native:
                (finder := finder_classes[0](timer.pool)).begin()
    try:
        yield
    finally:
        found = finder.end() if finder else None
    if backend is not None:
        with contained("device timing"), runtime.on_device(timer.index):
            found = nccl2_stream(runtime.torch_library(), backend)
    if found is not None:
        counter.streams[channel] = found
    if is_new:
        capture_state.on_change()
