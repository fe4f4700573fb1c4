"""Turns the records of queued calls into events, as the device reaches them. It never waits for that."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, takewhile
from operator import attrgetter

from collexport.probe.device.event_pool import POOL_SIZE, EventPool
from collexport.probe.device.event_times import DeviceRecord, PollingSource, TimestampSource
from collexport.protocol.events import DEVICE, END, FAILED, LEAD_SHIFT, START, UNTIMED, WAIT

# On a device that has not waited, the events before and after a wait are no further apart than this.
BACK_TO_BACK_NS = 100_000
READ_AT_ONCE = 256


class EventReader:
    """Hands out STARTs and WAITs in program order, which is the same on all ranks."""

    def __init__(
        self, pool: EventPool, times: TimestampSource | PollingSource, on_dropped: Callable[[int, int], None]
    ) -> None:
        """`on_dropped` gets the phase and the call of each record that is dropped for lack of an event."""
        self.times = times
        self.dropped = 0  # as of the records that were handed out
        self._pool = pool
        self._on_dropped = on_dropped
        self._queue: deque[DeviceRecord] = deque()
        self._ends: list[DeviceRecord] = []  # of calls that the device has reached
        self._starts: dict[int, DeviceRecord] = {}  # of calls that have no END yet
        self._order_ns = 0

    @property
    def is_idle(self) -> bool:
        return not (self._queue or self._ends)

    @property
    def behind_since_ns(self) -> int | None:
        """The time at which the host queued the first record that the device has not reached."""
        return self._queue[0].queued_ns if self._queue else None

    def add(self, records: Iterable[Sequence[int]], needs_events: bool) -> None:
        for phase, queued_ns, flags, backward, call, *rest in records:
            event_id, flags = divmod(flags, 1 << LEAD_SHIFT)
            record = DeviceRecord(phase, queued_ns, flags, event_id, backward, call, rest, queued_ns)
            if phase == END:
                record.start = self._starts.pop(call, None)
            lacks_event = needs_events and not (event_id or flags & (UNTIMED | FAILED))
            if lacks_event or (phase == END and record.start is None):
                self._drop(record)
                continue
            if phase == START:
                self._starts[call] = record
                if len(self._starts) > POOL_SIZE:
                    del self._starts[next(iter(self._starts))]
            elif phase == WAIT and call in self._starts:
                self._starts[call].wait = record
            self._queue.append(record)

    def reached(self) -> list[DeviceRecord]:
        passed = self._reached_head()
        open_ends = self._ends + [record for record in passed if record.phase == END]
        self._read(open_ends, in_order=False)
        ends = [end for end in open_ends if not end.event_id]
        self._ends = [end for end in open_ends if end.event_id]
        for _ in passed:
            self.dropped += self._queue.popleft().dropped_after
        records = [record for record in passed if record.phase != END]
        for record in (*records, *ends):
            self._time(record)
        return sorted(records + ends, key=attrgetter("order_ns"))

    def flush(self) -> list[DeviceRecord]:
        """Returns all records that are left, with the host's times instead of the device's."""
        records = sorted((*self._queue, *self._ends), key=attrgetter("queued_ns"))
        self.dropped += sum(record.dropped_after for record in self._queue)
        self._queue, self._ends = deque(), []
        for record in records:
            record.time_ns, record.flags = record.queued_ns, (record.flags | UNTIMED) & ~DEVICE
            if record.event_id:
                self._pool.release(record.event_id)
        return records

    def _drop(self, record: DeviceRecord) -> None:
        """The drop counts only once the device is there, or the gap would hide a hang that comes before."""
        if record.event_id:
            self._pool.release(record.event_id)
        if self._queue:
            self._queue[-1].dropped_after += 1
        else:
            self.dropped += 1
        self._on_dropped(record.phase, record.call)

    def _reached_head(self) -> list[DeviceRecord]:
        """Returns the head of the queue, up to the first START or WAIT that the device has not reached."""
        ordered = (record for record in self._queue if record.phase != END)
        while some := list(islice(ordered, READ_AT_ONCE)):
            self._read(some, in_order=True)
            if any(record.event_id for record in some):
                break
        return list(takewhile(lambda record: record.phase == END or not record.event_id, self._queue))

    def _read(self, records: list[DeviceRecord], in_order: bool) -> None:
        if pending := [record for record in records if record.event_id]:
            self.times.read(pending, in_order)

    def _time(self, record: DeviceRecord) -> None:
        if record.device_ns is not None:
            record.time_ns = self.times.host_ns(record.device_ns)
        if (start := record.start) is None:
            record.order_ns = self._order_ns = max(self._order_ns, record.time_ns)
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
