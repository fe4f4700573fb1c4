"""Finds the calls on different ranks that belong to one collective or one message."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from collexport.protocol.events import (
    INEXACT,
    NO_PEER,
    POINT_TO_POINT,
    SYNCHRONISING,
    Event,
    Group,
    Operation,
    Pause,
)

# Collectives that still lack a member, such as a rank that does not report or has dropped the event.
MAX_UNMATCHED = 50_000

# Looked up once: enums are slow, and these are needed for every call.
_OPERATIONS, _SEND = {int(operation): operation for operation in Operation}, Operation.SEND


@dataclass(eq=False, slots=True)
class RankCall:
    """One rank's part in a collective, on the hub's clock."""

    rank: int
    start: Event
    group: Group
    start_ns: int
    uncertainty_ns: int
    dropped: int  # the rank's drop count at the time
    end_ns: int | None = None  # None while it runs, and for good if its end is not known
    held_since_ns: int | None = None  # the start of a GC pause that may have delayed the stamp on the end
    over_ns: int | None = None  # on a device, a time by which it had ended, if that is all that is known
    lane: int = -1  # which kind of call it is on its rank
    over: bool = False
    waited_for: bool = False
    collective: "Collective | None" = None
    replayed_with: Sequence["RankCall"] = ()  # all that stand for one replay of a graph on this rank


class Collective:
    """A message counts as a collective of two. But for `calls`, all is for use once it is complete."""

    # Filled in if a late arrival here lies on the critical path.
    delay_ns = 0
    late_rank: int | None = None
    pauses: tuple[Pause, ...] = ()

    complete = False
    _is_exact = True  # else a member may have come later than it seems
    last_arrival: RankCall
    nbytes: int
    uncertainty_ns: int  # how wrong a comparison of two members' times can be
    _ending: tuple[int | None, bool] | None = None
    _last_launched: "Collective | None" = None

    def __init__(self, operation: Operation, group_label: str, sequence: int, members: Sequence[int]) -> None:
        self.operation = operation
        self.group_label = group_label
        self.sequence = sequence
        self.members = members
        self.synchronises = operation in SYNCHRONISING
        self.calls: dict[int, RankCall] = {}

    def add(self, call: RankCall) -> None:
        call.collective = self
        if call.rank in self.calls:  # an excerpt has had it before, and has since lost track of it
            return
        if not self.calls:
            self.last_arrival, self.nbytes, self.uncertainty_ns = call, 0, 0
        elif call.start_ns > self.last_arrival.start_ns or call.rank == self.last_arrival.rank:
            self.last_arrival = call
        if call.start.nbytes > self.nbytes:
            self.nbytes = call.start.nbytes
        if 2 * call.uncertainty_ns > self.uncertainty_ns:
            self.uncertainty_ns = 2 * call.uncertainty_ns
        if call.start.flags & INEXACT:
            self._is_exact = False
        self.calls[call.rank] = call
        self.complete |= len(self.calls) == len(self.members)

    def close(self, own: RankCall, last_rank: int, last_ns: int) -> None:
        """All have come, but their calls may be left out. A copy of `own` then stands for the last."""
        self.complete = True
        if last_rank not in self.calls:
            self.last_arrival = RankCall(last_rank, own.start, own.group, last_ns, own.uncertainty_ns, 0)
            self.last_arrival.collective = self

    @property
    def first_end_ns(self) -> int | None:
        """The earliest trustworthy end known when first asked, which is after some member has gone on."""
        return (self._ending or self._look_at_ends())[0]

    @property
    def plausible(self) -> bool:
        """False if these calls cannot belong together, as when ranks began to count at different points."""
        return self.operation in POINT_TO_POINT or (self._ending or self._look_at_ends())[1]

    @property
    def has_known_last(self) -> bool:
        """Whether no member can have come much after the one that seems last. None can after the end."""
        if self._is_exact:
            return True
        end_ns = self.first_end_ns if self.synchronises else None
        return end_ns is not None and end_ns - self.last_arrival.start_ns <= 2 * self.uncertainty_ns

    def _look_at_ends(self) -> tuple[int | None, bool]:
        calls, earliest_ns = self.calls.values(), self.last_arrival.start_ns - self.uncertainty_ns
        ends = (call.end_ns for call in calls if call.held_since_ns is None)
        first_ns = min((end_ns for end_ns in ends if end_ns is not None), default=None)
        is_in_order = not self.synchronises or first_ns is None or first_ns >= earliest_ns
        self._ending = first_ns, is_in_order and all(call.start.operation == self.operation for call in calls)
        return self._ending

    def last_launched(self) -> "Collective":
        """Returns the part of its replay that was launched last, since a graph passes on a delay."""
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
        """Whom a member that ended at `time_ns` can have waited for. The root of a broadcast need not."""
        limit_ns = time_ns + self.uncertainty_ns
        if self.last_arrival.start_ns <= limit_ns:
            return self.last_arrival
        return max(self.calls.values(), key=lambda call: (call.start_ns <= limit_ns, call.start_ns))


class Matcher:
    def __init__(self, world_size: int) -> None:
        self._world = range(world_size)
        self._unmatched: OrderedDict[Hashable, Collective] = OrderedDict()

    def join(self, call: RankCall, event: Event) -> Collective | None:
        """Put the call with its counterparts. Returns the collective if that has completed it."""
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
            collective = self._unmatched[key] = Collective(
                operation, call.group.label, event.sequence, members
            )
            if len(self._unmatched) > MAX_UNMATCHED:
                self._unmatched.popitem(last=False)
        was_complete = collective.complete
        collective.add(call)
        if len(collective.calls) == len(members):
            del self._unmatched[key]
        return collective if collective.complete and not was_complete else None

    def forget(self, before_ns: int) -> None:
        while (
            self._unmatched
            and next(iter(next(iter(self._unmatched.values())).calls.values())).start_ns < before_ns
        ):
            self._unmatched.popitem(last=False)
