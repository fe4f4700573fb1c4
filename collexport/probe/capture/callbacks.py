"""The user's callbacks, what they are given, and the threads that keep them from delaying the job."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from collexport.probe.log import contained, logger
from collexport.protocol.events import MILLISECOND_NS, SECOND_NS, CallMetadata

QUEUE_SIZE = 512
IDLE_SECONDS = 0.25


class Handle:
    """The registration of one callback."""

    def __init__(self, callbacks: "CallbackList", function: Callable[..., object]) -> None:
        self._callbacks = callbacks
        self._function = function
        self._has_raised = False

    def remove(self) -> None:
        """Stop calling the function. A second call does nothing."""
        self._callbacks.handles = tuple(handle for handle in self._callbacks.handles if handle is not self)
        self._callbacks.on_change()

    def _call(self, *args: object) -> None:
        try:
            self._function(*args)
        except BaseException as error:
            if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
                raise
            if not self._has_raised:
                self._has_raised = True
                logger.warning(
                    "collexport: %r raised. Its later errors are not logged.", self._function, exc_info=True
                )


class CallbackList:
    def __init__(self) -> None:
        self.handles: tuple[Handle, ...] = ()
        self.on_change: Callable[[], None] = lambda: None

    def add(self, function: Callable[..., object]) -> Handle:
        if not callable(function):
            raise TypeError(f"{function!r} cannot be called. Pass a function.")
        handle = Handle(self, function)
        self.handles += (handle,)
        self.on_change()
        return handle

    def call(self, *args: object) -> None:
        for handle in self.handles:
            handle._call(*args)


class Queue(Protocol):
    def put(self, item: Any, /) -> None: ...
    def get(self, *, timeout: float) -> Any: ...
    def qsize(self) -> int: ...


class CallbackThread:
    """A bounded queue and one thread that empties it. `post` never waits: it drops and counts."""

    def __init__(self, name: str, deliver: Callable[..., None]) -> None:
        self.dropped = 0
        self.when_idle: Callable[[], None] = lambda: None
        self._name = name
        self._deliver = deliver
        self.reset()
        threads.append(self)

    @property
    def drop_count(self) -> int:
        return self.dropped + self._dropped_by_queue()

    def reset(self) -> None:
        """A forked child must call this, since it has inherited the queue but not the thread."""
        self.queue: Queue = SimpleQueue()
        self._earlier: Queue = self.queue
        self._dropped_by_queue: Callable[[], int] = lambda: 0
        self._threads: dict[str, threading.Thread] = {}

    def move_to(self, queue: Queue, dropped: Callable[[], int]) -> None:
        """Goes on with a queue that others fill too, and that counts what it drops of theirs."""
        self.queue, self._dropped_by_queue = queue, dropped
        self._earlier.put(())  # the thread may be waiting there
        self._start()

    def post(self, *item: Any) -> None:
        if self.queue.qsize() >= QUEUE_SIZE:
            self.dropped += 1
            return
        self.queue.put(item)
        if not self._threads:
            self._start()

    def finish(self, seconds: float) -> None:
        """Delivers what is queued at exit, and waits at most `seconds` for that."""
        for thread in self._threads.values():
            self.queue.put(None)
            thread.join(seconds)

    def _start(self) -> None:
        thread = threading.Thread(target=self._run, name=self._name, daemon=True)
        if self._threads.setdefault(self._name, thread) is thread:
            thread.start()

    def _run(self) -> None:
        while True:
            with contained("calling hooks"):
                try:
                    item = (self._earlier if self._earlier.qsize() else self.queue).get(timeout=IDLE_SECONDS)
                except Empty:
                    self.when_idle()
                    continue
                if item is None:
                    return
                if item:
                    self._deliver(*item)


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """Two fingerprints are equal if the part that ranks must agree on is. None means "does not apply"."""

    operation: str
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...] | None
    device_type: str | None
    reduce_op: str | None
    root: int | None
    # The rest is advisory, and as of the call's start.
    gc_counts: tuple[int, ...] = field(compare=False)
    timestamp: float = field(compare=False)
    thread: str = field(compare=False)
    call_site: str | None = field(compare=False)


@dataclass(frozen=True, kw_only=True)
class CollectiveStatus:
    """The start or the end of one call."""

    pg_name: str
    backend: str
    sequence_number: int
    operation: str
    timestamp: float  # `time.monotonic()` at the event
    duration: float | None  # milliseconds, as in PyTorch's hooks; None at the start, or if the end is unknown
    drop_count: int  # all events dropped until this one was delivered
    gc_counts: tuple[int, ...]
    error: str | None
    fingerprint: Fingerprint

    @property
    def duration_seconds(self) -> float | None:
        return None if self.duration is None else self.duration / 1000


@dataclass(frozen=True, slots=True)
class CallStart:
    """The values that the statuses of a call's start and of its end share."""

    pg_name: str
    backend: str
    sequence_number: int
    metadata: CallMetadata
    time_ns: int
    gc_counts: list[int]


def _deliver(
    callbacks: CallbackList,
    call: CallStart,
    time_ns: int,
    gc_counts: list[int],
    duration_ns: int | None,
    error: str | None,
) -> None:
    metadata = call.metadata
    fingerprint = Fingerprint(
        operation=metadata.op_type,
        dtypes=tuple(metadata.dtypes),
        shapes=None if metadata.shapes is None else tuple(map(tuple, metadata.shapes)),
        device_type=metadata.device_type,
        reduce_op=metadata.reduce_op,
        root=metadata.root,
        gc_counts=tuple(call.gc_counts),
        timestamp=call.time_ns / SECOND_NS,
        thread=metadata.thread,
        call_site=metadata.site,
    )
    status = CollectiveStatus(
        pg_name=call.pg_name,
        backend=call.backend,
        sequence_number=call.sequence_number,
        operation=metadata.op_type,
        timestamp=time_ns / SECOND_NS,
        duration=None if duration_ns is None else duration_ns / MILLISECOND_NS,
        drop_count=hook_thread.drop_count,
        gc_counts=tuple(gc_counts),
        error=error,
        fingerprint=fingerprint,
    )
    callbacks.call(status)


threads: list[CallbackThread] = []
on_start = CallbackList()
on_end = CallbackList()
on_process_group = CallbackList()
on_finding = CallbackList()
hook_thread = CallbackThread("collexport-hooks", _deliver)
finding_thread = CallbackThread("collexport-findings", on_finding.call)
