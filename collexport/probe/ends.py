"""Finds out when a call ends, and when its caller begins to wait for it.

The caller always gets torch's own Work: a subclass made in Python blocks for ever in `wait()`.
"""

import functools
import time
import weakref
from contextlib import suppress
from threading import get_ident
from time import monotonic_ns
from typing import Any

import torch
import torch.distributed as dist

from collexport.events import BLOCKING, END, FAILED, NO_PEER, UNTIMED, WAIT, Operation
from collexport.probe.groups import GroupCounter
from collexport.probe.log import report_bug
from collexport.probe.ring import Ring
from collexport.probe.torch_internals import backward_pass, join_futures, sender_of, untraced

# At exit: how long collectives in flight get to finish, and then how long their callbacks get to return.
IN_FLIGHT_SECONDS = 0.2
CALLBACK_SECONDS = 1.0
# gloo's threads also need the GIL to let go of a finished collective's tensors.
RELEASE_SECONDS = 0.02


class Call:
    """One call of a c10d operator. It refers to no tensor and no Work."""

    __slots__ = ("counter", "fields", "flags", "has_future", "open", "operation", "ring")

    def __init__(self, ring: Ring, counter: GroupCounter, flags: int, *fields: int) -> None:
        self.ring = ring
        self.counter = counter
        self.flags = flags
        self.fields = fields  # those of an Event, from `call` to `sequence`
        self.operation = fields[1]
        self.has_future = False
        self.open = True

    def record(self, phase: int, flags: int = 0) -> None:
        self.ring.put(phase, monotonic_ns(), self.flags | flags, backward_pass(), *self.fields)

    def end(self, flags: int = 0) -> None:
        if self.open:
            self.open = False
            self.record(END, flags)

    def before_wait(self) -> None:
        if not self.flags & BLOCKING:
            self.record(WAIT)

    @untraced
    def on_done(self, future: Any) -> None:
        self.end()
        _in_flight.pop(self, None)


class _Watch:
    """Lives as long as somebody can still wait for the call. If nobody did, it ends the call as untimed."""

    __slots__ = ("call",)

    def __init__(self, call: Call) -> None:
        self.call = call

    @untraced
    def __del__(self) -> None:
        if not self.call.has_future:
            self.call.end(UNTIMED)


_by_work: "weakref.WeakKeyDictionary[dist.Work, _Watch]" = weakref.WeakKeyDictionary()
_by_storage: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Watch]" = weakref.WeakKeyDictionary()
# Each thread's latest Work, until the caller has it too. While this Python object lives, torch hands
# the caller the same one, which is how `wait` finds its call.
_handed_over: dict[int, tuple[dist.Work, int]] = {}
_in_flight: dict[Call, Any] = {}
_callbacks: set["weakref.ref[Any]"] = set()


def follow(call: Call, work: dist.Work, outputs: list[torch.Tensor]) -> None:
    watch = _by_work[work] = _Watch(call)
    _handed_over[get_ident()] = (work, monotonic_ns())
    operation = call.operation
    if operation == Operation.SEND:
        return
    # Functional collectives wait in C++, by their output.
    for output in outputs:
        if output.layout is torch.strided:
            _by_storage[output.untyped_storage()] = watch
    if not call.flags & BLOCKING and operation not in call.counter.lacks_future:
        try:
            future = work.get_future()
        except RuntimeError:
            call.counter.lacks_future.add(operation)
        else:
            _end_with(call, future)


def _end_with(call: Call, future: Any) -> None:
    # The callback goes on a future of our own, which `settle` may complete without disturbing gloo.
    own = _in_flight[call] = join_futures([future])
    callback = call.on_done
    call.has_future = True
    _callbacks.add(weakref.ref(callback, _callbacks.discard))
    own.add_done_callback(callback)


def release_works(older_than_ns: int = 0) -> None:
    """A Work keeps its tensors alive, so none stays here for long even if nobody waits for it."""
    for thread, (_, since_ns) in _handed_over.copy().items():
        if monotonic_ns() - since_ns >= older_than_ns:
            _handed_over.pop(thread, None)


def settle() -> None:
    """Leave no Python callback behind: one that runs while the interpreter shuts down aborts the process."""
    time.sleep(RELEASE_SECONDS)
    _wait_for_callbacks(IN_FLIGHT_SECONDS)
    if not _callbacks:
        return
    for call, future in _in_flight.copy().items():
        call.end(UNTIMED)
        with suppress(RuntimeError):  # it has just completed
            # Its own result, so that it is never freed: gloo's thread would need the GIL for that.
            future.set_result(future)
    _wait_for_callbacks(CALLBACK_SECONDS)


def forget() -> None:
    """In a forked child, where the threads that would run the callbacks do not exist."""
    _callbacks.clear()


def _wait_for_callbacks(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _callbacks and time.monotonic() < deadline:
        time.sleep(0.002)


def wrap_wait() -> None:
    """gloo's send, recv and reduce-scatter have no future: they end when `wait()` returns."""
    work_class: Any = dist.Work
    wait = work_class.wait

    @untraced
    @functools.wraps(wait)
    def timed_wait(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        _handed_over.pop(get_ident(), None)
        watch = _by_work.pop(work, None)
        return _timed(watch, work, wait, work, *args, **kwargs)

    work_class.wait = timed_wait


def wait_for_tensor(tensor: torch.Tensor, wait: Any, *args: Any) -> Any:
    _handed_over.pop(get_ident(), None)
    watch = _by_storage.pop(tensor.untyped_storage(), None) if tensor.layout is torch.strided else None
    return _timed(watch, None, wait, *args)


def _timed(watch: _Watch | None, work: dist.Work | None, wait: Any, /, *args: Any, **kwargs: Any) -> Any:
    if watch is None:
        return wait(*args, **kwargs)
    call = watch.call
    call.before_wait()
    try:
        result = wait(*args, **kwargs)
    except BaseException:
        if not call.has_future:
            call.end(FAILED)
        raise
    if work is not None and call.operation == Operation.RECV:
        _name_sender(call, work)
    call.end()
    return result


def _name_sender(call: Call, work: dist.Work) -> None:
    *head, peer, tag, _ = call.fields
    if peer != NO_PEER:
        return
    try:
        peer = call.counter.ranks[sender_of(work)]
        call.fields = (*head, peer, tag, call.counter.next_message(Operation.RECV, peer, tag))
    except Exception:
        report_bug("naming the sender of a message")
