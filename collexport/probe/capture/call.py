"""One call of a c10d operator, and the events that it gives."""

import itertools
from time import monotonic_ns

from collexport.probe.capture.call_metadata import Described
from collexport.probe.capture.hook_status import Started, courier, on_end, on_start
from collexport.probe.log import error_text
from collexport.probe.sampling.gc_monitor import collections_so_far
from collexport.probe.torch_internals import backward_pass
from collexport.protocol.events import BLOCKING, END, FAILED, NO_PEER, START, UNTIMED, WAIT, Operation
from collexport.protocol.ring import Ring

next_call_number = itertools.count().__next__


class Call:
    """It refers to no tensor and no Work. Its events go to the ring, to hooks, or to both."""

    __slots__ = ("_fields", "_ring", "_started", "described", "flags", "has_future", "open", "operation")

    def __init__(
        self, ring: Ring | None, described: Described, operation: int, flags: int, nbytes: int, *channel: int
    ) -> None:
        """`channel` is the peer, the tag and the sequence number."""
        self.described = described
        self.operation = operation
        self.flags = flags
        self.has_future = False
        self.open = True
        self._ring = ring
        self._fields = (
            next_call_number(),
            operation,
            described.counter.index,
            described.description.id,
            nbytes,
            *channel,
        )
        self._started: Started | None = None

    @property
    def lacks_peer(self) -> bool:
        return self.operation == Operation.RECV and self._fields[-3] == NO_PEER

    def start(self, number_for_hooks: int | None) -> None:
        now_ns = self._record(START)
        if number_for_hooks is not None and (on_start.handles or on_end.handles):
            described, counts = self.described, collections_so_far()
            self._started = Started(
                described.counter.name,
                described.backend,
                number_for_hooks,
                described.description,
                now_ns,
                counts,
            )
            if on_start.handles:
                courier.post(on_start, self._started, now_ns, counts, None, None)

    def before_wait(self) -> None:
        if not self.flags & BLOCKING:
            self._record(WAIT)

    def name_peer(self, group_rank: int) -> None:
        *head, _, tag, _ = self._fields
        counter = self.described.counter
        peer = counter.ranks[group_rank]
        self._fields = (*head, peer, tag, next(counter.messages(self.operation, peer, tag)))

    def end(self, flags: int = 0, error: BaseException | None = None) -> None:
        if not self.open:
            return
        self.open = False
        now_ns = self._record(END, flags | (0 if error is None else FAILED))
        if self._started is not None and on_end.handles:
            duration_ns = None if (self.flags | flags) & UNTIMED else now_ns - self._started.time_ns
            self._tell_hooks(now_ns, duration_ns, None if error is None else error_text(error))

    def _tell_hooks(self, time_ns: int, duration_ns: int | None, error: str | None) -> None:
        courier.post(on_end, self._started, time_ns, collections_so_far(), duration_ns, error)

    def _record(self, phase: int, flags: int = 0) -> int:
        now_ns = monotonic_ns()
        if self._ring is not None:
            self._ring.writer.put(phase, now_ns, self.flags | flags, backward_pass(), *self._fields)
        return now_ns
