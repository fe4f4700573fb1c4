"""Finds out when a call ends, and when its caller begins to wait for it.

The caller always gets torch's own Work: a subclass made in Python blocks for ever in `wait()`.
All weak references here have C functions as callbacks, and nothing has a `__del__`: a signal's handler
could run in Python code there, and its exception would be thrown away.
"""

import functools
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import get_ident
from time import monotonic_ns
from typing import Any

import torch
import torch.distributed as dist

from collexport.probe import torch_internals
from collexport.probe.capture.call import TrackedCall, tracking_times
from collexport.probe.device import waits as device_waits
from collexport.probe.log import contained
from collexport.probe.torch_internals import join_futures, sender_of, untraced
from collexport.protocol.events import MILLISECOND_NS, SECOND_NS, UNTIMED, Operation

# This is ample for a Work to get from our kernel to its caller.
HAND_OVER_NS = 200 * MILLISECOND_NS
# A call that has ended may still be waited for, but hardly ever this long after the latest began.
LATE_WAIT_NS = 5 * SECOND_NS
# At exit: how long collectives in flight get to finish, and then how long their callbacks get to return.
IN_FLIGHT_SECONDS = 0.2
CALLBACK_SECONDS = 1.0
# gloo's threads also need the GIL to let go of a finished collective's tensors.
RELEASE_SECONDS = 0.02
_SEND = int(Operation.SEND)


class _Waitable:
    """Wraps a call, and lives as long as somebody can still wait for it."""

    __slots__ = ("__weakref__", "call")

    def __init__(self, call: TrackedCall) -> None:
        self.call = call


_Ref = weakref.ref[Any]
# By the Work, and by the storage of each output, since functional collectives wait in C++ for those.
_waitables: dict[_Ref, _Waitable] = {}
# Calls that only a wait can end, by their waitable; and the waitables that were freed without a wait.
_unwaited: dict[_Ref, TrackedCall] = {}
_abandoned: deque[_Ref] = deque()
# Each thread's latest Work, until the caller has it too. While this Python object lives, torch hands
# the caller the same one, which is how `wait` finds its call. A blocking call is nowhere but here.
_handed_over: dict[int, tuple[dist.Work, int, TrackedCall | None]] = {}
_in_flight: dict[TrackedCall, Any] = {}
_callbacks: set[_Ref] = set()
_work_class: Any = dist.Work
_waits: list[Callable[..., Any]] = []  # torch's own, and ours


def hand_over(call: TrackedCall | None, work: dist.Work) -> None:
    """This is all that a blocking call needs, since its caller nearly always waits at once."""
    thread, now_ns = get_ident(), monotonic_ns()
    if thread in _handed_over:
        _keep_waitable(_handed_over.get(thread))
    _handed_over[thread], tracking_times[0] = (work, now_ns, call), now_ns


def _keep_waitable(entry: tuple[dist.Work, int, TrackedCall | None] | None) -> None:
    """Lets a later wait find a blocking call that was not waited for at once."""
    if entry and (call := entry[2]) and call.open and weakref.ref(entry[0]) not in _waitables:
        waitable = _waitables[weakref.ref(entry[0], _waitables.pop)] = _Waitable(call)
        _unwaited[weakref.ref(waitable, _abandoned.append)] = call


def track(call: TrackedCall, work: dist.Work, outputs: list[torch.Tensor]) -> None:
    """Follows an asynchronous call."""
    hand_over(None, work)
    waitable = _waitables[weakref.ref(work, _waitables.pop)] = _Waitable(call)
    if call.operation != _SEND:
        for output in outputs:
            if output.layout is torch.strided:
                _waitables[weakref.ref(output.untyped_storage(), _waitables.pop)] = waitable
        lacks_future = call.info.counter.lacks_future
        if call.operation not in lacks_future:
            try:
                future = work.get_future()
            except RuntimeError as error:
                _reraise_if_from_handler(error)
                lacks_future.add(call.operation)
            else:
                _end_with(call, future)
                return
    _unwaited[weakref.ref(waitable, _abandoned.append)] = call
    if _abandoned:
        _end_abandoned()


def _end_with(call: TrackedCall, future: Any) -> None:
    # The callback goes on a future of our own, which `drain_at_exit` may complete without disturbing gloo.
    own = _in_flight[call] = join_futures([future])
    # If the future is done already, torch calls back on this thread, and throws away what a signal's
    # handler raises in there. So the callback runs no Python code until it has been added.
    done_early: list[Any] = []
    callback: Any = functools.partial(done_early.append)
    _callbacks.add(weakref.ref(callback, _callbacks.discard))
    own.add_done_callback(callback)
    callback.__setstate__((_on_done, (call,), None, None))
    if done_early:
        _on_done(call, own)


@untraced
def _on_done(call: TrackedCall, future: Any) -> None:
    try:
        if call.open:  # else `drain_at_exit` has called us, and this would wait for gloo's future
            future.value()
    except Exception as error:
        _reraise_if_from_handler(error)
        call.end(error=error)
    call.end()
    _in_flight.pop(call, None)


