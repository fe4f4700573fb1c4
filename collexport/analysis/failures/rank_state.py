"""Tracks where one rank is in its sequence of calls, and which of them it has not finished."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from collexport.analysis.rank_names import rank_list
from collexport.protocol import events
from collexport.protocol.events import Batch, CallMetadata, Event, Group, Operation, RankIdentity, Stack

MAX_OPEN_CALLS = 1024
MAX_CHANNELS = 8192
KEPT_SAMPLES = 6


@dataclass(eq=False, slots=True)
class IssuedCall:
    """A call that one rank has made. Its times are on the common clock."""

    rank: int
    event: Event
    group: Group
    members: Sequence[int]  # of the group
    metadata: CallMetadata | None
    start_ns: int
    waited_since_ns: int | None
    failed_ns: int | None = None

    @property
    def operation(self) -> Operation:
        return Operation(self.event.operation)

    @property
    def is_message(self) -> bool:
        return self.event.operation in events.POINT_TO_POINT

    @property
    def thread(self) -> str | None:
        return self.metadata and self.metadata.thread

    @property
    def site(self) -> str | None:
        return self.metadata and self.metadata.site

    @property
    def operation_name(self) -> str:
        return "new_group" if self.operation == Operation.NEW_GROUP else self.operation.name

    @property
    def name(self) -> str:
        """This is how messages refer to the call, as in `ALLREDUCE #12 on world`."""
        event, operation = self.event, self.operation
        group = self.group.label if self.group.label != "other" else f"the group of {rank_list(self.members)}"
        if operation == Operation.NEW_GROUP:
            name = f"new_group #{event.sequence}"
        elif self.is_message:
            peer = "any rank" if event.peer == events.NO_PEER else f"rank {event.peer}"
            tag = f" with tag {event.tag}" if event.tag else ""
            name = (
                f"{operation.name} {'to' if operation == Operation.SEND else 'from'} {peer}{tag} on {group}"
            )
        else:
            kind = "collective" if operation == Operation.OTHER else operation.name
            name = f"{kind} #{event.sequence} on {group}"
        return f"the replay of a graph with {name}" if event.flags & events.REPLAY else name

    @property
    def takes_any_source(self) -> bool:
        return self.is_message and self.event.peer == events.NO_PEER

    def is_part_of(self, other: "IssuedCall") -> bool:
        """Returns whether both calls belong to the same collective or message."""
        return (self.channel, self.event.sequence) == (other.channel, other.event.sequence)

    @property
    def partners(self) -> list[int]:
        """The call needs all of these ranks. A receive from any source needs just one of them."""
        if self.is_message and self.event.peer != events.NO_PEER:
            return [self.event.peer]
        ranks = self.metadata.ranks if self.metadata and self.metadata.ranks else self.members
        return [rank for rank in ranks if rank != self.rank] if self.rank in ranks else []

    @property
    def channel(self) -> Hashable:
        """Sequence numbers count within a channel. Both ends of a message get the same value."""
        if not self.is_message:
            return self.group.key
        ends = (self.rank, self.event.peer)
        return self.group.key, ends if self.operation == Operation.SEND else ends[::-1], self.event.tag


class StackSample(NamedTuple):
    time_ns: int
    stack: Stack


class _ChannelCount(NamedTuple):
    calls: int = 0
    gaps: int = 0  # how many gaps the events had before the latest call
    latest_ns: int = 0


class RankState:
    """Follows one rank's events. They may come twice: from the rank's memory, and later in a batch."""

    def __init__(self, source: RankIdentity, world_size: int) -> None:
        self.source = source
        self.open: OrderedDict[int, IssuedCall] = OrderedDict()
        # For each channel, this has the latest call on a GPU that is only presumed to be over.
        self.presumed_over: dict[Hashable, IssuedCall] = {}
        self.last: IssuedCall | None = None
        self.failed: IssuedCall | None = None  # kept until the rank finishes another call
        self.counts: Counter[tuple[str, Operation]] = Counter()  # by group and operation
        self.unseen: dict[str, int] = {}  # by group, the calls made before we began to count
        self.takes_any_source = False
        self.expects_wait = False
        self.expected_until_ns = 0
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
        self._issued: OrderedDict[Hashable, _ChannelCount] = OrderedDict()  # by channel

    def has_issued(self, call: IssuedCall) -> bool | None:
        """Returns whether this rank has made its part of another's call, or None if a gap may hide that."""
        if self.unseen.get(call.group.key, call.group.unseen) != call.group.unseen:
            return None
        count = self._issued.get(call.channel, _ChannelCount())
        if count.calls > call.event.sequence:
            return True
        return False if count.gaps == self._gaps and not self.is_stalled else None

    def still_since_ns(self, call: IssuedCall) -> int:
        """Returns since when the rank has made no progress, supposing that it waits for this call.

        Any later call is progress, unless the main thread is in a collective: then it is only a heartbeat.
        """
        later = call if call.thread == events.MAIN_THREAD and not call.is_message else self.last or call
        return max(call.waited_since_ns or 0, later.start_ns, self._main_moved_ns)

    def latest_ns(self, channel: Hashable) -> int:
        return self._issued.get(channel, _ChannelCount()).latest_ns

    def add(self, batch: Batch, offset_ns: int) -> Iterator[IssuedCall]:
        """Takes in a batch, and yields the calls that begin in it."""
        if batch.source.origin != self.source.origin:
            self.source, self._dropped = batch.source, 0
        if batch.position > self.next_position:
            self._gap()
        groups = {group.index_on_rank: group for group in batch.groups}
        descriptions = {metadata.id: metadata for metadata in batch.descriptions}
        for event in batch.events(since=self.next_position):
            time_ns = event.time_ns + offset_ns
            if event.phase == events.START and event.group in groups:
                yield self._start(event, groups[event.group], descriptions.get(event.description), time_ns)
            elif event.phase in (events.START, events.GAP):
                self._gap()
            elif event.phase in (events.EXPECT, events.UNEXPECT):
                self.expects_wait, self.expected_until_ns = event.phase == events.EXPECT, time_ns
            elif (call := self.open.get(event.call)) and event.phase == events.WAIT:
                call.waited_since_ns = time_ns
            elif call and event.phase == events.END:
                self._end(call, event, time_ns)

        if batch.end_position >= self.next_position:
            self.next_position = batch.end_position
            if self.expects_wait and not batch.expects_wait:
                self.expected_until_ns = max(self.expected_until_ns, batch.until_ns + offset_ns)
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

    def _start(self, event: Event, group: Group, metadata: CallMetadata | None, time_ns: int) -> IssuedCall:
        waited_since_ns = time_ns if event.flags & events.BLOCKING else None
        members = group.ranks or self._world
        call = IssuedCall(self.source.rank, event, group, members, metadata, time_ns, waited_since_ns)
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
        if call.thread in (None, events.MAIN_THREAD, events.TORCH_THREAD):
            self._main_moved_ns = time_ns
        if self.samples and call.thread in (None, self.samples[-1].stack.thread, events.TORCH_THREAD):
            self.samples.clear()
        return call

    def _end(self, call: IssuedCall, event: Event, time_ns: int) -> None:
        del self.open[event.call]
        is_presumed = event.flags & events.OPEN_ENDED and event.flags & events.UNTIMED
        if is_presumed and not call.waited_since_ns and len(self.presumed_over) < MAX_OPEN_CALLS:
            self.presumed_over[call.channel] = call
        if event.peer != call.event.peer:
            call.event = event
            self._count(call)
        if event.flags & events.FAILED and not event.flags & events.REJECTED:
            call.failed_ns = time_ns
            self.failed = self.failed or call
        elif not event.flags & events.UNTIMED:
            self.failed = None

    def _count(self, call: IssuedCall) -> None:
        channel = call.channel
        calls = max(call.event.sequence + 1, self._issued.pop(channel, _ChannelCount()).calls)
        self._issued[channel] = _ChannelCount(calls, self._gaps, call.start_ns)
        if len(self._issued) > MAX_CHANNELS:
            self._issued.popitem(last=False)

    def _gap(self) -> None:
        """Forgets the open calls, since any call may have begun or ended while events were missing."""
        self._gaps += 1
        self.open.clear()
        self.presumed_over.clear()
        self.failed = None
