"""Records the calls in a CUDA graph, which the dispatcher sees only while the graph is captured.

A replay counts as one call on each group and each pair of ranks that the graph uses. With TIMING=device, the
graph gets event nodes instead, and a replay gives all its calls.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from collexport.probe import torch_patches
from collexport.probe.capture.call_metadata import CallInfo
from collexport.probe.capture.sequence_numbers import Count
from collexport.probe.capture.state import capture_state
from collexport.probe.device import runtime, waits
from collexport.probe.device.calls import DeviceCall, DeviceLaunch
from collexport.probe.device.event_nodes import EventNodes
from collexport.probe.device.main_stream import main_stream
from collexport.probe.device.timer import timer
from collexport.probe.log import contained
from collexport.probe.steps import step_log
from collexport.probe.torch_internals import backward_pass, current_stream
from collexport.protocol.events import BLOCKING, DEVICE, NO_BACKWARD, REPLAY, UNTIMED

# Steps are counted by backward passes, so those of each replay get numbers of their own, above torch's.
_backward_offsets = itertools.count(1 << 32, 1 << 32)


@dataclass
class _CapturedChannel:
    """The calls of a graph that share one sequence counter. The first of them stands for all."""

    info: CallInfo
    operation: int
    calls: int = 0
    nbytes: int = 0


class CapturedGraph:
    """The calls that one graph contains. It refers neither to the graph nor to a tensor."""

    def __init__(self, device: int, with_nodes: bool) -> None:
        self.device = device
        self.stream = current_stream(device)
        self.nodes = EventNodes() if with_nodes else None
        self.has_backward = False
        self.steps_before = step_log.count
        self.channels: dict[Count, _CapturedChannel] = {}

    def takes(self, tensor: torch.Tensor) -> bool:
        """Returns whether a call on this tensor is being captured. Other threads may go on as usual."""
        if not tensor.is_cuda:
            return False
        try:
            with runtime.on_device(self.device):
                return runtime.is_capturing(current_stream(self.device))
        except runtime.DeviceError:  # torch will raise this error to the job
            return False

    def add(self, count: Count, info: CallInfo, operation: int, nbytes: int) -> int:
        """Returns the call's position among those of its channel."""
        self.has_backward |= backward_pass() != NO_BACKWARD
        channel = self.channels.setdefault(count, _CapturedChannel(info, operation))
        channel.calls, channel.nbytes = channel.calls + 1, channel.nbytes + nbytes
        return channel.calls - 1

    def before_replay(self, graph: Any) -> Callable[[BaseException | None], None] | None:
        """Returns the function to call after the launch. Calls are counted even if nobody records them."""
        firsts = {count: count[0].take(count[1], channel.calls) for count, channel in self.channels.items()}
        device = torch.device("cuda", self.device)
        is_wanted = capture_state.ring is not None and timer.covers(device, may_choose=True)
        if not is_wanted or timer.pool.is_capturing(stream := current_stream(self.device)):
            if self.nodes:
                self.nodes.detach(graph)
            return None
        main_stream.confirm(stream)
        waits.end_earlier_passes()
        offset = next(_backward_offsets)
        if self.nodes and self.nodes.attach(graph):
            return functools.partial(self.nodes.launched, firsts, offset)

        timer.has_untimed_graphs = True
        launch, calls = DeviceLaunch(DEVICE | BLOCKING | REPLAY, stream, stream), []
        for count, channel in self.channels.items():
            channel.info = capture_state.metadata_cache.renewed(channel.info)
            fields = (channel.operation, launch.flags, channel.nbytes, channel.info.peer, 0, firsts[count])
            calls.append(call := DeviceCall(launch, channel.info, *fields))
            if self.has_backward and call.backward == NO_BACKWARD:
                call.backward = offset
            call.start(number_for_hooks=None)
        return functools.partial(_end, calls)


def _end(calls: list[DeviceCall], error: BaseException | None) -> None:
    for call in calls:
        call.end(error=error) if error else call.end_on(call.launch.stream)


_captured = weakref.WeakKeyDictionary[Any, CapturedGraph]()
_with_optimizer = weakref.WeakSet[Any]()  # each replay of these is a step
# Graphs whose template outlives their capture, and whether the job itself had asked for that.
_with_template = weakref.WeakKeyDictionary[Any, bool]()


def watch(timing: str) -> None:
    _watch_graphs()
    if timing == "device":
        _keep_templates()


@functools.cache
def _watch_graphs() -> None:
    torch_patches.watch_graphs(capture_begin=_begin_capture, capture_end=_end_capture, replay=_replay)


@functools.cache
def _keep_templates() -> None:
    """A node's event can be exchanged only while the template exists."""
    torch_patches.keep_graph_templates(_with_template.__setitem__)


def _begin_capture(graph: Any, begin: Callable[[], Any]) -> Any:
    with contained("device timing"):
        _captured.pop(graph, None)
        _with_optimizer.discard(graph)
        if capture_state.groups is not None and torch.cuda.is_initialized():
            with_nodes = timer.mode == "device" and graph in _with_template
            device = timer.index if timer.device else torch.cuda.current_device()
            capture_state.graph = CapturedGraph(device, with_nodes)
            main_stream.wait_for_query()
    try:
        return begin()
    except BaseException:
        capture_state.graph = None
        raise


def _end_capture(graph: Any, end: Callable[[], Any]) -> Any:
    captured = capture_state.graph
    try:
        with contained("device timing"):
            for call in captured.nodes.calls if captured and captured.nodes else ():
                call.end_on(call.launch.main_stream, UNTIMED)  # nobody has waited for it in our sight
        result = end()
    finally:
        capture_state.graph = None
    if _with_template.get(graph) is False:
        graph.instantiate()  # as torch would have done
    if captured is not None and step_log.count > captured.steps_before:
        _with_optimizer.add(graph)
    if captured is not None and captured.channels:
        _captured[graph] = captured
    return result


def _replay(graph: Any, replay: Callable[[], Any]) -> Any:
    on_launch = failure = None
    if graph in _with_optimizer:
        step_log.note_optimizer_step()
    if captured := _captured.get(graph):
        with contained("device timing"):
            on_launch = captured.before_replay(graph)
    try:
        return replay()
    except BaseException as error:
        failure = error
        raise
    finally:
        if on_launch is not None:
            with contained("device timing"):
                on_launch(failure)
        del failure  # its traceback refers to this frame
