"""What collective hooks are given, and the queue through which they get it."""

from dataclasses import dataclass, field

from collexport.probe.capture.callbacks import CallbackThread, Listeners
from collexport.protocol.events import MILLISECOND_NS, SECOND_NS, CallMetadata


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """Two fingerprints are equal if the part that ranks must agree on is. None means "does not apply"."""

    operation: str
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...] | None
    device_type: str | None
    reduce_op: str | None
    root: int | None
    # Advisory, as of the call's start.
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
class Started:
    """What a call's two statuses share."""

    pg_name: str
    backend: str
    sequence_number: int
    description: CallMetadata
    time_ns: int
    gc_counts: list[int]


def _deliver(
    listeners: Listeners,
    call: Started,
    time_ns: int,
    gc_counts: list[int],
    duration_ns: int | None,
    error: str | None,
) -> None:
    description = call.description
    fingerprint = Fingerprint(
        operation=description.op_type,
        dtypes=tuple(description.dtypes),
        shapes=None if description.shapes is None else tuple(map(tuple, description.shapes)),
        device_type=description.device_type,
        reduce_op=description.reduce_op,
        root=description.root,
        gc_counts=tuple(call.gc_counts),
        timestamp=call.time_ns / SECOND_NS,
        thread=description.thread,
        call_site=description.site,
    )
    status = CollectiveStatus(
        pg_name=call.pg_name,
        backend=call.backend,
        sequence_number=call.sequence_number,
        operation=description.op_type,
        timestamp=time_ns / SECOND_NS,
        duration=None if duration_ns is None else duration_ns / MILLISECOND_NS,
        drop_count=courier.dropped,
        gc_counts=tuple(gc_counts),
        error=error,
        fingerprint=fingerprint,
    )
    listeners.call(status)


on_start = Listeners()
on_end = Listeners()
courier = CallbackThread("collexport-hooks", _deliver)
