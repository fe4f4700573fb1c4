"""Records the start, the wait and the end of one call of a c10d operator."""

import itertools
from array import array
from time import monotonic_ns

from collexport.probe.capture.call_metadata import CallInfo
from collexport.probe.capture.callbacks import CallStart, hook_thread, on_end, on_start
from collexport.probe.log import error_text
from collexport.probe.sampling.gc_monitor import collections_so_far
from collexport.probe.torch_internals import backward_pass
from collexport.protocol.events import BLOCKING, END, FAILED, NO_PEER, START, UNTIMED, WAIT, Operation
from collexport.protocol.ring import Ring

next_call_number = itertools.count().__next__
# These are when Python last began to expect a wait, and the latest such time that is known to be over.
# While they are equal, the native kernel lets all waits bypass Python.
tracking_times = array("q", [0, 0])


class TrackedCall:
    """A call whose events go to the ring, to hooks, or to both. It refers to no tensor and no Work."""

    __slots__ = ("_fields", "_ring", "_started", "flags", "info", "open", "operation")

    def __init__(
        self, ring: Ring | None, info: CallInfo, operation: int, flags: int, nbytes: int, *channel: int
    ) -> None:
        """`channel` is the peer, the tag and the sequence number."""
        self.info = info
        self.operation = operation
        self.flags = flags
        self.open = True
        self._ring = ring
        self._fields = (next_call_number(), operation, info.counter.index, info.metadata.id, nbytes, *channel)
        self._started: CallStart | None = None

    @property
    def lacks_peer(self) -> bool:
        return self.operation == Operation.RECV and self._fields[-3] == NO_PEER

    def start(self, number_for_hooks: int | None) -> None:
        now_ns = self._record(START)
        if number_for_hooks is not None and (on_start.handles or on_end.handles):
            info, counts = self.info, collections_so_far()
            name = info.counter.name
            self._started = CallStart(name, info.backend, number_for_hooks, info.metadata, now_ns, counts)
            if on_start.handles:
                hook_thread.post(on_start, self._started, now_ns, counts, None, None)

    def before_wait(self) -> None:
        if not self.flags & BLOCKING:
            self._record(WAIT)

    def name_peer(self, group_rank: int) -> None:
        *head, _, tag, _ = self._fields
        counter = self.info.counter
        peer = counter.ranks[group_rank]
        self._fields = (*head, peer, tag, counter.numbers.take((self.operation, peer, tag)))

    def end(self, flags: int = 0, error: BaseException | None = None) -> None:
        if not self.open:
            return
        self.open = False
        now_ns = self._record(END, flags | (0 if error is None else FAILED))
        if self._started is not None and on_end.handles:
            duration_ns = None if (self.flags | flags) & UNTIMED else now_ns - self._started.time_ns
            self._post_end_hook(now_ns, duration_ns, None if error is None else error_text(error))

    def _post_end_hook(self, time_ns: int, duration_ns: int | None, error: str | None) -> None:
        hook_thread.post(on_end, self._started, time_ns, collections_so_far(), duration_ns, error)

    def _record(self, phase: int, flags: int = 0) -> int:
        now_ns = monotonic_ns()
        if self._ring is not None:
            self._ring.writer.put(phase, now_ns, self.flags | flags, backward_pass(), *self._fields)
        return now_ns
