"""Cuts one rank's time into stretches of its own work, and links each to what it had to wait for."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto

from collexport.analysis.slow.matching import Call, Collective
from collexport.analysis.slow.pauses import Pauses
from collexport.analysis.slow.steps import Steps
from collexport.events import BLOCKING, MILLISECOND_NS, NO_BACKWARD, POINT_TO_POINT, UNTIMED

# A `wait()` that returns sooner than this, with everybody there already, did not block.
BLOCKED_NS = MILLISECOND_NS
MAX_UNWAITED = 1024
MAX_LANES = 4096


class Link(Enum):
    """How a stretch follows from the one before it on the path."""

    OWN = auto()  # the rank went straight on
    RELEASED = auto()  # it was waiting, and the previous stretch is that of the last rank to arrive
    BLIND = auto()  # it was waiting, and we cannot tell for whom


@dataclass(eq=False, slots=True)
class Stretch:
    """A rank's own work, up to the moment at which it issues a call or begins to wait for one."""

    call: Call
    end_ns: int
    is_wait: bool
    backward: int
    # The rest is set when the stretch is linked.
    begin_ns: int = 0
    paused_ns: int = 0
    step: int = 0
    previous: "Stretch | None" = None
    link: Link = Link.OWN
    comparable: bool = False  # whether its length is known well enough to set it against its peers'
    cohorts: tuple[list["Work"], ...] = ()

    @property
    def rank(self) -> int:
        return self.call.rank


@dataclass(frozen=True, slots=True)
class Work:
    """What peers need to know of a stretch."""

    rank: int
    begin_ns: int
    end_ns: int
    paused_ns: int
    uncertainty_ns: int


class Timeline:
    def __init__(self, rank: int, arrival_of: Callable[[Call], Stretch | None]) -> None:
        self.rank = rank
        self.pauses = Pauses()
        self.steps = Steps()
        self.unlinked: deque[Stretch] = deque()
        self.head: Stretch | None = None
        self.waited_ns = 0
        self._arrival_of = arrival_of
        self._unwaited: deque[Call] = deque(maxlen=MAX_UNWAITED)
        self._waits_in_sight: set[tuple[int, bool]] = set()
        self._lanes: dict[Hashable, int] = {}
        self._role = 0

    def link_next(self) -> tuple[Stretch, tuple[Hashable, ...]]:
        """Link the oldest unlinked stretch. Returns it with the keys under which to look for its peers."""
        stretch, before = self.unlinked.popleft(), self.head
        self.head = stretch
        call, lane = stretch.call, self._lane(stretch.call)
        if not stretch.is_wait:
            self.steps.note(lane, call.start.nbytes, stretch.backward, stretch.end_ns)
        stretch.step = self.steps.count
        if before is None:
            stretch.begin_ns = stretch.end_ns
            return stretch, ()

        stretch.end_ns = max(stretch.end_ns, before.end_ns)
        stretch.begin_ns, stretch.previous = before.end_ns, before
        stretch.comparable = not (call.start.flags | before.call.start.flags) & UNTIMED
        if awaited := self._awaited(before, stretch):
            self._resume(stretch, before, awaited)
        stretch.paused_ns = self.pauses.total_ns(stretch.begin_ns, stretch.end_ns)

        # Peers run the same program in other groups, or at least go between the same two collectives.
        keys: list[Hashable] = [(self._role, self._position(before), self._position(stretch))]
        if call.start.operation not in POINT_TO_POINT and before.call.start.operation not in POINT_TO_POINT:
            keys.append(
                tuple((s.call.group.key, s.call.start.sequence, s.is_wait) for s in (before, stretch))
            )
        return stretch, tuple(keys)

    def _awaited(self, before: Stretch, stretch: Stretch) -> list[Call]:
        """The calls that the rank waited for between the two."""
        awaited = []
        call = before.call
        if before.is_wait:
            self._waits_in_sight.add(self._habit(call))
        if before.is_wait or call.start.flags & BLOCKING:
            awaited.append(call)
        elif call.start.operation not in POINT_TO_POINT:
            self._unwaited.append(call)

        # DDP waits in C++, where we cannot see it: for its buckets when the backward pass is over,
        # and for other calls at once.
        while self._unwaited:
            call = self._unwaited[0]
            if call.start.backward == stretch.backward != NO_BACKWARD:
                break
            self._unwaited.popleft()
            if not call.waited_for and self._habit(call) not in self._waits_in_sight:
                done_ns = self._done_ns(call)
                if done_ns is None or done_ns <= stretch.end_ns:
                    awaited.append(call)
        return awaited

    def _resume(self, stretch: Stretch, before: Stretch, awaited: list[Call]) -> None:
        """Move the stretch's beginning to the end of the wait, and link it to the rank that ended that."""
        releasers = []
        for call in awaited:
            done_ns, collective = self._done_ns(call), _matched(call)
            if done_ns is None or done_ns > stretch.end_ns:
                stretch.comparable = False
                if collective is None:
                    stretch.link = Link.BLIND
                continue
            stretch.begin_ns = max(stretch.begin_ns, done_ns)
            if collective is not None:
                releasers.append(collective.last_arrival_before(done_ns))
            elif done_ns > before.end_ns:
                stretch.link = Link.BLIND
        if stretch.link is Link.BLIND or not releasers:
            return

        releaser = max(releasers, key=lambda call: call.start_ns)
        self.waited_ns += max(0, releaser.start_ns - before.end_ns)
        if releaser.start_ns < before.end_ns and stretch.begin_ns - before.end_ns < BLOCKED_NS:
            return
        arrival = self._arrival_of(releaser)
        # Paths must lead back in time, whatever the clocks' errors.
        if arrival is not None and arrival.end_ns < stretch.end_ns:
            stretch.previous, stretch.link = arrival, Link.RELEASED
        else:
            stretch.link = Link.BLIND

    def _done_ns(self, call: Call) -> int | None:
        """When the call really ended on this rank."""
        collective = _matched(call)
        if collective is None:
            return call.end_ns
        if call.start.flags & UNTIMED:
            return collective.last_arrival.start_ns
        if call.end_ns is None:
            return collective.first_end_ns if collective.synchronises else None
        if call.held_since_ns is None:
            return call.end_ns
        # Otherwise a pause that begins as the call ends would pass for transfer time.
        arrived_ns = collective.last_arrival_before(call.end_ns).start_ns
        return min(call.end_ns, max(call.held_since_ns, arrived_ns, collective.first_end_ns or 0))

    def _lane(self, call: Call) -> int:
        """Numbers the kinds of call in the order of their first use, so that like programs agree."""
        key = (call.group.key, call.start.operation, call.start.peer)
        if key not in self._lanes and len(self._lanes) < MAX_LANES:
            self._lanes[key] = len(self._lanes)
            self._role = hash((self._role, call.start.operation, len(call.group.ranks or ())))
        return self._lanes.get(key, MAX_LANES)

    def _habit(self, call: Call) -> tuple[int, bool]:
        """Calls that are waited for alike. DDP's buckets share their lane with the user's own all-reduces."""
        return self._lane(call), call.start.backward != NO_BACKWARD

    def _position(self, stretch: Stretch) -> Hashable:
        start = stretch.call.start
        return self._lane(stretch.call), start.tag, start.sequence, stretch.is_wait


def _matched(call: Call) -> Collective | None:
    collective = call.collective
    return collective if collective is not None and collective.complete and collective.plausible else None
