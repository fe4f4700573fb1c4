"""The kernel in Python. It works everywhere, and serves the hooks under the native one too."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from collexport.events import ASIDE, BLOCKING, REJECTED, UNTIMED
from collexport.probe import ends, torch_internals
from collexport.probe.call import Call
from collexport.probe.descriptions import Layout, size_in_bytes, tensors
from collexport.probe.device import waits
from collexport.probe.device.calls import BATCH, DeviceCall, batches, learning_stream, mark_launch, route_of
from collexport.probe.device.marks import POOL_SIZE
from collexport.probe.device.timer import timer
from collexport.probe.tap import plan_for, tap
from collexport.probe.torch_internals import BELOW_KERNEL, unbox_work, untraced


def operators() -> Iterator[tuple[str, Any, Layout]]:
    for name, operator, arguments in torch_internals.operators("c10d"):
        if "process_group" in arguments:
            yield name, operator, Layout(name, arguments)


def install() -> None:
    for name, operator, layout in operators():
        torch_internals.register("c10d", name, kernel(operator, layout))
    watch_waits()


@functools.cache
def watch_waits() -> None:
    redispatch = torch.ops._c10d_functional.wait_tensor.default.redispatch

    @untraced
    def wait_tensor(keyset: Any, tensor: torch.Tensor) -> Any:
        return ends.wait_for_tensor(tensor, redispatch, keyset & BELOW_KERNEL, tensor)

    torch_internals.register("_c10d_functional", "wait_tensor", wait_tensor)
    ends.wrap_wait()


def kernel(operator: Any, layout: Layout) -> Callable[..., Any]:
    redispatch = operator.redispatch

    @untraced
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        keyset = keyset & BELOW_KERNEL
        try:
            call = _begin(layout, keyset, args)
        except Exception:
            call = None
            tap.give_up()
        if call is None:
            return redispatch(keyset, *args, **kwargs)

        try:
            if isinstance(call, DeviceCall) and _runs_elsewhere(call):
                with learning_stream(call.described.counter, call.route.channel):
                    result = redispatch(keyset, *args, **kwargs)
            else:
                result = redispatch(keyset, *args, **kwargs)
        except BaseException as error:
            call.end(REJECTED if layout.returns_work else 0, error)
            raise

        try:
            # On an accelerator the Work completes when its kernel is queued, and a wait for it or a
            # callback on it changes when tensors are freed.
            boxed = result[-1] if isinstance(result, tuple) else result
            work = None if call.flags & UNTIMED or boxed is None else unbox_work(boxed)
            if isinstance(call, DeviceCall):
                _follow_on_device(call, work, tensors(args[0]))
            elif work is None:
                call.end()
            else:
                ends.follow(call, work, tensors(args[0]))
        except Exception:
            tap.give_up()
        return result

    return kernel


def _begin(layout: Layout, keyset: Any, args: tuple[Any, ...]) -> Call | None:
    if (plan := plan_for(layout, keyset, args)) is None:
        return None
    counter, count, ring, described, payload, flags, peer, tag = plan
    sequence = 0 if count is None else next(count)
    number_for_hooks = next(counter.all_messages) if layout.is_message else sequence
    if described is None:
        return None
    nbytes = described.nbytes if described.nbytes >= 0 else size_in_bytes(payload)
    if (route := route_of(layout, counter, payload, flags, peer)) is None:
        call = Call(ring, described, layout.operation, flags, nbytes, peer, tag, sequence)
    elif timer.marks.is_capturing(route.stream):
        return None  # it does not run now, and its replays are not seen
    else:
        waits.end_earlier_passes()
        call = DeviceCall(route, described, layout.operation, route.flags, nbytes, peer, tag, sequence)
    call.start(number_for_hooks)
    return call


def _runs_elsewhere(call: DeviceCall) -> bool:
    return not call.flags & (BLOCKING | ASIDE) and call.route.channel != BATCH


def _follow_on_device(call: DeviceCall, work: dist.Work | None, outputs: list[torch.Tensor]) -> None:
    if call.route.channel == BATCH:
        (batch := batches.get(call.described.counter.group_id, [])).append(call)
        if len(batch) > POOL_SIZE:  # an exception has left it open
            batch.pop(0).end()
        return
    mark_launch([call], has_work=work is not None)
    if work is not None:
        waits.follow([call], work, outputs)
