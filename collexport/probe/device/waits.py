"""Records where a stream waits for an asynchronous call. No Work is kept, since each keeps its tensors."""

from collections.abc import Sequence
from contextlib import suppress
from time import monotonic_ns
from typing import Any

import torch
import torch.distributed as dist

from collexport.probe.capture.call import tracking_times
from collexport.probe.device.calls import DeviceCall, batches
from collexport.probe.device.timer import timer
from collexport.probe.log import contained
from collexport.probe.torch_internals import address_of, backward_pass, current_stream, storage_address
from collexport.protocol.events import NO_BACKWARD, UNTIMED

# At most this many Works are tracked whose wait we have not seen, such as DDP's.
MAX_UNWAITED = 256
MAX_OUTPUTS = 4096
# With more calls to one Work, their own CUDA events take long enough to pass for a wait.
MAX_TIMED_TOGETHER = 32

_by_work: dict[int, Sequence[DeviceCall]] = {}  # by its address
# By the address of each output's storage, since functional collectives wait in C++ for those.
_by_storage: dict[int, Sequence[DeviceCall]] = {}
_in_backward: list[DeviceCall] = []  # those with no known end


def track(calls: Sequence[DeviceCall], work: dist.Work | None, outputs: list[torch.Tensor]) -> None:
    """Remembers calls until the job waits for their Work, or for the tensors that they write to."""
    _end_untimed(_by_work.pop(address := id(calls) if work is None else address_of(work), ()))
    _by_work[address], tracking_times[0] = calls, monotonic_ns()
    if len(_by_work) > MAX_UNWAITED:
        with suppress(RuntimeError):  # another thread has changed it
            _end_untimed(_by_work.pop(next(iter(_by_work)), ()))
    _in_backward.extend(call for call in calls if call.open and call.backward != NO_BACKWARD)
    del _in_backward[:-MAX_UNWAITED]
    for output in outputs:
        if output.layout is torch.strided:
            _by_storage.pop(address := storage_address(output), None)  # so that it comes last
            _by_storage[address] = calls
    with suppress(RuntimeError):
        while len(_by_storage) > MAX_OUTPUTS:
            _by_storage.pop(next(iter(_by_storage)), None)


def has_open_calls() -> bool:
    return any(call.open for calls in list(_by_work.values()) for call in calls)


def end_earlier_passes() -> None:
    """DDP waits out of sight when a backward pass ends. So its calls are over once the stream gets here."""
    if _in_backward:
        with suppress(IndexError):
            while _in_backward[0].backward != backward_pass():
                _in_backward.pop(0).end_on(current_stream(timer.index), UNTIMED)


def timed_wait(awaited: Sequence[dist.Work | torch.Tensor], wait: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `wait` between two CUDA events for each call behind the awaited Work or tensors."""
    calls: list[DeviceCall] = []
    if _by_work or _by_storage:
        with contained("device timing"):
            for one in awaited:
                if isinstance(one, dist.Work):
                    calls += _by_work.pop(address_of(one), ())
                else:
                    calls += _by_storage.pop(storage_address(one), ())
            for call in calls:
                call.before_wait()
    try:
        result = wait(*args, **kwargs)
    except BaseException as error:
        for call in calls:
            call.end(error=error)
        raise
    for call in calls:
        with contained("device timing"):
            call.end_on(current_stream(timer.index), UNTIMED * (len(calls) > MAX_TIMED_TOGETHER))
    return result


def end_unwaited() -> None:
    """Ends the calls that are left when the group ends, since nobody will wait for them."""
    calls = [*_in_backward, *(call for calls in list(_by_work.values()) for call in calls)]
    reset()
    _end_untimed(calls)


def reset() -> None:
    for table in (_by_work, _by_storage, _in_backward, batches):
        table.clear()


def _end_untimed(calls: Sequence[DeviceCall]) -> None:
    """A Work's address may be used again while the device is still at it, so `_in_backward` comes first."""
    for call in calls:
        if call not in _in_backward:
            call.end()
