"""Finds the stream on which a backend runs asynchronous calls. Their ends are marked there."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch.distributed as dist

from collexport.probe.capture.process_groups import GroupCounter
from collexport.probe.capture.state import tap
from collexport.probe.device import runtime
from collexport.probe.device.timer import timer
from collexport.probe.log import contained
from collexport.probe.torch_internals import nccl2_backend, nccl2_stream


class Listener(Protocol):
    """Finds the stream that the old NCCL backend switches to. Only C++ can."""

    def begin(self) -> None: ...
    def end(self) -> int | None: ...


listeners: list[Callable[[Any], Listener]] = []  # the native kernel's, if it is loaded


@contextmanager
def learning_stream(group: dist.ProcessGroup, counter: GroupCounter, channel: Hashable) -> Iterator[None]:
    """Launch the call inside this. It looks once for each channel, since either way has side effects.

    Listening makes a Work keep the thread's state. Asking nccl2 makes its stream wait for the caller's,
    which it has just done for the call itself.
    """
    backend = listener = None
    if channel not in counter.streams:
        with contained("device timing"):
            counter.streams[channel], backend = None, nccl2_backend(group)
            if backend is None and listeners:
                (listener := listeners[0](timer.marks)).begin()
    try:
        yield
    finally:
        found = listener.end() if listener else None
    if backend is not None:
        with contained("device timing"), runtime.on_device(timer.index):
            found = nccl2_stream(runtime.torch_library(), backend)
    if found is not None:
        counter.streams[channel] = found
        tap.on_change()
