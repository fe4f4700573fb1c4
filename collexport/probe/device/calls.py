"""A call on the timed device: on which streams its start, its wait and its end are marked."""

from collections.abc import Hashable, Sequence
from time import monotonic_ns
from typing import Any, NamedTuple

import torch

from collexport.probe.capture.call import Call
from collexport.probe.capture.call_metadata import Layout
from collexport.probe.capture.hook_status import courier, on_end
from collexport.probe.capture.process_groups import GroupCounter
from collexport.probe.device.event_pool import NO_MARK
from collexport.probe.device.main_stream import main_stream
from collexport.probe.device.timer import timer
from collexport.probe.log import error_text
from collexport.probe.torch_internals import backward_pass, current_stream
from collexport.protocol.events import (
    BLOCKING,
    DEVICE,
    END,
    FAILED,
    LEAD_SHIFT,
    OPEN_ENDED,
    REPLAY,
    SIDE_STREAM,
    START,
    UNTIMED,
    WAIT,
)

BATCH = "batch"  # the channel of calls that are launched together

batches: dict[int, list["DeviceCall"]] = {}  # by the id of a group, while that is coalescing


class Route(NamedTuple):
    flags: int
    stream: int  # the caller's
    main_stream: int
    channel: Hashable = None  # calls of one channel and group run on the same stream of the backend
    is_asynchronous: bool = False  # else it runs on the caller's stream, whether it has a Work or not


def route_of(
    layout: Layout,
    counter: GroupCounter,
    payload: list[torch.Tensor],
    flags: int,
    peer: int,
    capture_stream: int | None = None,
) -> Route | None:
    """None for a call that is timed on the host. In a graph, the `capture_stream` is the main one."""
    # A barrier's tensor is only a token, and may lie on any device.
    if not flags & UNTIMED or not timer.covers(payload[0].device, may_choose=not layout.is_barrier):
        return None
    stream, flags, is_asynchronous = (
        current_stream(timer.index),
        flags & ~UNTIMED | DEVICE,
        not flags & BLOCKING,
    )
    main = main_stream.note_call(timer.index, stream) if capture_stream is None else capture_stream
    channel: Hashable = (layout.op_type, peer)
    if counter.group_id in batches:
        channel, flags = BATCH, flags & ~BLOCKING
    if is_asynchronous:
        flags |= 0 if capture_stream is None and counter.streams.get(channel) else OPEN_ENDED
    elif flags & BLOCKING and stream != main:
        flags ^= BLOCKING | SIDE_STREAM
    return Route(flags, stream, main, channel, is_asynchronous)


class DeviceCall(Call):
    __slots__ = ("_error", "backward", "route", "was_waited_for")

    is_captured = False

    def __init__(self, route: Route, *arguments: Any) -> None:
        super().__init__(None, *arguments)
        self.route = route
        self.backward = backward_pass()
        self.was_waited_for = False
        self._error: str | None = None

    def before_wait(self) -> None:
        if not self.was_waited_for:
            self.was_waited_for = True
            self._mark(WAIT, current_stream(timer.index))

    def end(self, flags: int = 0, error: BaseException | None = None) -> None:
        """With no mark: the call has raised, or we have lost sight of it."""
        self._error = None if error is None else error_text(error)
        self.end_on(None, flags | (UNTIMED if error is None else FAILED))

    def end_on(self, stream: int | None, flags: int = 0) -> None:
        if self.open:
            self.open = False
            if self._started is not None and on_end.handles:
                timer.on_end[self._fields[0]] = self._tell
            self._mark(END, stream, flags)

    def _record(self, phase: int, flags: int = 0) -> int:
        return self._mark(START, self.route.stream)

    def _mark(self, phase: int, stream: int | None, flags: int = 0) -> int:
        now_ns = monotonic_ns()  # first, since the device cannot be there before this
        mark = NO_MARK if stream is None else timer.marks.record(stream)
        backward = self.backward if self.flags & REPLAY else backward_pass()
        timer.writer.put(phase, now_ns, self.flags | flags | mark << LEAD_SHIFT, backward, *self._fields)
        return now_ns

    def _tell(self, end: tuple[int, int | None] | None) -> None:
        if end is None:
            courier.dropped += 1
        else:
            self._tell_hooks(*end, self._error)


def mark_launch(calls: Sequence[DeviceCall], has_work: bool) -> bool:
    """The backend has queued them. Returns whether their caller has yet to wait for them."""
    is_asynchronous = has_work and any(call.route.is_asynchronous for call in calls)
    for call in calls:
        route = call.route
        if is_asynchronous:
            # In a graph, a node there would come after the backend's last, and nothing would wait for it.
            if not call.is_captured and (stream := call.described.counter.streams.get(route.channel)):
                call.end_on(stream)
        elif route.is_asynchronous and route.channel != BATCH:
            call.end()  # C++ is coalescing it, out of our sight
        else:
            call.end_on(route.stream)
            # After the END, which must not queue behind a main stream that hangs.
            if call.flags & SIDE_STREAM:
                call._mark(WAIT, route.main_stream)
    return is_asynchronous
