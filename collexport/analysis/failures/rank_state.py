"""Where one rank is in its sequence of calls, and what it is waiting for."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from collexport.protocol.events import (
    BLOCKING,
    END,
    EXPECT,
    FAILED,
    GAP,
    MAIN_THREAD,
    NO_PEER,
    OPEN_ENDED,
    POINT_TO_POINT,
    REJECTED,
    START,
    TORCH_THREAD,
    UNEXPECT,
    UNTIMED,
    WAIT,
    Batch,
    CallMetadata,
    Event,
    Group,
    Operation,
    RankIdentity,
    Stack,
)

MAX_OPEN_CALLS = 1024
MAX_CHANNELS = 8192
KEPT_SAMPLES = 6


@dataclass(eq=False, slots=True)
class IssuedCall:
    """One rank's call. Times are on the hub's clock."""

    rank: int
    event: Event
    group: Group
    members: Sequence[int]  # of the group
    description: CallMetadata | None
    start_ns: int
    waited_since_ns: int | None
    failed_ns: int | None = None

    @property
    def operation(self) -> Operation:
        return Operation(self.event.operation)

    @property
    def is_message(self) -> bool:
        return self.event.operation in POINT_TO_POINT

    @property
    def thread(self) -> str | None:
        return self.description and self.description.thread

    @property
    def takes_any_source(self) -> bool:
        return self.is_message and self.event.peer == NO_PEER

    def is_part_of(self, other: "IssuedCall") -> bool:
        """Whether both belong to one collective or message."""
        return (self.channel, self.event.sequence) == (other.channel, other.event.sequence)

    @property
    def partners(self) -> list[int]:
        """The ranks that it needs; for a receive from any source, those of which it needs one."""
        if self.is_message and self.event.peer != NO_PEER:
            return [self.event.peer]
        ranks = self.description.ranks if self.description and self.description.ranks else self.members
        return [rank for rank in ranks if rank != self.rank] if self.rank in ranks else []

    @property
    def channel(self) -> Hashable:
        """What the sequence number counts, named alike by both ends of a message."""
        if not self.is_message:
            return self.group.key
        ends = (self.rank, self.event.peer)
        return self.group.key, ends if self.operation == Operation.SEND else ends[::-1], self.event.tag


@dataclass(frozen=True, slots=True)
class StackSample:
    time_ns: int
    stack: Stack


class _Count(NamedTuple):
    calls: int = 0
    gaps: int = 0  # until the latest call
    latest_ns: int = 0


class RankState:
    """It may be given the same events twice: from the rank's memory, and later in a batch."""

    def __init__(self, source: RankIdentity, world_size: int) -> None:
        self.source = source
        self.open: OrderedDict[int, IssuedCall] = OrderedDict()
        # By channel, the latest call on a device that is only presumed to be over.
        self.presumed_over: dict[Hashable, IssuedCall] = {}
        self.last: IssuedCall | None = None
        self.failed: IssuedCall | None = None  # if the rank has finished no call since
        self.counts: Counter[tuple[str, Operation]] = Counter()  # by group
        self.unseen: dict[str, int] = {}  # by group
        self.takes_any_source = False
        self.expects_wait = False
        self.excused_until_ns = 0
        self.samples: deque[StackSample] = deque(maxlen=KEPT_SAMPLES)
        self.busy_until_ns = 0  # when it was last seen saving or compiling
        self.behind_ns = 0  # for how long its device has not reached a call that is queued
        self.busy_ns = 0  # for how long its device has had work without a break, as far as we have looked
        self.is_stalled = False  # its driver does not answer
        self.next_position = source.origin
        self._world = range(world_size)
        self._dropped = 0
        self._gaps = 0
        self._main_moved_ns = 0
        self._issued: OrderedDict[Hashable, _Count] = OrderedDict()  # by channel

    def has_issued(self, call: IssuedCall) -> bool | None:
        """Whether this rank has made the counterpart of another's call. None if a gap may hide it."""
        if self.unseen.get(call.group.key, call.group.unseen) != call.group.unseen:
            return None
        count = self._issued.get(call.channel, _Count())
        if count.calls > call.event.sequence:
            return True
        return False if count.gaps == self._gaps and not self.is_stalled else None

    def still_since_ns(self, call: IssuedCall) -> int:
        """Since when the rank has not moved, if it waits for this call.

        Any later call is a move, unless the main thread is in a collective: then it is only a heartbeat.
        """
        later = call if call.thread == MAIN_THREAD and not call.is_message else self.last or call
        return max(call.waited_since_ns or 0, later.start_ns, self._main_moved_ns)

    def latest_ns(self, channel: Hashable) -> int:
        return self._issued.get(channel, _Count()).latest_ns

    def add(self, batch: Batch, offset_ns: int) -> Iterator[IssuedCall]:
        """Yields the new calls."""
        if batch.source.origin != self.source.origin:
            self.source, self._dropped = batch.source, 0
        if batch.position > self.next_position:
            self._gap()
        groups = {group.index_on_rank: group for group in batch.groups}
        descriptions = {description.id: description for description in batch.descriptions}
        for event in batch.events(since=self.next_position):
            time_ns = event.time_ns + offset_ns
            if event.phase == START and event.group in groups:
                yield self._start(event, groups[event.group], descriptions.get(event.description), time_ns)
            elif event.phase in (START, GAP):
                self._gap()
            elif event.phase in (EXPECT, UNEXPECT):
                self.expects_wait, self.excused_until_ns = event.phase == EXPECT, time_ns
            elif (call := self.open.get(event.call)) and event.phase == WAIT:
                call.waited_since_ns = time_ns
            elif call and event.phase == END:
                self._end(call, event, time_ns)

        if batch.end_position >= self.next_position:
            self.next_position = batch.end_position
            if self.expects_wait and not batch.expects_wait:
                self.excused_until_ns = max(self.excused_until_ns, batch.until_ns + offset_ns)
            self.expects_wait = batch.expects_wait
        if batch.dropped > self._dropped:  # a full queue drops the newest, so the gap is at the end
            self._dropped = batch.dropped
            self._gap()
        if batch.device is not None:
            self.behind_ns = max(0, batch.until_ns - (batch.device.behind_since_ns or batch.until_ns))
            self.busy_ns = max(0, batch.until_ns - (batch.device.busy_since_ns or batch.until_ns))
            self.is_stalled = batch.device.is_stalled
        if batch.stack is not None:
            self.samples.append(StackSample(batch.until_ns + offset_ns, batch.stack))
            if batch.stack.activity in ("checkpoint", "compiling"):
                self.busy_until_ns = batch.until_ns + offset_ns

    def _start(
        self, event: Event, group: Group, description: CallMetadata | None, time_ns: int
    ) -> IssuedCall:
        waited_since_ns = time_ns if event.flags & BLOCKING else None
        members = group.ranks or self._world
        call = IssuedCall(self.source.rank, event, group, members, description, time_ns, waited_since_ns)
        self.last = self.open[event.call] = call
        if len(self.open) > MAX_OPEN_CALLS:
            self.open.popitem(last=False)
        if len(self.unseen) < MAX_CHANNELS:
            self.unseen[group.key] = group.unseen
            self.counts[group.key, call.operation] += 1
        if call.takes_any_source:
            self.takes_any_source = True
        else:
            self._count(call)
        if call.thread in (None, MAIN_THREAD, TORCH_THREAD):
            self._main_moved_ns = time_ns
        if self.samples and call.thread in (None, self.samples[-1].stack.thread, TORCH_THREAD):
            self.samples.clear()
        return call

    def _end(self, call: IssuedCall, event: Event, time_ns: int) -> None:
        del self.open[event.call]
        is_presumed = (
            event.flags & (OPEN_ENDED | UNTIMED) == OPEN_ENDED | UNTIMED and not call.waited_since_ns
        )
        if is_presumed and len(self.presumed_over) < MAX_OPEN_CALLS:
            self.presumed_over[call.channel] = call
        if event.peer != call.event.peer:
            call.event = event
            self._count(call)
        if event.flags & FAILED and not event.flags & REJECTED:
            call.failed_ns = time_ns
            self.failed = self.failed or call
        elif not event.flags & UNTIMED:
            self.failed = None

    def _count(self, call: IssuedCall) -> None:
        channel = call.channel
        calls = max(call.event.sequence + 1, self._issued.pop(channel, _Count()).calls)
        self._issued[channel] = _Count(calls, self._gaps, call.start_ns)
        if len(self._issued) > MAX_CHANNELS:
            self._issued.popitem(last=False)

    def _gap(self) -> None:
        """Any call may have been made or finished meanwhile."""
        self._gaps += 1
        self.open.clear()
        self.presumed_over.clear()
        self.failed = None
