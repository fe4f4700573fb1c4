"""Finds the calls on different ranks that belong to one collective or one message."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from collexport.events import NO_PEER, POINT_TO_POINT, Event, Group, Operation, Pause

# Collectives that still lack a member, such as a rank that does not report or has dropped the event.
MAX_UNMATCHED = 50_000

# In these, every member needs something from every other, so nobody ends before the last arrives.
SYNCHRONISING = frozenset(
    {Operation.ALLGATHER, Operation.ALLREDUCE, Operation.BARRIER, Operation.REDUCE_SCATTER}
)


@dataclass(eq=False, slots=True)
class Call:
    """One rank's part in a collective, on the hub's clock."""

    rank: int
    start: Event
    group: Group
    start_ns: int
    uncertainty_ns: int
    dropped: int  # the rank's drop count at the time
    end_ns: int | None = None  # None while it runs, and for good if its end is not known
    held_since_ns: int | None = None  # the start of a GC pause that may have delayed the stamp on the end
    over: bool = False
    waited_for: bool = False
    collective: "Collective | None" = None


@dataclass(eq=False)
class Collective:
    """A message counts as a collective of two. The properties are for use once it is complete."""

    operation: Operation
    group_label: str
    sequence: int
    members: Sequence[int]
    calls: dict[int, Call] = field(default_factory=dict)
    # Filled in if a late arrival here lies on the critical path.
    delay_ns: int = 0
    late_rank: int | None = None
    pauses: list[Pause] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return len(self.calls) == len(self.members)

    @property
    def synchronises(self) -> bool:
        return self.operation in SYNCHRONISING

    @cached_property
    def last_arrival(self) -> Call:
        return max(self.calls.values(), key=lambda call: call.start_ns)

    @cached_property
    def nbytes(self) -> int:
        return max(call.start.nbytes for call in self.calls.values())

    @cached_property
    def first_end_ns(self) -> int | None:
        """The earliest trustworthy end known when first asked, which is after some member has gone on."""
        ends = (call.end_ns for call in self.calls.values() if call.held_since_ns is None)
        return min((end_ns for end_ns in ends if end_ns is not None), default=None)

    @cached_property
    def uncertainty_ns(self) -> int:
        """How wrong a comparison of two members' times can be."""
        return 2 * max(call.uncertainty_ns for call in self.calls.values())

    @cached_property
    def plausible(self) -> bool:
        """False if these calls cannot belong together, as when ranks began to count at different points."""
        if self.operation in POINT_TO_POINT:
            return True
        if any(call.start.operation != self.operation for call in self.calls.values()):
            return False
        if not self.synchronises or self.first_end_ns is None:
            return True
        return self.first_end_ns >= self.last_arrival.start_ns - self.uncertainty_ns

    def last_arrival_before(self, time_ns: int) -> Call:
        """Whom a member that ended at `time_ns` can have waited for. The root of a broadcast need not."""
        limit_ns = time_ns + self.uncertainty_ns
        if self.last_arrival.start_ns <= limit_ns:
            return self.last_arrival
        return max(self.calls.values(), key=lambda call: (call.start_ns <= limit_ns, call.start_ns))


class Matcher:
    def __init__(self, world_size: int) -> None:
        self._world = range(world_size)
        self._unmatched: OrderedDict[Hashable, Collective] = OrderedDict()

    def join(self, call: Call, event: Event) -> Collective | None:
        """Put the call with its counterparts. Returns the collective if that has completed it."""
        operation = Operation(event.operation)
        members = call.group.ranks or self._world
        key: Hashable = (call.group.key, event.sequence)
        if operation in POINT_TO_POINT:
            if event.peer == NO_PEER:
                return None
            members = (call.rank, event.peer) if operation == Operation.SEND else (event.peer, call.rank)
            key = (call.group.key, event.sequence, members, event.tag)
            operation = Operation.SEND

        collective = self._unmatched.get(key)
        if collective is None:
            collective = self._unmatched[key] = Collective(
                operation, call.group.label, event.sequence, members
            )
            if len(self._unmatched) > MAX_UNMATCHED:
                self._unmatched.popitem(last=False)
        collective.calls[call.rank] = call
        call.collective = collective
        return self._unmatched.pop(key) if collective.complete else None

    def forget(self, before_ns: int) -> None:
        while (
            self._unmatched
            and next(iter(next(iter(self._unmatched.values())).calls.values())).start_ns < before_ns
        ):
            self._unmatched.popitem(last=False)
