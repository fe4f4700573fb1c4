"""Tells the native kernel how to record a kind of call. A call without a plan goes to the Python kernel."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from collexport.probe.capture.call_metadata import CallInfo
from collexport.probe.capture.callbacks import on_end, on_start
from collexport.probe.capture.native_hooks import NativeHooks
from collexport.probe.capture.operator_layout import Arguments, OperatorLayout, are_dense, tensors
from collexport.probe.capture.process_groups import GroupCounter
from collexport.probe.capture.sequence_numbers import ALL_MESSAGES, COLLECTIVES, ChannelKey
from collexport.probe.capture.state import capture_state, info_for
from collexport.probe.device import backend_streams, waits
from collexport.probe.device.calls import BATCH, DeviceLaunch, launch_of
from collexport.probe.device.timer import timer
from collexport.probe.torch_internals import library_of, unbox_group, untraced
from collexport.protocol.events import BLOCKING, NO_PEER, OPEN_ENDED, SIDE_STREAM, UNTIMED

# The kernel hands out a Work of its own in place of these backends', which add no methods to Work.
_PLAIN_BACKENDS = ("gloo", "mpi", "fake")
_PLAIN_DEVICE_BACKEND = "nccl"


@dataclass
class Plan:
    """What all calls of one kind share. native/plan.h reads these fields. Each `Any` is a C++ object."""

    numbers: Any
    channel: ChannelKey  # without the tag
    channel_for_hooks: ChannelKey
    has_tags: bool
    flags: int
    operation: int
    group: int
    description: int
    context: tuple[CallInfo, DeviceLaunch | None]  # the kernel gives it back with hooks' events and batches
    # With neither a ring nor hooks, the calls are only counted.
    ring: Any = None
    start_hooks: Any = None
    end_hooks: Any = None
    shapes: Any = None  # None if shapes may differ between ranks
    # These are for calls that are timed on a device.
    pool: Any = None
    backend_stream: int | None = None  # if it is known
    main_stream: int | None = None
    is_batched: bool = False


class Planner:
    def __init__(self, native: Any, hooks: NativeHooks) -> None:
        self.is_wanted = True  # if False, the Python kernel takes all calls
        self._native = native
        self._hooks = hooks
        self._group_refs = weakref.WeakKeyDictionary[GroupCounter, weakref.ref[Any]]()

    def kernel(self, layout: OperatorLayout) -> Callable[..., None]:
        @untraced
        def planner(keyset: Any, *args: Any, **kwargs: Any) -> None:
            try:
                info = self.is_wanted and not capture_state.graph and info_for(layout, keyset, args)
                if info and (plan := self._plan(layout, info, args)):
                    # The kernel identifies a group by its address, which a later group may reuse.
                    group = weakref.ref(unbox_group(args[layout.group]), self._native.clear_plans)
                    self._group_refs.setdefault(info.counter, group)
                    self._native.answer(plan)
            except Exception:
                capture_state.give_up()

        return planner

    def _plan(self, layout: OperatorLayout, info: CallInfo, args: Arguments) -> Plan | None:
        native, payload, ring = self._native, tensors(args[layout.payload]), capture_state.ring
        if (layout.is_message and info.peer == NO_PEER) or not are_dense(payload):
            return None
        plan = Plan(
            numbers=info.counter.numbers.hand_over(native.SequenceNumbers),
            channel=(layout.operation, info.peer, 0) if layout.is_message else COLLECTIVES,
            channel_for_hooks=ALL_MESSAGES if layout.is_message else COLLECTIVES,
            has_tags=layout.tag is not None and not info.flags & UNTIMED,
            flags=info.flags,
            operation=layout.operation,
            group=info.counter.index,
            description=info.metadata.id,
            context=(info, None),
        )
        if not (ring or on_start.handles or on_end.handles):
            return plan
        plan.ring = ring and ring.hand_over(native.Ring)
        plan.start_hooks = self._hooks.queue() if on_start.handles else None
        plan.end_hooks = self._hooks.queue() if on_end.handles else None
        if info.metadata.shapes is not None:
            plan.shapes = capture_state.metadata_cache.shape_table(native.ShapeTable)
        if launch := launch_of(layout, info, payload):
            return _on_device(plan, layout, info, launch)
        return plan if info.flags & UNTIMED or info.backend in _PLAIN_BACKENDS else None


def _on_device(plan: Plan, layout: OperatorLayout, info: CallInfo, launch: DeviceLaunch) -> Plan | None:
    if not timer.is_native or library_of(info.backend) != _PLAIN_DEVICE_BACKEND:
        return None
    plan.is_batched = launch.channel == BATCH
    # Python looks for the backend's stream. Without one, only it can end DDP's calls, whose wait is unseen.
    lacks_stream = launch.flags & OPEN_ENDED and not plan.is_batched
    if lacks_stream and not (layout.is_message and backend_streams.has_looked(info.counter, launch.channel)):
        return None
    waits.end_earlier_passes()
    # The kernel checks at each call whether it comes from a side stream.
    plan.flags = launch.flags ^ (SIDE_STREAM | BLOCKING) if launch.flags & SIDE_STREAM else launch.flags
    plan.ring, plan.pool, plan.context = timer.pending.writer, timer.pool, (info, launch)
    plan.backend_stream, plan.main_stream = info.counter.streams.get(launch.channel), launch.main_stream
    return plan
