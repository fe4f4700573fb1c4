"""The dispatcher kernel in Python. It needs no build, and takes the calls that the native one passes on."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from collexport.probe import torch_internals
from collexport.probe.capture import work_tracking
from collexport.probe.capture.call import TrackedCall
from collexport.probe.capture.call_metadata import OperatorLayout, size_in_bytes, tensors
from collexport.probe.capture.state import capture_state, plan_for
from collexport.probe.device import waits
from collexport.probe.device.backend_streams import finding_stream
from collexport.probe.device.calls import BATCH, DeviceCall, batches, launch_of, record_launch
from collexport.probe.device.event_nodes import CapturedCall
from collexport.probe.device.event_pool import POOL_SIZE
from collexport.probe.device.timer import timer
from collexport.probe.torch_internals import BELOW_KERNEL, unbox_group, unbox_work, untraced
from collexport.protocol.events import REJECTED, UNTIMED, Operation


def operators() -> Iterator[tuple[str, Any, OperatorLayout]]:
    for name, operator, arguments in torch_internals.operators("c10d"):
        if "process_group" in arguments:
            yield name, operator, OperatorLayout(name, arguments)


def install() -> None:
    for name, operator, layout in operators():
        torch_internals.register("c10d", name, kernel(operator, layout))
    watch_waits()


@functools.cache
def watch_waits() -> None:
    for name, operator, _ in torch_internals.operators("_c10d_functional"):
        if name in ("wait_tensor", "wait_tensors"):
            torch_internals.register("_c10d_functional", name, _waiting_kernel(operator.redispatch))
    work_tracking.wrap_wait()


def _waiting_kernel(redispatch: Callable[..., Any]) -> Callable[..., Any]:
    @untraced
    def kernel(keyset: Any, awaited: Any) -> Any:
        return work_tracking.wait_for_tensors(tensors(awaited), redispatch, keyset & BELOW_KERNEL, awaited)

    return kernel


def kernel(operator: Any, layout: OperatorLayout) -> Callable[..., Any]:
    redispatch = operator.redispatch

    @untraced
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        keyset = keyset & BELOW_KERNEL
        try:
            call = _begin(layout, keyset, args)
        except Exception:
            call = None
            capture_state.give_up()
        if call is None:
            return redispatch(keyset, *args, **kwargs)

        try:
            if isinstance(call, DeviceCall) and _has_new_channel(call):
                with finding_stream(unbox_group(args[layout.group]), call.info.counter, call.launch.channel):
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
                _track_on_device(call, work, tensors(args[0]))
            elif work is None:
                call.end()
            else:
                work_tracking.track(call, work, tensors(args[0]))
        except Exception:
            capture_state.give_up()
        return result

    return kernel


def _begin(layout: OperatorLayout, keyset: Any, args: tuple[Any, ...]) -> TrackedCall | None:
    if (plan := plan_for(layout, keyset, args)) is None:
        return None
    counter, count, ring, info, payload, flags, peer, tag = plan
    sequence = 0 if count is None else next(count)
    number_for_hooks = next(counter.all_messages) if layout.is_message else sequence
    if info is None:
        return None
    nbytes = info.nbytes if info.nbytes >= 0 else size_in_bytes(payload)
    fields = (nbytes, peer, tag)
    graph = capture_state.graph
    if graph is not None and count is not None and payload and graph.takes(payload[0]):
        position = graph.add(count, info, layout.operation, nbytes, peer)
        if not (graph.nodes and (launch := launch_of(layout, counter, payload, flags, peer, graph.stream))):
            return None
        waits.end_earlier_passes()
        arguments = (launch, info, layout.operation, launch.flags, *fields, position)
        call: TrackedCall = CapturedCall(graph.nodes, count, *arguments)
        call.start(number_for_hooks=None)
        return call
    if (launch := launch_of(layout, counter, payload, flags, peer)) is None:
        call = TrackedCall(ring, info, layout.operation, flags, *fields, sequence)
    elif timer.pool.is_capturing(launch.stream):
        return None  # the capture is not torch's, so its replays are not seen
    else:
        waits.end_earlier_passes()
        call = DeviceCall(launch, info, layout.operation, launch.flags, *fields, sequence)
    call.start(number_for_hooks)
    return call


def _has_new_channel(call: DeviceCall) -> bool:
    launch = call.launch
    is_new = launch.channel != BATCH and launch.channel not in call.info.counter.streams
    return is_new and launch.is_asynchronous and not call.is_captured


def _track_on_device(call: DeviceCall, work: dist.Work | None, outputs: list[torch.Tensor]) -> None:
    if call.launch.channel == BATCH:
        (batch := batches.get(call.info.counter.group_id, [])).append(call)
        if len(batch) > POOL_SIZE:  # an exception has left it open
            batch.pop(0).end()
        return
    if record_launch([call], has_work=work is not None):
        waits.track([call], work, [] if call.operation == Operation.SEND else outputs)
