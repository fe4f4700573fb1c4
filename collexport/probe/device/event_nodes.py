"""The nodes that time the calls inside a graph.

The host may queue many replays before the first has run, so the nodes get new events for each replay.
"""

from collections.abc import Iterator, Mapping
from time import monotonic_ns
from typing import Any, NamedTuple

from collexport.probe.capture.call import next_call_number
from collexport.probe.capture.state import tap
from collexport.probe.device import runtime
from collexport.probe.device.calls import DeviceCall
from collexport.probe.device.event_pool import NO_MARK
from collexport.probe.device.timer import timer
from collexport.probe.log import warn
from collexport.probe.torch_internals import backward_pass, executable_of
from collexport.protocol.events import LEAD_SHIFT, NO_BACKWARD

# The n-th node of any graph records the n-th of these while it has no mark. That is also how it is found.
_placeholders: list[int] = []


class CapturedCall(DeviceCall):
    """What it would mark becomes a node. Its sequence number counts from the graph's first call."""

    __slots__ = ("count", "nodes")

    is_captured = True

    def __init__(self, nodes: "EventNodes", count: Iterator[int], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.nodes, self.count = nodes, count
        nodes.calls.append(self)

    def fields(self, first_sequence: int) -> tuple[int, ...]:
        """Returns those of its events in one replay."""
        self.described = tap.descriptions.renewed(self.described)
        _, operation, group, _, *others, place = self._fields
        return (
            next_call_number(),
            operation,
            group,
            self.described.description.id,
            *others,
            first_sequence + place,
        )

    def _mark(self, phase: int, stream: int | None, flags: int = 0) -> int:
        self.nodes.add(_Point(self, phase, self.flags | flags, backward_pass()), stream)
        return 0


class _Point(NamedTuple):
    call: CapturedCall
    phase: int
    flags: int
    backward: int
    node: int | None = None  # its number


class EventNodes:
    """Those of one graph. After any failure they are left alone, and its replays are timed as a whole."""

    def __init__(self) -> None:
        self.calls: list[CapturedCall] = []
        self.has_failed = False
        self._points: list[_Point] = []
        self._count = 0
        self._executable = 0
        self._handles: list[int] = []
        self._marks: list[int] = []  # by node, of the latest replay
        self._launched_ns = 0

    def add(self, point: _Point, stream: int | None) -> None:
        if self.has_failed or tap.graph is None or tap.graph.nodes is not self:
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
            point, self._count = point._replace(node=self._count), self._count + 1
        self._points.append(point)

    def attach(self, graph: Any) -> bool:
        """Gives each node a mark for the next replay. Returns whether that has worked."""
        if not self.has_failed:
            marks = [timer.marks.take() for _ in range(self._count)]
            self._set_events(graph, marks)
            for mark in marks:
                if mark and self.has_failed:
                    timer.marks.release(mark)
            self._launched_ns = monotonic_ns()
        return not self.has_failed

    def detach(self, graph: Any) -> None:
        """The events of the latest replay go back to the pool, so the next must not record them."""
        if self._marks and not self.has_failed:
            self._set_events(graph, [NO_MARK] * self._count)
            self._marks = []

    def launched(self, firsts: Mapping[Iterator[int], int], offset: int, error: BaseException | None) -> None:
        """`firsts` has the first sequence number on each channel. `offset` is added to backward passes."""
        if error is not None:
            for mark in filter(None, self._marks):
                timer.marks.release(mark)
            return
        fields = {call: call.fields(firsts[call.count]) for call in self.calls}
        for call, phase, flags, backward, node in self._points:
            flags |= (NO_MARK if node is None else self._marks[node]) << LEAD_SHIFT
            backward += 0 if backward == NO_BACKWARD else offset
            timer.writer.put(phase, self._launched_ns, flags, backward, *fields[call])

    def _set_events(self, graph: Any, marks: list[int]) -> None:
        try:
            with runtime.on_device(timer.index):
                if (executable := executable_of(graph)) != self._executable:
                    found = runtime.event_nodes(graph.raw_cuda_graph())
                    self._executable, self._handles = (
                        executable,
                        [found[e] for e in _placeholders[: self._count]],
                    )
                for handle, mark, placeholder in zip(self._handles, marks, _placeholders, strict=False):
                    runtime.set_node_event(
                        executable, handle, timer.marks.event(mark) if mark else placeholder
                    )
            self._marks = marks
        except (KeyError, RuntimeError) as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.has_failed = True
        if not (isinstance(error, runtime.DeviceError) and error.code in runtime.STICKY_ERRORS):
            warn(
                f"the calls inside a graph cannot be timed ({error!r}), so its replays are timed as a whole."
            )
