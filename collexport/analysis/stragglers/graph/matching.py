"""Finds the calls on different ranks that belong to one collective or one message."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from collexport.protocol import events
from collexport.protocol.events import INEXACT, NO_PEER, POINT_TO_POINT, Event, Group, Operation, Pause

# At most this many collectives are kept that lack a member, which may not report or have dropped the event.
MAX_UNMATCHED = 50_000
# How long after the path has passed a collective its missing calls may still come.
UNMATCHED_NS = 30 * events.SECOND_NS

# Looked up once: enums are slow, and these are needed for every call.
_OPERATIONS, _SEND = {int(operation): operation for operation in Operation}, Operation.SEND


@dataclass(eq=False, slots=True)
class RankCall:
    """Describes one rank's part in a collective, on the hub's clock."""

    rank: int
    start: Event
    group: Group
    start_ns: int
    uncertainty_ns: int
    dropped: int  # the rank's drop count at the time
    end_ns: int | None = None  # None while it runs, and for good if its end is not known
    delayed_since_ns: int | None = None  # the start of a GC pause that may have delayed `end_ns`
    ended_by_ns: int | None = None  # on a device, a time by which it had ended, if that is all that is known
    kind_id: int = -1  # the same for a rank's calls with one group, operation and peer
    has_ended: bool = False
    wait_ns: int | None = None  # when the rank began to wait for it, if that was seen
    collective: "Collective | None" = None
    replayed_with: Sequence["RankCall"] = ()  # the rank's calls in the same replay of a CUDA graph

    @property
    def matched(self) -> "Collective | None":
        """Returns the call's collective, if that has all its members and they fit together."""
        collective = self.collective
        return collective if collective is not None and collective.complete and collective.plausible else None

    def done_ns(self) -> int | None:
        """Estimates when the call really ended on this rank, since its timestamp may be missing or late."""
        if (collective := self.matched) is None:
            return self.end_ns
        last_ns = collective.last_arrival.start_ns
        if self.start.flags & events.UNTIMED:
            return last_ns
        if self.end_ns is None and self.start.flags & events.DEVICE:
            # The transfer then passes for work, but on all members alike.
            done_ns = (collective.synchronises and collective.first_end_ns) or last_ns
            return min(done_ns, self.ended_by_ns or done_ns)
        if self.end_ns is None:
            return collective.first_end_ns if collective.synchronises else None
        if self.delayed_since_ns is None:
            return self.end_ns
        # Otherwise a pause that begins as the call ends would pass for transfer time.
        arrived_ns = collective.last_arrival_before(self.end_ns).start_ns
        return min(self.end_ns, max(self.delayed_since_ns, arrived_ns, collective.first_end_ns or 0))


