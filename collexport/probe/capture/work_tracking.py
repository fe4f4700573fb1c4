"""Finds out when a call ends, and when its caller begins to wait for it.

The caller always gets torch's own Work: a subclass made in Python blocks for ever in `wait()`.
All weak references here have C functions as callbacks, and nothing has a `__del__`: a signal's handler
could run in Python code there, and its exception would be thrown away.
"""

import functools
import time
import weakref
from collections import deque
from contextlib import suppress
from threading import get_ident
from time import monotonic_ns
from typing import Any

import torch
import torch.distributed as dist

from collexport.probe.capture.call import Call
from collexport.probe.device import waits as device_waits
from collexport.probe.log import contained
from collexport.probe.torch_internals import join_futures, sender_of, untraced
from collexport.protocol.events import BLOCKING, MILLISECOND_NS, UNTIMED, Operation

# Ample for a Work to get from our kernel to its caller.
HAND_OVER_NS = 200 * MILLISECOND_NS
# At exit: how long collectives in flight get to finish, and then how long their callbacks get to return.
IN_FLIGHT_SECONDS = 0.2
CALLBACK_SECONDS = 1.0
# gloo's threads also need the GIL to let go of a finished collective's tensors.
RELEASE_SECONDS = 0.02
_SEND = int(Operation.SEND)


class _Watch:
    """Lives as long as somebody can still wait for the call."""

    __slots__ = ("__weakref__", "call")

    def __init__(self, call: Call) -> None:
        self.call = call


_Ref = weakref.ref[Any]
# By the Work, and by the storage of each output, since functional collectives wait in C++ for those.
_watches: dict[_Ref, _Watch] = {}
# Calls that only a wait can end, by their watch; and the watches that have gone without one.
_unwaited: dict[_Ref, Call] = {}
_abandoned: deque[_Ref] = deque()
# Each thread's latest Work, until the caller has it too. While this Python object lives, torch hands
# the caller the same one, which is how `wait` finds its call.
_handed_over: dict[int, tuple[dist.Work, int]] = {}
_in_flight: dict[Call, Any] = {}
_callbacks: set[_Ref] = set()


def follow(call: Call, work: dist.Work, outputs: list[torch.Tensor]) -> None:
    _handed_over[get_ident()] = (work, monotonic_ns())
    watch = _watches[weakref.ref(work, _watches.pop)] = _Watch(call)
    if call.operation != _SEND and not call.flags & BLOCKING:
        for output in outputs:
            if output.layout is torch.strided:
                _watches[weakref.ref(output.untyped_storage(), _watches.pop)] = watch
        lacks_future = call.described.counter.lacks_future
        if call.operation not in lacks_future:
            try:
                future = work.get_future()
            except RuntimeError as error:
                _pass_on_if_from_a_handler(error)
                lacks_future.add(call.operation)
            else:
                _end_with(call, future)
                return
    _unwaited[weakref.ref(watch, _abandoned.append)] = call
    if _abandoned:
        _end_abandoned()


def _end_with(call: Call, future: Any) -> None:
    # The callback goes on a future of our own, which `settle` may complete without disturbing gloo.
    own = _in_flight[call] = join_futures([future])
    call.has_future = True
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
def _on_done(call: Call, future: Any) -> None:
    try:
        if call.open:  # else `settle` has called us, and this would wait for gloo's future
            future.value()
    except Exception as error:
        _pass_on_if_from_a_handler(error)
        call.end(error=error)
    call.end()
    _in_flight.pop(call, None)


def _pass_on_if_from_a_handler(error: Exception) -> None:
    """For an error around a call into C++, which has no Python frame of its own."""
    if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
        raise error


def _end_abandoned() -> None:
    with suppress(IndexError):
        while True:
            if call := _unwaited.pop(_abandoned.popleft(), None):
                call.end(UNTIMED)


def tidy(older_than_ns: int = HAND_OVER_NS) -> None:
    """A Work keeps its tensors alive, so none stays here for long even if nobody waits for it."""
    for thread in list(_handed_over):
        if monotonic_ns() - _handed_over.get(thread, (None, monotonic_ns()))[1] >= older_than_ns:
            _handed_over.pop(thread, None)
    _end_abandoned()


def settle() -> None:
    """Leave no Python callback behind: one that runs while the interpreter shuts down aborts the process."""
    _sleep_through_signals(RELEASE_SECONDS)
    _wait_for_callbacks(IN_FLIGHT_SECONDS)
    for call, future in _in_flight.copy().items() if _callbacks else ():
        call.end(UNTIMED)
        with suppress(RuntimeError):  # it has just completed
            # Its own result, so that it is never freed: gloo's thread would need the GIL for that.
            future.set_result(future)
    _wait_for_callbacks(CALLBACK_SECONDS)
    for call in _unwaited.copy().values():
        call.end(UNTIMED)


def forget() -> None:
    """In a forked child, where the calls are the parent's and no thread will end them."""
    for table in (_callbacks, _unwaited, _watches):
        table.clear()


def _wait_for_callbacks(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _callbacks and time.monotonic() < deadline:
        _sleep_through_signals(0.002)


def _sleep_through_signals(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        with suppress(KeyboardInterrupt, SystemExit):
            time.sleep(left)


def wrap_wait() -> None:
    """gloo's send, recv and reduce-scatter have no future: they end when `wait()` returns."""
    work_class: Any = dist.Work
    wait = work_class.wait

    @untraced
    @functools.wraps(wait)
    def timed_wait(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        return _timed([work], wait, work, *args, **kwargs)

    work_class.wait = timed_wait


def wait_for_tensors(tensors: list[torch.Tensor], wait: Any, *args: Any) -> Any:
    return _timed([tensor for tensor in tensors if tensor.layout is torch.strided], wait, *args)


def _timed(watched: list[Any], wait: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `wait`, which is for one Work, or for tensors."""
    _handed_over.pop(get_ident(), None)
    keys = [one if isinstance(one, dist.Work) else one.untyped_storage() for one in watched if _watches]
    watches = {watch: one for one in keys if (watch := _watches.pop(weakref.ref(one), None))}
    for watch in watches:
        watch.call.before_wait()
    try:
        result = device_waits.marked(watched, wait, *args, **kwargs)
    except BaseException as error:
        for watch in watches:
            watch.call.end(error=error)
        raise
    finally:
        for watch in watches:
            _unwaited.pop(weakref.ref(watch), None)
    for watch, one in watches.items():
        if watch.call.lacks_peer and isinstance(one, dist.Work):
            with contained("naming the sender of a message"):
                watch.call.name_peer(sender_of(one))
        watch.call.end()
    return result
