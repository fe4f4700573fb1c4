"""Records CUDA events for the start, the wait and the end of a call, each on the right stream."""

from collections.abc import Hashable, Sequence
from time import monotonic_ns
from typing import Any, NamedTuple

import torch

from collexport.probe.capture.call import TrackedCall
from collexport.probe.capture.call_metadata import CallInfo
from collexport.probe.capture.callbacks import hook_thread, on_end
from collexport.probe.capture.operator_layout import OperatorLayout
from collexport.probe.device.event_pool import NO_EVENT
from collexport.probe.device.main_stream import main_stream
from collexport.probe.device.timer import timer
from collexport.probe.log import error_text
from collexport.probe.torch_internals import backward_pass, current_stream
from collexport.protocol import events
from collexport.protocol.events import BLOCKING, END, FAILED, SIDE_STREAM, START, UNTIMED, WAIT

BATCH = "batch"  # the channel of calls that are launched together

batches: dict[int, list["DeviceCall"]] = {}  # by the id of a group, while that is coalescing


class DeviceLaunch(NamedTuple):
    """The streams on which a call is queued, and its flags there."""

    flags: int
    stream: int  # the caller's
    main_stream: int
    channel: Hashable = None  # calls of one channel and group run on the same stream of the backend
    is_asynchronous: bool = False  # else it runs on the caller's stream, whether it has a Work or not


def launch_of(
    layout: OperatorLayout, info: CallInfo, payload: list[torch.Tensor], capture_stream: int | None = None
) -> DeviceLaunch | None:
    """Returns None for a call that is timed on the host. In a graph, `capture_stream` is the main stream."""
    counter, flags = info.counter, info.flags
    # A barrier's tensor is only a token, and may lie on any device.
    if not flags & UNTIMED or not timer.covers(payload[0].device, may_choose=not layout.is_barrier):
        return None
    stream, is_asynchronous = current_stream(timer.index), not flags & BLOCKING
    flags = flags & ~UNTIMED | events.DEVICE
    main = main_stream.note_call(timer.index, stream) if capture_stream is None else capture_stream
    channel: Hashable = (layout.op_type, info.peer)
    if counter.group_id in batches:
        channel, flags = BATCH, flags & ~BLOCKING
    if is_asynchronous:
        flags |= 0 if capture_stream is None and counter.streams.get(channel) else events.OPEN_ENDED
    elif flags & BLOCKING and stream != main:
        flags ^= BLOCKING | SIDE_STREAM
    return DeviceLaunch(flags, stream, main, channel, is_asynchronous)


class DeviceCall(TrackedCall):
    __slots__ = ("_error", "backward", "launch", "was_waited_for")

    is_captured = False

    def __init__(self, launch: DeviceLaunch, *arguments: Any) -> None:
        super().__init__(None, *arguments)
        self.launch = launch
        self.backward = backward_pass()
        self.was_waited_for = False
        self._error: str | None = None

    def before_wait(self) -> None:
        if not self.was_waited_for:
            self.was_waited_for = True
            self._record_on(WAIT, current_stream(timer.index))

    def end(self, flags: int = 0, error: BaseException | None = None) -> None:
        """Ends the call without a CUDA event, because it has raised or can no longer be tracked."""
        self._error = None if error is None else error_text(error)
        self.end_on(None, flags | (UNTIMED if error is None else FAILED))

    def end_on(self, stream: int | None, flags: int = 0) -> None:
        if self.open:
            self.open = False
            if self._started is not None and on_end.handles:
                timer.on_end[self._fields[0]] = self._on_end_time
                flags |= events.HOOKED
            self._record_on(END, stream, flags)

    def _record(self, phase: int, flags: int = 0) -> int:
        return self._record_on(START, self.launch.stream)

    def _record_on(self, phase: int, stream: int | None, flags: int = 0) -> int:
        now_ns = monotonic_ns()  # first, since the device cannot be there before this
        event_id = NO_EVENT if stream is None else timer.pool.record(stream)
        backward = self.backward if self.flags & events.REPLAY else backward_pass()
        flags |= self.flags | event_id << events.LEAD_SHIFT
        timer.pending.writer.put(phase, now_ns, flags, backward, *self._fields)
        return now_ns

    def _on_end_time(self, time_ns: int | None, duration_ns: int | None) -> None:
        if time_ns is None:
            hook_thread.dropped += 1
        else:
            self._post_end_hook(time_ns, duration_ns, self._error)


def record_launch(calls: Sequence[DeviceCall], has_work: bool) -> bool:
    """Records the ends of calls that the backend has queued. Returns whether a wait is still to come."""
    is_asynchronous = has_work and any(call.launch.is_asynchronous for call in calls)
    for call in calls:
        launch = call.launch
        if is_asynchronous:
            # In a graph, a node there would come after the backend's last, and nothing would wait for it.
            if not call.is_captured and (stream := call.info.counter.streams.get(launch.channel)):
                call.end_on(stream)
        elif launch.is_asynchronous and launch.channel != BATCH:
            call.end()  # C++ is coalescing it, out of our sight
        else:
            call.end_on(launch.stream)
            # After the END, which must not queue behind a main stream that hangs.
            if call.flags & SIDE_STREAM:
                call._record_on(WAIT, launch.main_stream)
    return is_asynchronous
