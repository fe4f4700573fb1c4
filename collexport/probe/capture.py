"""A dispatcher kernel on every c10d operator.

Wrapping the functions of torch.distributed would miss DDP's C++ reducer and compiled graphs.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from collexport.events import BLOCKING, FAILED, NO_PEER, POINT_TO_POINT, START, UNTIMED, Operation
from collexport.probe import ends, torch_internals
from collexport.probe.groups import Groups
from collexport.probe.log import report_bug
from collexport.probe.ring import Ring
from collexport.probe.torch_internals import BELOW_KERNEL, KERNEL_KEY, META, unbox_group, unbox_work, untraced


@dataclass
class Tap:
    """Where the kernels write.

    Without a ring they record nothing but go on counting, so that this rank's sequence numbers
    still agree with the others' when it is enabled again.
    """

    groups: Groups | None = None
    ring: Ring | None = None
    broken: bool = False


tap = Tap()
_libraries: list[torch.library.Library] = []
_next_call = itertools.count().__next__


def install() -> None:
    """Once, and for good: removing a kernel that another thread is in trips an assert in torch."""
    if _libraries:
        return
    _libraries.append(c10d := torch.library.Library("c10d", "IMPL"))
    for name, operator, arguments in torch_internals.operators("c10d"):
        if "process_group" in arguments:
            c10d.impl(name, _kernel(operator, _Layout(name, arguments)), KERNEL_KEY, with_keyset=True)

    _libraries.append(functional := torch.library.Library("_c10d_functional", "IMPL"))
    functional.impl("wait_tensor", _wait_tensor_kernel(), KERNEL_KEY, with_keyset=True)
    ends.wrap_wait()


class _Layout:
    """Which operation an operator is, and where its arguments are."""

    def __init__(self, name: str, arguments: list[str]) -> None:
        def position(*names: str) -> int | None:
            return next((i for i, argument in enumerate(arguments) if argument in names), None)

        matches = [operation for operation in Operation if operation.name.lower() in name]
        self.operation = int(max(matches, key=lambda operation: len(operation.name), default=Operation.OTHER))
        self.is_message = self.operation in POINT_TO_POINT
        self.group = arguments.index("process_group")
        self.async_op = position("async_op")
        self.peer = position("dst", "src")
        self.tag = position("tag")
        # What this rank puts in; but only the root of a scatter has an input.
        self.payload = 0 if self.operation == Operation.SCATTER else self.group - 1
        self.returns_work = name != "monitored_barrier_"

    def blocks(self, args: tuple[Any, ...]) -> bool:
        # The dispatcher leaves out trailing arguments that have their default value, here True.
        position = self.async_op
        return not self.returns_work or (position is not None and position < len(args) and not args[position])


def _kernel(operator: Any, layout: _Layout) -> Callable[..., Any]:
    redispatch = operator.redispatch

    @untraced
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        keyset = keyset & BELOW_KERNEL
        try:
            call = _begin(layout, keyset, args)
        except Exception:
            call = None
            _give_up()
        if call is None:
            return redispatch(keyset, *args, **kwargs)

        try:
            result = redispatch(keyset, *args, **kwargs)
        except BaseException:
            call.end(FAILED)
            raise

        try:
            # On an accelerator the Work completes when its kernel is queued, and merely touching it
            # changes when tensors are freed.
            boxed = result[-1] if isinstance(result, tuple) else result
            work = None if call.flags & UNTIMED or boxed is None else unbox_work(boxed)
            if work is None:
                call.end()
            else:
                ends.follow(call, work, _tensors(args[0]))
        except Exception:
            _give_up()
        return result

    return kernel


def _begin(layout: _Layout, keyset: Any, args: tuple[Any, ...]) -> ends.Call | None:
    groups, ring = tap.groups, tap.ring
    if groups is None or tap.broken or keyset.has(META):
        return None
    counter = groups.counter(unbox_group(args[layout.group]))
    if counter is None:
        return None

    peer, tag, sequence = NO_PEER, 0, 0
    payload = _tensors(args[layout.payload])
    on_host = all(tensor.is_cpu for tensor in payload)
    if not layout.is_message:
        sequence = counter.next_collective()
    else:
        tag = args[layout.tag] if layout.tag is not None and on_host else 0  # NCCL ignores tags
        if layout.peer is not None:
            if not 0 <= args[layout.peer] < len(counter.ranks):
                return None  # the backend will raise
            peer = counter.ranks[args[layout.peer]]
            sequence = counter.next_message(layout.operation, peer, tag)
    if ring is None:
        return None

    flags = (BLOCKING if layout.blocks(args) else 0) | (0 if on_host else UNTIMED)
    nbytes = 0 if layout.operation == Operation.BARRIER else sum(map(_nbytes, payload))
    call = ends.Call(
        ring, counter, flags, _next_call(), layout.operation, counter.index, nbytes, peer, tag, sequence
    )
    call.record(START)
    return call


def _wait_tensor_kernel() -> Callable[..., Any]:
    redispatch = torch.ops._c10d_functional.wait_tensor.default.redispatch

    @untraced
    def kernel(keyset: Any, tensor: torch.Tensor) -> Any:
        return ends.wait_for_tensor(tensor, redispatch, keyset & BELOW_KERNEL, tensor)

    return kernel


def _tensors(argument: Any) -> list[torch.Tensor]:
    if not isinstance(argument, list):
        return [argument]
    return (
        [tensor for inner in argument for tensor in inner]
        if argument and isinstance(argument[0], list)
        else argument
    )


def _nbytes(tensor: torch.Tensor) -> int:
    return (tensor._values() if tensor.is_sparse else tensor).nbytes


def _give_up() -> None:
    tap.broken = True
    report_bug("capture")