def _reraise_if_from_handler(error: Exception) -> None:
    """An error from C++ has no Python frame of its own, so one that has comes from a signal's handler."""
    if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
        raise error


def _end_abandoned() -> None:
    with suppress(IndexError):
        while True:
            if call := _unwaited.pop(_abandoned.popleft(), None):
                call.end(UNTIMED)


def release_stale(older_than_ns: int = HAND_OVER_NS) -> None:
    """A Work keeps its tensors alive, so none stays here for long even if nobody waits for it."""
    for thread in list(_handed_over):
        _release(thread, older_than_ns)
    _end_abandoned()
    latest_ns, settled_ns = tracking_times
    if latest_ns != settled_ns and monotonic_ns() - latest_ns > LATE_WAIT_NS and not _has_open_calls():
        tracking_times[1] = latest_ns


def _release(thread: int, older_than_ns: int) -> None:
    if (entry := _handed_over.get(thread)) and monotonic_ns() - entry[1] >= older_than_ns:
        _keep_waitable(entry)  # first, or its wait could come while it is nowhere
        if thread in _handed_over and _handed_over[thread] is entry:  # no other thread can run in between
            del _handed_over[thread]


def _has_open_calls() -> bool:
    on_host = _handed_over or any(waitable.call.open for waitable in list(_waitables.values()))
    return bool(on_host) or device_waits.has_open_calls()


def drain_at_exit() -> None:
    """Leave no Python callback behind: one that runs while the interpreter shuts down aborts the process."""
    _sleep_through_signals(RELEASE_SECONDS)
    _wait_for_callbacks(IN_FLIGHT_SECONDS)
    for call, future in _in_flight.copy().items() if _callbacks else ():
        call.end(UNTIMED)
        with suppress(RuntimeError):  # it has just completed
            # Its own result, so that it is never freed: gloo's thread would need the GIL for that.
            future.set_result(future)
    _wait_for_callbacks(CALLBACK_SECONDS)
    for entry in _handed_over.copy().values():
        _keep_waitable(entry)
    for call in _unwaited.copy().values():
        call.end(UNTIMED)


def reset_after_fork() -> None:
    """The calls that a child inherits are the parent's, and no thread of the child will end them."""
    for table in (_callbacks, _unwaited, _waitables):
        table.clear()
    _handed_over.update({thread: (work, 0, None) for thread, (work, *_) in _handed_over.items()})


def _wait_for_callbacks(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _callbacks and time.monotonic() < deadline:
        _sleep_through_signals(0.002)


def _sleep_through_signals(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        with suppress(KeyboardInterrupt, SystemExit):
            time.sleep(left)


def waiting_operators() -> Iterator[tuple[str, Any]]:
    for name, operator, _ in torch_internals.operators("_c10d_functional"):
        if name in ("wait_tensor", "wait_tensors"):
            yield name, operator


def wrap_wait() -> None:
    """gloo's send, recv and reduce-scatter have no future: they end when `wait()` returns."""
    wait = _work_class.wait

    @untraced
    @functools.wraps(wait)
    def timed_wait(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        entry = _handed_over.pop(get_ident(), None)
        if not (entry and entry[0] is work and (call := entry[2])):
            _keep_waitable(entry)
            del entry
            return _timed([work], wait, work, *args, **kwargs)
        try:
            result = wait(work, *args, **kwargs)
        except BaseException as error:
            call.end(error=error)
            raise
        call.end()
        return result

    _work_class.wait = timed_wait
    _waits[:] = wait, timed_wait


def replace_wait(combine: Callable[..., Any]) -> None:
    """`combine` gets torch's `wait` and ours. If somebody has wrapped ours since, that is left alone."""
    if _work_class.wait is _waits[1]:
        _work_class.wait = combine(*_waits)


def wait_for_tensors(tensors: list[torch.Tensor], wait: Any, *args: Any) -> Any:
    return _timed([tensor for tensor in tensors if tensor.layout is torch.strided], wait, *args)


def _timed(awaited: list[Any], wait: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `wait`, and records the wait and the end of the calls behind the awaited Work or tensors."""
    _keep_waitable(_handed_over.pop(get_ident(), None))
    keys = [one if isinstance(one, dist.Work) else one.untyped_storage() for one in awaited if _waitables]
    waitables = {waitable: one for one in keys if (waitable := _waitables.pop(weakref.ref(one), None))}
    for waitable in waitables:
        waitable.call.before_wait()
    try:
        result = device_waits.timed_wait(awaited, wait, *args, **kwargs)
    except BaseException as error:
        for waitable in waitables:
            waitable.call.end(error=error)
        raise
    finally:
        for waitable in waitables:
            _unwaited.pop(weakref.ref(waitable), None)
    for waitable, one in waitables.items():
        if waitable.call.lacks_peer and isinstance(one, dist.Work):
            with contained("naming the sender of a message"):
                waitable.call.name_peer(sender_of(one))
        waitable.call.end()
    return result
