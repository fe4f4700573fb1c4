"""Moves the timing of a GPU to C++: the pool of events, their reader, and the calls in a batch."""

from typing import Any

import torch.distributed as dist

from collexport.probe.device import backend_streams, coalescing, runtime
from collexport.probe.device.calls import DeviceCall
from collexport.probe.device.event_pool import EventPool
from collexport.probe.device.event_reader import EventReader
from collexport.probe.device.main_stream import main_stream
from collexport.probe.device.timer import timer
from collexport.probe.torch_internals import address_of, backward_pass

# These are in the order of `Runtime` in event_pool.h.
_RUNTIME = (
    *("EventCreateWithFlags", "EventRecord", "EventQuery", "EventElapsedTime", "StreamIsCapturing"),
    *("GetLastError", "aoti_torch_get_current_cuda_stream"),
)


class _BatchedCall(DeviceCall):
    """A call that the native kernel has begun. Python sees the launch of its batch, and the wait for that."""

    __slots__ = ("_call",)

    def __init__(self, call: Any) -> None:
        (self.info, launch), stream = call.context()
        self.launch = launch if stream == launch.stream else launch._replace(stream=stream)
        self._call, self.flags, self.backward = call, launch.flags, backward_pass()
        self.open, self.was_waited_for, self._error = True, False, None

    def end_on(self, stream: int | None, flags: int = 0) -> None:
        self.open = False
        self._call.end(flags, stream, self._error)

    def _record_on(self, phase: int, stream: int | None, flags: int = 0) -> int:
        return int(self._call.record(phase, flags, stream))


def install(native: Any) -> None:
    def succeed(pool: EventPool, reader: EventReader) -> tuple[Any, Any]:
        new_pool = native.EventPool(pool, [runtime.address(name) for name in _RUNTIME])
        return new_pool, native.EventReader(reader, new_pool, timer.pending.hand_over(native.Ring))

    def end_batch(group: dist.ProcessGroup) -> list[DeviceCall]:
        return [_BatchedCall(call) for call in native.end_batch(address_of(group))]

    backend_streams.finder_classes[:] = [native.StreamFinder]
    main_stream.on_review = native.show_next_calls
    coalescing.native_batches[:] = [(lambda group: native.begin_batch(address_of(group)), end_batch)]
    timer.writer_of = lambda ring: ring.hand_over(native.Ring)
    timer.in_native = succeed
