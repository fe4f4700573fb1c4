"""Loads the C++ dispatcher kernel and makes its plans. A call without a plan goes to the Python kernel."""

import importlib.util
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from collexport.native.compiler import MODULE
from collexport.probe import torch_internals
from collexport.probe.capture import call_metadata, python_kernel
from collexport.probe.capture.call_metadata import OperatorLayout
from collexport.probe.capture.callbacks import on_end, on_start
from collexport.probe.capture.process_groups import GroupCounter
from collexport.probe.capture.state import capture_state, plan_for
from collexport.probe.device import backend_streams, calls, runtime
from collexport.probe.device.event_pool import EventPool
from collexport.probe.device.timer import timer
from collexport.probe.torch_internals import META, library_of, unbox_group, untraced
from collexport.protocol.events import BLOCKING, OPEN_ENDED, SIDE_STREAM, UNTIMED
from collexport.protocol.ring import RECORDS_AT, Ring

# The kernel hands out a Work of its own in place of these backends', which add no methods to Work.
_PLAIN_BACKENDS = ("gloo", "mpi", "fake")
_PLAIN_DEVICE_BACKEND = "nccl"
# These are in the order of `Runtime` in event_pool.h.
_RUNTIME = (
    *("EventCreateWithFlags", "EventRecord", "EventQuery", "EventElapsedTime", "StreamIsCapturing"),
    *("GetLastError", "aoti_torch_get_current_cuda_stream"),
)


class NativeKernel:
    """The loaded C++ library. Creating it raises ImportError if the library cannot be loaded."""

    def __init__(self, library: Path) -> None:
        spec: Any = importlib.util.spec_from_file_location(MODULE, library)
        self._native: Any = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._native)
        self.new_count: Callable[[], Any] = self._native.Count
        self.is_wanted = True  # if False, the Python kernel takes all calls
        self._group_refs = weakref.WeakKeyDictionary[GroupCounter, weakref.ref[Any]]()

    def install(self) -> None:
        for name, operator, layout in python_kernel.operators():
            bare, _, overload = name.partition(".")
            positions = (layout.group, layout.payload, layout.reduce_op, layout.has_free_shapes)
            self._native.install(f"c10d::{bare}", overload, *positions)
            torch_internals.register("collexport_plan", name, self._planner(layout))
            torch_internals.register("collexport_python", name, python_kernel.kernel(operator, layout))
        timer.new_pool = self._new_pool
        backend_streams.finder_classes[:] = [self._native.StreamFinder]
        timer.share = self.share
        call_metadata.on_expiry[:] = [self._native.expire]
        capture_state.on_change = on_start.on_change = on_end.on_change = self._invalidate_plans
        self._invalidate_plans()

    def share(self, ring: Ring) -> None:
        """Gives the ring the C++ writer, which Python must use too: its own writer relies on the GIL."""
        ring.writer = self._native.RingWriter(ring.memory, RECORDS_AT, ring.capacity)

    def _new_pool(self, device: int, size: int, has_timestamps: bool) -> EventPool:
        addresses = [runtime.address(name) for name in _RUNTIME]
        pool: EventPool = self._native.EventPool(device, size, has_timestamps, addresses)
        return pool

    def _invalidate_plans(self) -> None:
        self._native.clear_plans()
        self._native.set_enabled(capture_state.groups is not None and not capture_state.broken)

    def _planner(self, layout: OperatorLayout) -> Callable[..., None]:
        @untraced
        def planner(keyset: Any, *args: Any, **kwargs: Any) -> None:
            try:
                if not (keyset.has(META) or self._answer(layout, keyset, args)):
                    python_kernel.watch_waits()
            except Exception:
                capture_state.give_up()

        return planner

    def _answer(self, layout: OperatorLayout, keyset: Any, args: tuple[Any, ...]) -> bool:
        if on_start.handles or on_end.handles or capture_state.graph or not self.is_wanted:
            return False
        if (plan := plan_for(layout, keyset, args)) is None:
            return False
        counter, count, ring, info, payload, flags, peer, tag = plan
        if count is None or not call_metadata.are_dense(payload):
            return False
        if info and not (flags & UNTIMED or info.backend in _PLAIN_BACKENDS):
            return False
        writer, streams = ring and ring.writer, None
        if info and (launch := calls.launch_of(layout, counter, payload, flags, peer)):
            is_plain = library_of(info.backend) == _PLAIN_DEVICE_BACKEND
            if not is_plain or launch.flags & OPEN_ENDED or launch.channel == calls.BATCH:
                return False
            # The kernel checks at each call whether it comes from a side stream.
            writer, flags = timer.pending.writer, launch.flags & ~SIDE_STREAM | flags & BLOCKING
            streams = (counter.streams.get(launch.channel), launch.main_stream)
        # The kernel identifies a group by its address, which a later group may reuse.
        group = unbox_group(args[layout.group])
        self._group_refs.setdefault(counter, weakref.ref(group, self._native.clear_plans))
        counts = (count, counter.all_messages if layout.is_message else None)
        known = (info.metadata.id, info.nbytes) if info else (0, 0)
        self._native.answer(*counts, writer, flags, layout.operation, counter.index, *known, peer, tag)
        if streams is not None:
            self._native.answer_on_device(timer.pool, *streams)
        return True
