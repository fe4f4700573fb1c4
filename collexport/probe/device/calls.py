"""A call on the timed device: on which streams its start, its wait and its end are marked."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic_ns
from typing import Any, NamedTuple, Protocol

import torch

from collexport.events import (
    ASIDE,
    BLOCKING,
    DEVICE,
    END,
    FAILED,
    LEAD_SHIFT,
    OPEN_ENDED,
    START,
    UNTIMED,
    WAIT,
)
from collexport.probe.call import Call
from collexport.probe.descriptions import Layout
from collexport.probe.device.marks import NO_MARK
from collexport.probe.device.timer import timer
from collexport.probe.groups import GroupCounter
from collexport.probe.log import contained, error_text
from collexport.probe.statuses import courier, on_end
from collexport.probe.tap import tap
from collexport.probe.torch_internals import backward_pass

BATCH = "batch"  # the channel of calls that are launched together


class Listener(Protocol):
    """Finds the stream that a backend switches to. Only C++ can."""

    def begin(self) -> None: ...
    def end(self) -> int | None: ...


listeners: list[Callable[[Any], Listener]] = []  # the native kernel's, if it is loaded
batches: dict[int, list["DeviceCall"]] = {}  # by the id of a group, while that is coalescing
_callers: set[int] = set()  # the first two streams that calls have come from


class Route(NamedTuple):
    flags: int
    stream: torch.Stream  # the caller's
    channel: Hashable  # calls of one channel and group run on the same stream of the backend


def route_of(
    layout: Layout, counter: GroupCounter, payload: list[torch.Tensor], flags: int, peer: int
) -> Route | None:
    """None for a call that is timed on the host."""
    # A barrier's tensor is only a token, and may lie on any device.
    if not flags & UNTIMED or not timer.covers(payload[0].device, may_choose=not layout.is_barrier):
        return None
    stream, flags = current_stream(), flags & ~UNTIMED | DEVICE
    if len(_callers) < 2 and stream.stream_id not in _callers:
        _callers.add(stream.stream_id)
        tap.on_change()
    channel: Hashable = (layout.op_type, peer)
    if counter.group_id in batches:
        channel, flags = BATCH, flags & ~BLOCKING
    if not flags & BLOCKING:
        flags |= 0 if counter.streams.get(channel) else OPEN_ENDED
    elif (main := main_stream()) is not None and stream.stream_id != main.stream_id:
        flags ^= BLOCKING | ASIDE
    return Route(flags, stream, channel)


def current_stream() -> torch.Stream:
    assert timer.device is not None
    return torch.accelerator.current_stream(timer.device.index)


def main_stream() -> torch.Stream | None:
    """Where a job that uses several streams computes."""
    return timer.default_stream if len(_callers) > 1 else None


@contextmanager
def learning_stream(counter: GroupCounter, channel: Hashable) -> Iterator[None]:
    """Once for each channel: listening makes a Work keep the thread's state, and what that refers to."""
    listener = None
    if listeners and channel not in counter.streams:
        with contained("device timing"):
            counter.streams[channel], caller = None, current_stream()
            (listener := listeners[0](timer.marks)).begin()
    try:
        yield
    finally:
        if listener is not None and (found := listener.end()) is not None:
            counter.streams[channel] = _beside(caller, found)
            tap.on_change()


def _beside(stream: torch.Stream, id: int) -> torch.Stream:
    return torch.Stream(stream_id=id, device_index=stream.device_index, device_type=stream.device_type)


class DeviceCall(Call):
    __slots__ = ("_error", "backward", "route", "was_waited_for")

    def __init__(self, route: Route, *arguments: Any) -> None:
        super().__init__(None, *arguments)
        self.route = route
        self.backward = backward_pass()
        self.was_waited_for = False
        self._error: str | None = None

    def before_wait(self) -> None:
        if not self.was_waited_for:
            self.was_waited_for = True
            self._mark(WAIT, current_stream())

    def end(self, flags: int = 0, error: BaseException | None = None) -> None:
        """With no mark: the call has raised, or we have lost sight of it."""
        self._error = None if error is None else error_text(error)
        self.end_on(None, flags | (UNTIMED if error is None else FAILED))

    def end_on(self, stream: torch.Stream | None, flags: int = 0) -> None:
        if self.open:
            self.open = False
            if self._started is not None and on_end.handles:
                timer.on_end[self._fields[0]] = self._tell
            self._mark(END, stream, flags)

    def _record(self, phase: int, flags: int = 0) -> int:
        return self._mark(START, self.route.stream)

    def _mark(self, phase: int, stream: torch.Stream | None, flags: int = 0) -> int:
        now_ns = monotonic_ns()  # first, since the device cannot be there before this
        mark = NO_MARK if stream is None else timer.marks.record(stream)
        timer.writer.put(
            phase, now_ns, self.flags | flags | mark << LEAD_SHIFT, backward_pass(), *self._fields
        )
        return now_ns

    def _tell(self, end: tuple[int, int | None] | None) -> None:
        if end is None:
            courier.dropped += 1
        else:
            self._tell_hooks(*end, self._error)


def mark_launch(calls: Sequence[DeviceCall], has_work: bool) -> None:
    """The backend has queued them. With no Work, that was on the caller's stream."""
    for call in calls:
        if has_work:
            if stream := call.described.counter.streams.get(call.route.channel):
                call.end_on(stream)
        elif call.flags & (BLOCKING | ASIDE) or call.route.channel == BATCH:
            call.end_on(call.route.stream)
            # After the END, which must not queue behind a main stream that hangs.
            if call.flags & ASIDE:
                call._mark(WAIT, timer.default_stream)
        else:
            call.end()
