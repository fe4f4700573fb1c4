"""Times the calls inside a CUDA graph, with graph nodes that record CUDA events.

The host may queue many replays before the first has run, so the nodes get new events for each replay.
"""

from collections.abc import Mapping
from time import monotonic_ns
from typing import Any, NamedTuple

from collexport.probe.capture.call import next_call_number
from collexport.probe.capture.sequence_numbers import Count
from collexport.probe.capture.state import capture_state
from collexport.probe.device import runtime
from collexport.probe.device.calls import DeviceCall
from collexport.probe.device.event_pool import NO_EVENT
from collexport.probe.device.timer import timer
from collexport.probe.log import warn
from collexport.probe.torch_internals import backward_pass, executable_of
from collexport.protocol.events import LEAD_SHIFT, NO_BACKWARD

# The n-th node of any graph records the n-th of these while it has no pooled event, and is found by it.
_placeholders: list[int] = []


class CapturedCall(DeviceCall):
    """A call whose CUDA events become nodes. Its sequence number counts from the graph's first call."""

    __slots__ = ("count", "nodes")

    is_captured = True

    def __init__(self, nodes: "EventNodes", count: Count, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.nodes, self.count = nodes, count
        nodes.calls.append(self)

    def fields(self, first_sequence: int) -> tuple[int, ...]:
        """Returns the fields of this call's events in one replay."""
        self.info = capture_state.metadata_cache.renewed(self.info)
        _, operation, group, _, *others, position = self._fields
        return next_call_number(), operation, group, self.info.metadata.id, *others, first_sequence + position

    def _record_on(self, phase: int, stream: int | None, flags: int = 0) -> int:
        self.nodes.add(_CapturedRecord(self, phase, self.flags | flags, backward_pass()), stream)
        return 0


class _CapturedRecord(NamedTuple):
    call: CapturedCall
    phase: int
    flags: int
    backward: int
    node: int | None = None  # its number


class EventNodes:
    """The event nodes of one graph. After a failure they are left alone, and each replay is timed whole."""

    def __init__(self) -> None:
        self.calls: list[CapturedCall] = []
        self.has_failed = False
        self._records: list[_CapturedRecord] = []
        self._count = 0
        self._executable = 0
        self._handles: list[int] = []
        self._event_ids: list[int] = []  # by node, of the latest replay
        self._launched_ns = 0

    def add(self, record: _CapturedRecord, stream: int | None) -> None:
        if self.has_failed or capture_state.graph is None or capture_state.graph.nodes is not self:
            return
        if stream is not None:
            try:
                with runtime.on_device(timer.index):
                    if self._count == len(_placeholders):
                        _placeholders.append(runtime.new_event())
                    runtime.add_event_node(_placeholders[self._count], stream)
            except runtime.DeviceError as error:
                self._fail(error)
                return
            record, self._count = record._replace(node=self._count), self._count + 1
        self._records.append(record)

    def attach(self, graph: Any) -> bool:
        """Gives each node a pooled event for the next replay. Returns whether that has worked."""
        if not self.has_failed:
            event_ids = [timer.pool.take() for _ in range(self._count)]
            self._set_events(graph, event_ids)
            for event_id in event_ids:
                if event_id and self.has_failed:
                    timer.pool.release(event_id)
            self._launched_ns = monotonic_ns()
        return not self.has_failed

    def detach(self, graph: Any) -> None:
        """The events of the latest replay go back to the pool, so the next must not record them."""
        if self._event_ids and not self.has_failed:
            self._set_events(graph, [NO_EVENT] * self._count)
            self._event_ids = []

    def launched(self, firsts: Mapping[Count, int], offset: int, error: BaseException | None) -> None:
        """`firsts` has the first sequence number on each channel. `offset` is added to backward passes."""
        if error is not None:
            for event_id in filter(None, self._event_ids):
                timer.pool.release(event_id)
            return
        fields = {call: call.fields(firsts[call.count]) for call in self.calls}
        for call, phase, flags, backward, node in self._records:
            flags |= (NO_EVENT if node is None else self._event_ids[node]) << LEAD_SHIFT
            backward += 0 if backward == NO_BACKWARD else offset
            timer.pending.writer.put(phase, self._launched_ns, flags, backward, *fields[call])

    def _set_events(self, graph: Any, event_ids: list[int]) -> None:
        try:
            with runtime.on_device(timer.index):
                if (executable := executable_of(graph)) != self._executable:
                    found = runtime.event_nodes(graph.raw_cuda_graph())
                    self._handles = [found[event] for event in _placeholders[: self._count]]
                    self._executable = executable
                for node, event_id, placeholder in zip(self._handles, event_ids, _placeholders, strict=False):
                    event = timer.pool.handle(event_id) if event_id else placeholder
                    runtime.set_node_event(executable, node, event)
            self._event_ids = event_ids
        except (KeyError, RuntimeError) as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.has_failed = True
        if not (isinstance(error, runtime.DeviceError) and error.code in runtime.STICKY_ERRORS):
            warn(
                f"the calls inside a graph cannot be timed ({error!r}), so its replays are timed as a whole."
            )
