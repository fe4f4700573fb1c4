"""Finds out when the device reached each CUDA event: from the event's timestamp, or by polling it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic_ns

from collexport.native.device_constants import MAX_DRIFT, MIN_UNCERTAINTY_NS
from collexport.probe.device.event_pool import NO_EVENT, EventPool
from collexport.protocol import events
from collexport.protocol.events import END, FAILED, MILLISECOND_NS, UNTIMED


@dataclass(eq=False, slots=True)
class DeviceRecord:
    """The start, wait or end of a call, from when the host queues it until the device reaches it."""

    phase: int
    queued_ns: int
    flags: int
    event_id: int
    backward: int
    call: int
    rest: Sequence[int]
    unreached_ns: int
    start: "DeviceRecord | None" = None  # of an END
    wait: "DeviceRecord | None" = None  # of a START, if that came before the END
    device_ns: int | None = None  # by the device's clock, if it is known
    time_ns: int = 0
    order_ns: int = 0
    dropped_after: int = 0  # records that found the pool empty

    @property
    def duration_ns(self) -> int | None:
        """The duration of the call that this record ends, if it is known."""
        if self.flags & (UNTIMED | FAILED) or self.start is None or self.start.device_ns is None:
            return None
        return None if self.device_ns is None else max(0, self.device_ns - self.start.device_ns)

    def fields(self) -> tuple[int, ...]:
        """Returns the fields for the rank's ring, where the host's lead replaces the event's id."""
        lead = max(0, self.time_ns - self.queued_ns) << events.LEAD_SHIFT
        return (
            self.phase,
            self.time_ns,
            self.flags & ~events.HOOKED | lead,
            self.backward,
            self.call,
            *self.rest,
        )


class DeviceClock:
    """Maps a device's clock to the host's, with no synchronisation and no stream of our own.

    The device reaches an event after the host has queued it, and before the host sees it reached.
    The closest that the latter has come gives the offset.
    """

    def __init__(self) -> None:
        self.low_ns, self.high_ns = -math.inf, math.inf  # bounds on the host's time less the device's
        self.noted_ns = 0

    @property
    def uncertainty_ns(self) -> int:
        return MIN_UNCERTAINTY_NS + (int(self.high_ns - self.low_ns) if self.noted_ns else 0)

    def note(self, device_ns: int, queued_ns: int, unreached_ns: int, reached_ns: int) -> None:
        """The last three are host times. `unreached_ns` is the latest at which the event was pending."""
        drift_ns = MAX_DRIFT * (reached_ns - self.noted_ns)
        self.low_ns, self.high_ns = self.low_ns - drift_ns, self.high_ns + drift_ns
        self.noted_ns = reached_ns
        if queued_ns - device_ns > self.high_ns:  # the device's clock has stood still, or was set back
            self.low_ns, self.high_ns = -math.inf, math.inf
        self.high_ns = min(self.high_ns, reached_ns - device_ns)
        self.low_ns = min(max(self.low_ns, unreached_ns - device_ns), self.high_ns)

    def host_ns(self, device_ns: int) -> int:
        return device_ns + int(self.high_ns)


class TimestampSource:
    """Reads the events' timestamps. `read` times the records that are reached, and releases their events."""

    def __init__(self, pool: EventPool) -> None:
        self._pool = pool
        self.clock = DeviceClock()
        self.previous, self.device_ns = NO_EVENT, 0  # the latest event that was read, and its time

    @property
    def uncertainty_ns(self) -> int:
        return self.clock.uncertainty_ns

    def read(self, records: list[DeviceRecord], in_order: bool) -> None:
        asked_ns = monotonic_ns()
        gaps_ms, seen_ns = self._pool.elapsed(self.previous, [r.event_id for r in records], in_order)
        for record, gap_ms in zip(records, gaps_ms, strict=False):
            if gap_ms is None:
                record.unreached_ns = asked_ns
                continue
            record.device_ns = self.device_ns = self.device_ns + round(gap_ms * MILLISECOND_NS)
            self.clock.note(record.device_ns, record.queued_ns, record.unreached_ns, seen_ns)
            if self.previous:
                self._pool.release(self.previous)
            self.previous, record.event_id = record.event_id, NO_EVENT

    def host_ns(self, device_ns: int) -> int:
        return self.clock.host_ns(device_ns)


class PollingSource:
    """Times events that have no timestamps. An event's time is the middle of a period between polls.

    A node's ranks poll at the same moments, so those that arrive together get the same time, and one that
    is late by a tenth of a period is late by a whole one in a tenth of the calls. Where a poll was
    delayed, a start is taken as early and an end as late as it can have been, so that neither makes the
    rank look slow.
    """

    def __init__(self, pool: EventPool) -> None:
        self.uncertainty_ns = pool.poll_ns // 2
        self._pool = pool

    def read(self, records: list[DeviceRecord], in_order: bool) -> None:
        period_ns = self._pool.poll_ns
        for record, between_ns in zip(records, self._pool.polled([r.event_id for r in records]), strict=True):
            if between_ns is None:
                if in_order:
                    break
                continue
            earliest_ns, latest_ns = max(between_ns[0], record.queued_ns), between_ns[1]
            within_ns = latest_ns - period_ns if record.phase == END else earliest_ns
            record.time_ns = within_ns - within_ns % period_ns + period_ns // 2
            record.flags |= events.POLLED
            if latest_ns - earliest_ns <= events.MAX_POLL_GAP_NS:
                record.device_ns = record.time_ns
            elif record.phase != END:
                record.flags |= events.INEXACT
            self._pool.release(record.event_id)
            record.event_id = NO_EVENT

    def host_ns(self, device_ns: int) -> int:
        return device_ns