class Collective:
    """Holds the calls of all members, or of a message's two ends. Until `complete`, only `calls` counts."""

    # These three are filled in if a late arrival at this collective lies on the critical path.
    delay_ns = 0
    late_rank: int | None = None
    pauses: tuple[Pause, ...] = ()

    complete = False
    _is_exact = True  # if not, a member may have come later than it seems
    last_arrival: RankCall
    last_seen: RankCall  # the last of `calls`
    nbytes: int
    uncertainty_ns: int  # how wrong a comparison of two members' times can be
    _ending: tuple[int | None, bool] | None = None
    _last_launched: "Collective | None" = None

    def __init__(self, operation: Operation, group_label: str, sequence: int, members: Sequence[int]) -> None:
        self.operation = operation
        self.group_label = group_label
        self.sequence = sequence
        self.members = members
        self.synchronises = operation in events.SYNCHRONISING
        self.calls: dict[int, RankCall] = {}

    def add(self, call: RankCall) -> None:
        call.collective = self
        if call.rank in self.calls:  # the call was fetched before, and was forgotten at a gap
            return
        if not self.calls:
            self.last_arrival, self.last_seen, self.nbytes, self.uncertainty_ns = call, call, 0, 0
        if call.start_ns > self.last_seen.start_ns:
            self.last_seen = call
        if call.start_ns > self.last_arrival.start_ns or call.rank == self.last_arrival.rank:
            self.last_arrival = self.last_seen
        if call.start.nbytes > self.nbytes:
            self.nbytes = call.start.nbytes
        if 2 * call.uncertainty_ns > self.uncertainty_ns:
            self.uncertainty_ns = 2 * call.uncertainty_ns
        if call.start.flags & INEXACT:
            self._is_exact = False
        self.calls[call.rank] = call
        self.complete |= len(self.calls) == len(self.members)

    def close(self, own: RankCall, last_rank: int, last_ns: int) -> None:
        """Completes a collective of which calls were not fetched. A copy of `own` may stand for the last."""
        self.complete = True
        if last_rank not in self.calls and last_ns > self.last_arrival.start_ns:
            self.last_arrival = RankCall(last_rank, own.start, own.group, last_ns, own.uncertainty_ns, 0)
            self.last_arrival.collective = self

    @property
    def unseen_ns(self) -> int:
        """Returns how much later the last member came than the last of those that were fetched."""
        return self.last_arrival.start_ns - self.last_seen.start_ns

    @property
    def first_end_ns(self) -> int | None:
        """Returns the earliest reliable end. It is cached on first use, after some member has gone on."""
        return (self._ending or self._check_ends())[0]

    @property
    def plausible(self) -> bool:
        """Returns False if the calls cannot belong together, as when ranks began to count at other points."""
        return self.operation in POINT_TO_POINT or (self._ending or self._check_ends())[1]

    @property
    def has_known_last(self) -> bool:
        """Returns whether no member can have come much later than `last_arrival`. None can after the end."""
        if self._is_exact:
            return True
        end_ns = self.first_end_ns if self.synchronises else None
        return end_ns is not None and end_ns - self.last_arrival.start_ns <= 2 * self.uncertainty_ns

    def _check_ends(self) -> tuple[int | None, bool]:
        calls, earliest_ns = self.calls.values(), self.last_arrival.start_ns - self.uncertainty_ns
        ends = (call.end_ns for call in calls if call.delayed_since_ns is None)
        first_ns = min((end_ns for end_ns in ends if end_ns is not None), default=None)
        is_in_order = not self.synchronises or first_ns is None or first_ns >= earliest_ns
        self._ending = first_ns, is_in_order and all(call.start.operation == self.operation for call in calls)
        return self._ending

    def last_launched(self) -> "Collective":
        """Returns the collective of this CUDA graph replay that was launched last, which delays the rest."""
        if self._last_launched is None:
            parts, unvisited = {self: None}, [self]
            while unvisited:
                for call in unvisited.pop().calls.values():
                    for part in (other.collective for other in call.replayed_with):
                        if part is not None and part.complete and part not in parts:
                            parts[part] = None
                            unvisited.append(part)
            last = max(parts, key=lambda part: part.last_arrival.start_ns)
            for part in parts:
                part._last_launched = last
        return self._last_launched or self

    def last_arrival_before(self, time_ns: int) -> RankCall:
        """Returns the last call that a member ending at `time_ns` can have waited for.

        That is not always `last_arrival`: the root of a broadcast, for one, need not wait for anybody.
        """
        limit_ns = time_ns + self.uncertainty_ns
        if self.last_arrival.start_ns <= limit_ns:
            return self.last_arrival
        return max(self.calls.values(), key=lambda call: (call.start_ns <= limit_ns, call.start_ns))


class Matcher:
    def __init__(self, world_size: int) -> None:
        self._world = range(world_size)
        self._unmatched: OrderedDict[Hashable, Collective] = OrderedDict()

    def join(self, call: RankCall, event: Event) -> Collective | None:
        """Puts the call with its counterparts. Returns the collective if this call has completed it."""
        operation = _OPERATIONS[event.operation]
        members = call.group.ranks or self._world
        key: Hashable = (call.group.key, event.sequence)
        if operation in POINT_TO_POINT:
            if event.peer == NO_PEER:
                return None
            members = (call.rank, event.peer) if operation is _SEND else (event.peer, call.rank)
            key = (call.group.key, event.sequence, members, event.tag)
            operation = _SEND

        collective = self._unmatched.get(key)
        if collective is None:
            collective = Collective(operation, call.group.label, event.sequence, members)
            self._unmatched[key] = collective
            if len(self._unmatched) > MAX_UNMATCHED:
                self._unmatched.popitem(last=False)
        was_complete = collective.complete
        collective.add(call)
        if len(collective.calls) == len(members):
            del self._unmatched[key]
        return collective if collective.complete and not was_complete else None

    def forget(self, analysed_ns: int) -> None:
        """A collective that is complete without all its calls stays only while others may be fetched."""
        while oldest := next(iter(self._unmatched.values()), None):
            if oldest.last_arrival.start_ns >= analysed_ns - (0 if oldest.complete else UNMATCHED_NS):
                break
            self._unmatched.popitem(last=False)
