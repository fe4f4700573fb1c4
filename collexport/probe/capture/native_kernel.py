"""Loads the C++ kernel, and answers its questions. It leaves to the Python kernel what gets no answer."""

import importlib.util
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from collexport.native.compiler import MODULE
from collexport.probe import torch_internals
from collexport.probe.capture import call_metadata, python_kernel
from collexport.probe.capture.call_metadata import Layout
from collexport.probe.capture.hook_status import on_end, on_start
from collexport.probe.capture.process_groups import GroupCounter
from collexport.probe.capture.state import plan_for, tap
from collexport.probe.device import backend_streams, calls, runtime
from collexport.probe.device.event_pool import Marks
from collexport.probe.device.timer import timer
from collexport.probe.torch_internals import META, library_of, unbox_group, untraced
from collexport.protocol.events import BLOCKING, OPEN_ENDED, SIDE_STREAM, UNTIMED
from collexport.protocol.ring import RECORDS_AT, Ring

# The kernel hands out a Work of its own in place of these backends', which have nothing to add to Work.
_PLAIN_BACKENDS = ("gloo", "mpi", "fake")
_PLAIN_DEVICE_BACKEND = "nccl"
# As in `Runtime` in marks.h.
_RUNTIME = (
    *("EventCreateWithFlags", "EventRecord", "EventQuery", "EventElapsedTime", "StreamIsCapturing"),
    *("GetLastError", "aoti_torch_get_current_cuda_stream"),
)


class NativeKernel:
    """Raises ImportError if the library cannot be loaded."""

    def __init__(self, library: Path) -> None:
        spec: Any = importlib.util.spec_from_file_location(MODULE, library)
        self._native: Any = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._native)
        self.new_count: Callable[[], Any] = self._native.Count
        self.is_wanted = True  # else it passes all calls on
        self._deaths = weakref.WeakKeyDictionary[GroupCounter, weakref.ref[Any]]()

    def install(self) -> None:
        for name, operator, layout in python_kernel.operators():
            bare, _, overload = name.partition(".")
            places = (layout.group, layout.payload, layout.reduce_op, layout.has_free_shapes)
            self._native.install(f"c10d::{bare}", overload, *places)
            torch_internals.register("collexport_plan", name, self._planner(layout))
            torch_internals.register("collexport_python", name, python_kernel.kernel(operator, layout))
        timer.new_marks = self._new_marks
        backend_streams.listeners[:] = [self._native.Listener]
        timer.share = self.share
        call_metadata.on_expiry[:] = [self._native.expire]
        tap.on_change = on_start.on_change = on_end.on_change = self._renew
        self._renew()

    def share(self, ring: Ring) -> None:
        """From now on Python writes through the C++ too, since that does not wait for the GIL."""
        ring.writer = self._native.Queue(ring.memory, RECORDS_AT, ring.capacity)

    def _new_marks(self, device: int, size: int, is_timed: bool) -> Marks:
        marks: Marks = self._native.Marks(device, size, is_timed, list(map(runtime.address, _RUNTIME)))
        return marks

    def _renew(self) -> None:
        self._native.forget()
        self._native.switch(tap.groups is not None and not tap.broken)

    def _planner(self, layout: Layout) -> Callable[..., None]:
        @untraced
        def planner(keyset: Any, *args: Any, **kwargs: Any) -> None:
            try:
                if not (keyset.has(META) or self._answer(layout, keyset, args)):
                    python_kernel.watch_waits()
            except Exception:
                tap.give_up()

        return planner

    def _answer(self, layout: Layout, keyset: Any, args: tuple[Any, ...]) -> bool:
        if on_start.handles or on_end.handles or tap.graph or not self.is_wanted:
            return False
        if (plan := plan_for(layout, keyset, args)) is None:
            return False
        counter, count, ring, described, payload, flags, peer, tag = plan
        if count is None or not call_metadata.are_dense(payload):
            return False
        if described and not (flags & UNTIMED or described.backend in _PLAIN_BACKENDS):
            return False
        queue, streams = ring and ring.writer, None
        if described and (route := calls.route_of(layout, counter, payload, flags, peer)):
            is_plain = library_of(described.backend) == _PLAIN_DEVICE_BACKEND
            if not is_plain or route.flags & OPEN_ENDED or route.channel == calls.BATCH:
                return False
            # Which stream a call comes from, and so whether it is aside, the kernel sees each time.
            queue, flags = timer.writer, route.flags & ~SIDE_STREAM | flags & BLOCKING
            streams = (counter.streams.get(route.channel), route.main_stream)
        # The kernel knows a group by its address, which another may get.
        self._deaths.setdefault(counter, weakref.ref(unbox_group(args[layout.group]), self._native.forget))
        counts = (count, counter.all_messages if layout.is_message else None)
        known = (described.description.id, described.nbytes) if described else (0, 0)
        self._native.answer(*counts, queue, flags, layout.operation, counter.index, *known, peer, tag)
        if streams is not None:
            self._native.answer_on_device(timer.marks, *streams)
        return True
