"""The dispatcher kernel in Python. It needs no build, and takes the calls that the native one passes on."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from collexport.probe import torch_internals
from collexport.probe.capture import work_tracking
from collexport.probe.capture.call import TrackedCall
from collexport.probe.capture.call_metadata import CallInfo
from collexport.probe.capture.callbacks import on_end, on_start
from collexport.probe.capture.operator_layout import (
    Arguments,
    OperatorLayout,
    operators,
    size_in_bytes,
    tensors,
)
from collexport.probe.capture.sequence_numbers import ALL_MESSAGES, COLLECTIVES, ChannelKey
from collexport.probe.capture.state import capture_state, info_for
from collexport.probe.device import waits
from collexport.probe.device.backend_streams import finding_stream, has_looked
from collexport.probe.device.calls import BATCH, DeviceCall, batches, launch_of, record_launch
from collexport.probe.device.event_nodes import CapturedCall
from collexport.probe.device.event_pool import POOL_SIZE
from collexport.probe.device.graphs import CapturedGraph
from collexport.probe.device.timer import timer
from collexport.probe.torch_internals import BELOW_KERNEL, redispatch_of, unbox_group, unbox_work, untraced
from collexport.protocol.events import BLOCKING, NO_PEER, REJECTED, UNTIMED, Operation


def install() -> None:
    for name, operator, layout in operators():
        torch_internals.register("c10d", name, _kernel(redispatch_of(operator), layout))
    for name, operator in work_tracking.waiting_operators():
        torch_internals.register("_c10d_functional", name, _waiting_kernel(redispatch_of(operator)))
    work_tracking.wrap_wait()


def _waiting_kernel(redispatch: Callable[..., Any]) -> Callable[..., Any]:
    @untraced
    def kernel(keyset: Any, awaited: Any) -> Any:
        return work_tracking.wait_for_tensors(tensors(awaited), redispatch, keyset & BELOW_KERNEL, awaited)

    return kernel


def _kernel(redispatch: Callable[..., Any], layout: OperatorLayout) -> Callable[..., Any]:
    @untraced
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            info = info_for(layout, keyset, args)
            call = None if info is None else _begin(layout, info, args)
        except Exception:
            call = None
            capture_state.give_up()
        if call is None:
            return redispatch(keyset & BELOW_KERNEL, *args, **kwargs)

        try:
            if isinstance(call, DeviceCall) and _has_new_channel(call):
                with finding_stream(unbox_group(args[layout.group]), call.info.counter, call.launch.channel):
                    result = redispatch(call.info.keys_below, *args, **kwargs)
            else:
                result = redispatch(call.info.keys_below, *args, **kwargs)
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
            elif call.flags & BLOCKING:
                work_tracking.hand_over(call, work)
            else:
                work_tracking.track(call, work, tensors(args[0]))
        except Exception:
            capture_state.give_up()
        return result

    return kernel


def _begin(layout: OperatorLayout, info: CallInfo, args: Arguments) -> TrackedCall | None:
    """Counts the call, and records its start if anybody wants that."""
    numbers, on_device = info.counter.numbers, info.flags & UNTIMED
    if layout.is_message:
        tag = 0 if layout.tag is None or on_device else args[layout.tag]  # NCCL ignores tags
        channel = (layout.operation, info.peer, tag)
        sequence = 0 if info.peer == NO_PEER else numbers.take(channel)
        number_for_hooks = numbers.take(ALL_MESSAGES)
    else:
        tag, channel = 0, COLLECTIVES
        sequence = number_for_hooks = numbers.take(COLLECTIVES)
    ring, graph = capture_state.ring, capture_state.graph
    if not (ring or graph or on_start.handles or on_end.handles):
        return None

    nbytes = info.nbytes if info.nbytes >= 0 else size_in_bytes(tensors(args[layout.payload]))
    launch = None
    if on_device:
        payload = tensors(args[layout.payload])
        if graph and not (layout.is_message and info.peer == NO_PEER) and graph.takes(payload[0]):
            return _begin_in_graph(graph, layout, info, payload, channel, nbytes)
        launch = launch_of(layout, info, payload)
    if launch is None:
        call = TrackedCall(ring, info, layout.operation, info.flags, nbytes, info.peer, tag, sequence)
    elif timer.pool.is_capturing(launch.stream):
        return None  # the capture is not torch's, so its replays are not seen
    else:
        waits.end_earlier_passes()
        call = DeviceCall(launch, info, layout.operation, launch.flags, nbytes, info.peer, tag, sequence)
    call.start(number_for_hooks)
    return call


def _begin_in_graph(
    graph: CapturedGraph,
    layout: OperatorLayout,
    info: CallInfo,
    payload: list[torch.Tensor],
    channel: ChannelKey,
    nbytes: int,
) -> TrackedCall | None:
    count = (info.counter.numbers, channel)
    position = graph.add(count, info, layout.operation, nbytes)
    if not (graph.nodes and (launch := launch_of(layout, info, payload, graph.stream))):
        return None
    waits.end_earlier_passes()
    fields = (layout.operation, launch.flags, nbytes, info.peer, 0, position)
    call = CapturedCall(graph.nodes, count, launch, info, *fields)
    call.start(number_for_hooks=None)
    return call


def _has_new_channel(call: DeviceCall) -> bool:
    launch = call.launch
    if not launch.is_asynchronous or launch.channel == BATCH or call.is_captured:
        return False
    return not has_looked(call.info.counter, launch.channel)


def _track_on_device(call: DeviceCall, work: dist.Work | None, outputs: list[torch.Tensor]) -> None:
    if call.launch.channel == BATCH:
        (batch := batches.get(call.info.counter.group_id, [])).append(call)
        if len(batch) > POOL_SIZE:  # an exception has left it open
            batch.pop(0).end()
        return
    if record_launch([call], has_work=work is not None):
        waits.track([call], work, [] if call.operation == Operation.SEND else outputs)
