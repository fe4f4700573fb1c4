"""Turns the records of queued calls into events, as the device reaches them. It never waits for that."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from operator import attrgetter

from collexport.native.device_constants import BACK_TO_BACK_NS
from collexport.probe.device.event_pool import POOL_SIZE, EventPool
from collexport.probe.device.event_times import DeviceRecord, PollingSource, TimestampSource
from collexport.protocol import events
from collexport.protocol.events import DEVICE, END, FAILED, HOOKED, LEAD_SHIFT, START, UNTIMED, WAIT
from collexport.protocol.ring import Ring, Writer

READ_AT_ONCE = 256

# The call, its end time unless that was dropped, and its duration if that is known.
HookedEnd = tuple[int, int | None, int | None]
# The numbers of events, of blocking calls on the main stream and of those on others; and the hooks' ends.
Reading = tuple[int, int, int, list[HookedEnd]]


class EventReader:
    """Hands out STARTs and WAITs in program order, which is the same on all ranks.

    collexport/native/event_reader.h has the same rules, and takes over this one's state.
    """

    def __init__(self, pool: EventPool, pending: Ring) -> None:
        self.times = TimestampSource(pool) if pool.has_timestamps else PollingSource(pool)
        self.dropped = 0  # as of the records that were handed out
        self.queue: deque[DeviceRecord] = deque()
        self.ends: list[DeviceRecord] = []  # of calls that the device has reached
        self.starts: dict[int, DeviceRecord] = {}  # of calls that have no END yet
        self.order_ns = 0
        self._pool = pool
        self._pending = pending
        self._dropped_ends: list[HookedEnd] = []

    @property
    def uncertainty_ns(self) -> int:
        return self.times.uncertainty_ns

    @property
    def is_idle(self) -> bool:
        return not (self.queue or self.ends)

    @property
    def behind_since_ns(self) -> int | None:
        """The time at which the host queued the first record that the device has not reached."""
        return self.queue[0].queued_ns if self.queue else None

    def read(self, writer: Writer | None, has_failed: bool) -> Reading:
        """Takes the pending records, and writes the events that the device has reached."""
        columns = self._pending.drain()
        has_failed = has_failed or bool(self._pool.error)
        self._add(zip(*columns, strict=True), needs_events=not has_failed)
        return self._publish([] if has_failed else self._reached(), writer)

    def flush(self, writer: Writer | None) -> Reading:
        """Writes all records that are left, with the host's times instead of the device's."""
        records = sorted((*self.queue, *self.ends), key=attrgetter("queued_ns"))
        self.dropped += sum(record.dropped_after for record in self.queue)
        self.queue, self.ends = deque(), []
        for record in records:
            record.time_ns, record.flags = record.queued_ns, (record.flags | UNTIMED) & ~DEVICE
            if record.event_id:
                self._pool.release(record.event_id)
        return self._publish(records, writer)

    def _add(self, records: Iterable[Sequence[int]], needs_events: bool) -> None:
        for phase, queued_ns, flags, backward, call, *rest in records:
            event_id, flags = divmod(flags, 1 << LEAD_SHIFT)
            record = DeviceRecord(phase, queued_ns, flags, event_id, backward, call, rest, queued_ns)
            if phase == END:
                record.start = self.starts.pop(call, None)
            lacks_event = needs_events and not (event_id or flags & (UNTIMED | FAILED))
            if lacks_event or (phase == END and record.start is None):
                self._drop(record)
                continue
            if phase == START:
                self.starts[call] = record
                if len(self.starts) > POOL_SIZE:
                    del self.starts[next(iter(self.starts))]
            elif phase == WAIT and call in self.starts:
                self.starts[call].wait = record
            self.queue.append(record)

    def _reached(self) -> list[DeviceRecord]:
        passed = self._reached_head()
        open_ends = self.ends + [record for record in passed if record.phase == END]
        self._read(open_ends, in_order=False)
        ends = [end for end in open_ends if not end.event_id]
        self.ends = [end for end in open_ends if end.event_id]
        for _ in passed:
            self.dropped += self.queue.popleft().dropped_after
        records = [record for record in passed if record.phase != END]
        for record in (*records, *ends):
            self._time(record)
        return sorted(records + ends, key=attrgetter("order_ns"))

    def _publish(self, records: list[DeviceRecord], writer: Writer | None) -> Reading:
        if writer is not None:
            for record in records:
                writer.put(*record.fields())
        flags = [record.flags for record in records if record.phase == START]
        own, others = (
            sum(bool(each & flag) for each in flags) for flag in (events.BLOCKING, events.SIDE_STREAM)
        )
        ends = self._dropped_ends + [(r.call, r.time_ns, r.duration_ns) for r in records if r.flags & HOOKED]
        self._dropped_ends = []
        return len(records), own, others, ends

    def _drop(self, record: DeviceRecord) -> None:
        """The drop counts only once the device is there, or the gap would hide a hang that comes before."""
        if record.event_id:
            self._pool.release(record.event_id)
        if self.queue:
            self.queue[-1].dropped_after += 1
        else:
            self.dropped += 1
        if record.flags & HOOKED:
            self._dropped_ends.append((record.call, None, None))

    def _reached_head(self) -> list[DeviceRecord]:
        """Returns the head of the queue, up to the first START or WAIT that the device has not reached."""
        ordered = (record for record in self.queue if record.phase != END)
        while some := list(islice(ordered, READ_AT_ONCE)):
            self._read(some, in_order=True)
            if any(record.event_id for record in some):
                break
        return list(takewhile(lambda record: record.phase == END or not record.event_id, self.queue))

    def _read(self, records: list[DeviceRecord], in_order: bool) -> None:
        if pending := [record for record in records if record.event_id]:
            self.times.read(pending, in_order)

    def _time(self, record: DeviceRecord) -> None:
        if record.device_ns is not None:
            record.time_ns = self.times.host_ns(record.device_ns)
        if (start := record.start) is None:
            record.order_ns = self.order_ns = max(self.order_ns, record.time_ns)
            return
        record.time_ns = max(record.time_ns or record.queued_ns, start.time_ns)
        record.order_ns = max(record.time_ns, start.order_ns)
        if not (record.flags & FAILED or self._is_true_end(record, start)):
            record.flags |= UNTIMED

    def _is_true_end(self, end: DeviceRecord, start: DeviceRecord) -> bool:
        if end.device_ns is None:
            return False
        if start.wait is None:
            # An end before the start was recorded on a stream that the call has left.
            return start.device_ns is None or end.device_ns >= start.device_ns - 2 * self.times.uncertainty_ns
        # An event after the caller's wait is the end only if the device, not the host, was held up there.
        was_held = start.wait.device_ns is not None and end.device_ns - start.wait.device_ns > BACK_TO_BACK_NS
        return was_held and end.time_ns - end.queued_ns > self.times.uncertainty_ns
