"""Tracks where one rank is in its sequence of calls, and which of them it has not finished."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from collexport.analysis import bounded
from collexport.analysis.failures.wait_limits import MAX_PLACES, EndedWait
from collexport.analysis.rank_names import rank_list
from collexport.analysis.thresholds import MIN_WAIT_NS
from collexport.protocol import events
from collexport.protocol.events import Batch, CallMetadata, Event, Group, Operation, RankIdentity, Stack
from collexport.protocol.readings import ThreadDump

KEPT_STACKS = 6
# This is as many calls as a rank's queue holds by default.
MAX_UNDESCRIBED_CALLS = 32_768
# Saving and compiling are slow, but they end. A data loader can wait for ever.
SLOW_ACTIVITIES = ("checkpoint", "compiling")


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
    failed_ns: int = 0
    awaits_metadata: bool = False  # a later batch may still bring it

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
    def participants(self) -> Sequence[int]:
        """The call is certain to need these ranks, its own included."""
        if self.takes_any_source:
            return self.members if len(self.members) == 2 else ()
        if self.is_message:
            return self.rank, self.event.peer
        ranks = (self.metadata and self.metadata.ranks) or self.members
        return ranks if self.rank in ranks else ()

    @property
    def partners(self) -> list[int]:
        return [rank for rank in self.participants if rank != self.rank]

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


@dataclass(slots=True)
class _ChannelCount:
    calls: int = 0
    gaps: int = 0  # how many gaps the events had before the latest call
    latest_ns: int = 0
    unseen: int = 0  # as in Group
    seen: Counter[int] = field(default_factory=Counter)  # by operation, the calls whose events have come


_UNUSED = _ChannelCount()


class RankState:
    """Follows one rank's events. They may come twice: from the rank's memory, and later in a batch."""

    def __init__(self, source: RankIdentity, world_size: int, dropped: int = 0) -> None:
        self.source = source
        self.open: OrderedDict[int, IssuedCall] = OrderedDict()
        # For each channel, this has the latest call on a GPU that is only presumed to be over.
        self.presumed_over: OrderedDict[Hashable, IssuedCall] = OrderedDict()
        # These calls came without their metadata, so their fingerprints have not been compared.
        self.undescribed: OrderedDict[int, IssuedCall] = OrderedDict()
        self.ended_waits: deque[EndedWait] = deque(maxlen=MAX_PLACES)  # the long ones, for the reader to take
        self.last: IssuedCall | None = None
        self.failed: IssuedCall | None = None  # kept until the rank finishes another call
        self.takes_any_source = False
        self.has_unseen_calls = False
        self.is_connecting = False  # it is still in `init_process_group`
        self.joining: events.Joining | None = None
        self.keeps_reporting = False  # after its farewell
        self.expects_wait = False
        self.expected_until_ns = 0
        self.samples: deque[StackSample] = deque(maxlen=KEPT_STACKS)
        self._thread_dump: ThreadDump | None = None
        self.moved_ns = 0  # when it last began or ended a call
        self.main_moved_ns = 0  # when its main thread last began one
        self.worked_ns = 0  # when it was last seen working
        self.busy_until_ns = 0  # when it was last seen saving or compiling
        self.behind_ns = 0  # for how long its device has not reached a call that is queued
        self.busy_ns = 0  # for how long its device has had work without a break, as far as we have looked
        self.is_stalled = False  # its driver does not answer
        self.next_position = source.origin
        self._world = range(world_size)
        self._dropped = dropped
        self._gaps = 0
        self._sends_metadata = False  # imported traces have none
        self._issued: OrderedDict[Hashable, _ChannelCount] = OrderedDict()  # by channel
        self._forgotten_ns = -1  # the time of the latest call on a channel that had to make room

    @property
    def stack(self) -> Stack | None:
        return self.samples[-1].stack if self.samples else None

    @property
    def thread_dump(self) -> ThreadDump | None:
        """A dump from before the rank's latest call no longer shows where it is."""
        return self._thread_dump if self._thread_dump and self._thread_dump.taken_ns > self.moved_ns else None

    def lacks_stack(self, is_silent: bool) -> bool:
        """Returns whether a stack is still to come. That of a silent rank needs its agent."""
        return (
            self._thread_dump is not None and self.thread_dump is None if is_silent else len(self.samples) < 2
        )

    @property
    def activity(self) -> events.Activity | None:
        """Any recent sample counts, since a checkpoint of many files is not always inside `torch.save`."""
        return next(filter(None, (sample.stack.activity for sample in self.samples)), None)

    @property
    def is_polling(self) -> bool:
        return self.stack is not None and self.stack.is_polling

    @property
    def pause_place(self) -> Hashable:
        """This names the place of a pause outside any call, which is known only by the call before it."""
        return "after", self.last and self.last.site

    def has_issued(self, call: IssuedCall) -> bool | None:
        """Returns whether this rank has made its part of another's call, or None if a gap may hide that."""
        count = self._issued.get(call.channel, _UNUSED)
        if count is not _UNUSED and count.unseen != call.group.unseen:  # they count from different points
            return None
        if count.calls > call.event.sequence:
            return True
        may_be_forgotten = count is _UNUSED and call.start_ns <= self._forgotten_ns
        return False if count.gaps == self._gaps and not (self.is_stalled or may_be_forgotten) else None

    def calls_like(self, call: IssuedCall) -> int | None:
        """Returns how many calls of that operation the rank has made on the group, if we have seen all."""
        count = self._issued.get(call.channel, _UNUSED)
        is_whole = count.seen.total() == count.calls and count.gaps == self._gaps
        return count.seen[call.operation] if is_whole and (count.calls or self._forgotten_ns < 0) else None

    def count_undescribed(self, since_ns: int) -> int:
        """Counts the calls whose fingerprints are lost, and forgets those that are older than this."""
        while self.undescribed and next(iter(self.undescribed.values())).start_ns < since_ns:
            self.undescribed.popitem(last=False)
        return len(self.undescribed)

    def still_since_ns(self, call: IssuedCall) -> int:
        """Returns since when the rank has made no progress, supposing that it waits for this call.

        Any later call is progress, unless the main thread is in a collective: then it is only a heartbeat.
        """
        later = call if call.thread == events.MAIN_THREAD and not call.is_message else self.last or call
        return max(call.waited_since_ns or 0, later.start_ns, self.main_moved_ns)

    def latest_ns(self, channel: Hashable) -> int:
        return self._issued.get(channel, _UNUSED).latest_ns

    def add(self, batch: Batch, offset_ns: int) -> Iterator[IssuedCall]:
        """Takes in a batch, and yields the calls that begin in it, or whose metadata it brings late."""
        if batch.source.origin != self.source.origin:
            self.source, self._dropped = batch.source, 0
        if batch.position > self.next_position:
            self._gap()
        groups = {group.index_on_rank: group for group in batch.groups}
        descriptions = {metadata.id: metadata for metadata in batch.descriptions}
        self._sends_metadata |= bool(descriptions)
        for event in batch.events() if self.undescribed else ():
            if event.description in descriptions and (late := self.undescribed.pop(event.call, None)):
                late.metadata, late.awaits_metadata = descriptions[event.description], False
                yield late
        for event in batch.events(since=self.next_position):
            time_ns = event.time_ns + offset_ns
            if event.phase == events.START and event.group in groups:
                yield self._start(event, groups[event.group], descriptions.get(event.description), time_ns)
            elif event.phase in (events.START, events.GAP):
                self._gap()
            elif (call := self.open.get(event.call)) and event.phase == events.WAIT:
                call.waited_since_ns = time_ns
            elif call and event.phase == events.END:
                self._end(call, event, time_ns)
            self.moved_ns = max(self.moved_ns, time_ns)
        self._take_status(batch, batch.until_ns + offset_ns)

    def _take_status(self, batch: Batch, until_ns: int) -> None:
        if not self.moved_ns or self.is_connecting or batch.dropped > self._dropped:
            self.moved_ns = until_ns
        self.is_connecting, self.keeps_reporting = batch.is_connecting, batch.keeps_reporting
        self.has_unseen_calls |= bool(batch.unseen_calls)
        joining = batch.joining
        self.joining = joining and joining._replace(since_ns=joining.since_ns + until_ns - batch.until_ns)
        if batch.end_position >= self.next_position:
            self.next_position = batch.end_position
            if self.expects_wait or batch.expects_wait:
                self.expected_until_ns = until_ns
            self.expects_wait = batch.expects_wait
        if batch.dropped > self._dropped:  # a full queue drops the newest, so the gap is at the end
            self._dropped = batch.dropped
            self._gap()
        if batch.device is not None:
            self.behind_ns = max(0, batch.until_ns - (batch.device.behind_since_ns or batch.until_ns))
            self.busy_ns = max(0, batch.until_ns - (batch.device.busy_since_ns or batch.until_ns))
            self.is_stalled = batch.device.is_stalled
        if dump := batch.thread_dump:
            self._thread_dump = dump._replace(
                taken_ns=dump.taken_ns and dump.taken_ns + until_ns - batch.until_ns
            )
        if batch.stack is not None:
            self.samples.append(StackSample(until_ns, batch.stack))
            if batch.stack.activity in SLOW_ACTIVITIES:
                self.busy_until_ns = until_ns
            if batch.stack.is_working:
                self.worked_ns = until_ns

    def _start(self, event: Event, group: Group, metadata: CallMetadata | None, time_ns: int) -> IssuedCall:
        waited_since_ns = time_ns if event.flags & events.BLOCKING else None
        members = group.ranks or self._world
        call = IssuedCall(self.source.rank, event, group, members, metadata, time_ns, waited_since_ns)
        if self.last is not None and (pause_ns := time_ns - max(self.moved_ns, self.worked_ns)) > MIN_WAIT_NS:
            self.ended_waits.append(EndedWait(self.pause_place, pause_ns, time_ns))
        self.last = call
        bounded.put(self.open, event.call, call)
        self._count(call)
        if metadata is None and self._sends_metadata:
            call.awaits_metadata = True
            bounded.put(self.undescribed, event.call, call, MAX_UNDESCRIBED_CALLS)
        self.takes_any_source |= call.takes_any_source
        if call.thread in (None, events.MAIN_THREAD, events.TORCH_THREAD):
            self.main_moved_ns = time_ns
        if call.thread in (
            None,
            self.stack.thread if self.stack else events.MAIN_THREAD,
            events.TORCH_THREAD,
        ):
            self.samples.clear()
            self.worked_ns = 0
        return call

    def _end(self, call: IssuedCall, event: Event, time_ns: int) -> None:
        del self.open[event.call]
        is_presumed = event.flags & events.OPEN_ENDED and event.flags & events.UNTIMED
        if is_presumed and not call.waited_since_ns:
            bounded.put(self.presumed_over, call.channel, call)
        if event.peer != call.event.peer:
            call.event = event
            self._count(call)
        if event.flags & events.FAILED and not event.flags & events.REJECTED:
            call.failed_ns = time_ns
            self.failed = self.failed or call
        elif not event.flags & events.UNTIMED:
            self.failed = None
            if time_ns - call.start_ns > MIN_WAIT_NS:
                self.ended_waits.append(EndedWait(call.site, time_ns - self.still_since_ns(call), time_ns))

    def _count(self, call: IssuedCall) -> None:
        channel = call.channel
        count = self._issued.get(channel) or _ChannelCount()
        count.calls, count.gaps = max(call.event.sequence + 1, count.calls), self._gaps
        count.latest_ns, count.unseen = call.start_ns, call.group.unseen
        count.seen[call.event.operation] += 1
        if forgotten := bounded.put(self._issued, channel, count):
            self._forgotten_ns = forgotten.latest_ns

    def _gap(self) -> None:
        """Forgets the open calls, since any call may have begun or ended while events were missing."""
        self._gaps += 1
        self.open.clear()
        self.presumed_over.clear()
        self.failed = None
