"""Cuts one rank's time into stretches of its own work, and links each to what it had to wait for."""

from collections import deque
from collections.abc import Callable, Hashable
from operator import attrgetter

from collexport.analysis.stragglers.attribution.profile import Samples
from collexport.analysis.stragglers.attribution.transfer_times import Transfers
from collexport.analysis.stragglers.graph.gc_pauses import Pauses
from collexport.analysis.stragglers.graph.gpu_overlap import SideCalls
from collexport.analysis.stragglers.graph.matching import Collective, RankCall
from collexport.analysis.stragglers.graph.pipelines import Stage
from collexport.analysis.stragglers.graph.segment import Dependency, Link, Segment, Slowdown
from collexport.analysis.stragglers.graph.steps import Steps
from collexport.protocol.events import (
    BLOCKING,
    DEVICE,
    MILLISECOND_NS,
    NO_BACKWARD,
    POINT_TO_POINT,
    REPLAY,
    SIDE_STREAM,
    UNSEEN_WAIT,
    UNTIMED,
)

# A `wait()` that returns sooner than this, with everybody there already, did not block.
BLOCKED_NS = MILLISECOND_NS
MAX_UNWAITED = 1024
MAX_LANES = 4096
_START = attrgetter("start_ns")


class Timeline:
    def __init__(self, rank: int, arrival_of: Callable[[RankCall], Segment | None]) -> None:
        self.rank = rank
        self.pauses = Pauses()
        self.samples = Samples(self.pauses)
        self.steps = Steps()
        self.stage: Stage | None = None
        self.unlinked: deque[Segment] = deque()
        self.head: Segment | None = None
        self.waited_ns = 0
        self.is_excerpted = False  # then its waits are counted elsewhere
        self._arrival_of = arrival_of
        self._transfers = Transfers()
        self._unwaited: deque[RankCall] = deque(maxlen=MAX_UNWAITED)
        self._in_flight: list[RankCall] = []
        self._side_calls = SideCalls()
        self._together: list[RankCall] = []
        self._waits_in_sight: set[tuple[int, bool]] = set()
        self._lanes: dict[Hashable, int] = {}
        self._role = 0
        self._position: Hashable = None  # of the head, in the program

    def learn_from(self, other: "Timeline") -> None:
        """A few stretches do not show which calls are waited for in sight. A like program's do."""
        if other._role == self._role:
            self._waits_in_sight |= other._waits_in_sight

    def add(self, stretch: Segment) -> None:
        """A device's events come a little late, after those of the host's calls that followed them."""
        later = 0
        for other in reversed(self.unlinked) if stretch.lead_ns is not None else ():
            if other.lead_ns is not None or other.end_ns <= stretch.end_ns:
                break
            later += 1
        self.unlinked.insert(len(self.unlinked) - later, stretch)

    def link_next(self) -> tuple[Segment, tuple[Hashable, ...]]:
        """Link the oldest unlinked stretch. Returns it with the keys under which to look for its peers."""
        stretch, before = self.unlinked.popleft(), self.head
        self.head, call = stretch, stretch.call
        if stretch.opens:
            before = None
            self._unwaited.clear()
        start, is_message = call.start, call.start.operation in POINT_TO_POINT
        if not stretch.is_wait:
            call.lane = self.lane(call)
            self.steps.note(call.lane, start.nbytes, is_message, stretch.backward, stretch.end_ns)
        left, self._position = self._position, (call.lane, start.tag, start.sequence, stretch.is_wait)
        stretch.step, stretch.flush = self.steps.count, self.steps.flushes
        if before is None:
            stretch.begin_ns = stretch.ready_ns = stretch.end_ns
            return stretch, ()

        stretch.end_ns = max(stretch.end_ns, before.end_ns)
        stretch.begin_ns = stretch.ready_ns = before.end_ns
        stretch.previous = before
        is_timed = stretch.is_exact and not (call.start.flags | before.call.start.flags) & UNTIMED
        stretch.comparable = is_timed
        if awaited := self._awaited(before, stretch):
            self._resume(stretch, before, awaited)
            if before.lead_ns is None:  # the host does not wait with its device
                self.samples.note_wait(before.end_ns, stretch.begin_ns)
        # Without the device's times, queued work may have hidden a pause.
        stretch.paused_ns = self.pauses.total_ns(*stretch.on_host) if is_timed else 0
        if not stretch.is_exact:  # it would make its peers look slow
            return stretch, ()

        # Peers run the same program in other groups, or at least go between the same two collectives.
        key = (self._role, self.stage, left, self._position)
        if is_message or before.call.start.operation in POINT_TO_POINT:
            return stretch, (key,)
        return stretch, (
            key,
            tuple((s.call.group.key, s.call.start.sequence, s.is_wait) for s in (before, stretch)),
        )

    def _awaited(self, before: Segment, stretch: Segment) -> list[RankCall]:
        """The calls that the rank waited for between the two."""
        awaited: list[RankCall] = []
        call = before.call
        if call.start.flags & UNSEEN_WAIT:
            calls, self._in_flight = [*self._in_flight[-MAX_UNWAITED:], call], []
            for call in calls:
                is_over = call.over and (call.end_ns or 0) <= stretch.end_ns
                (awaited if is_over else self._in_flight).append(call)
            return awaited
        if before.lead_ns is not None:
            awaited += self._side_calls.awaited(before, stretch)
        if before.is_wait:
            self._waits_in_sight.add(self._habit(call))
        if call.start.flags & SIDE_STREAM:
            pass
        elif before.is_wait or call.start.flags & BLOCKING:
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
                done_ns = _done_ns(call, _matched(call))
                if done_ns is None or done_ns <= stretch.end_ns:
                    awaited.append(call)

        # A device waits for the messages of one batch at once, and for the calls of one replay.
        awaited, self._together = self._together + awaited, []
        is_at_once = before.is_wait and stretch.is_wait and stretch.end_ns - before.end_ns < BLOCKED_NS
        if (is_at_once and stretch.lead_ns is not None) or before.call in stretch.call.replayed_with:
            awaited, self._together = [], awaited
        return awaited

    def _resume(self, stretch: Segment, before: Segment, awaited: list[RankCall]) -> None:
        """Move the stretch's beginning to the end of the wait, and link it to the rank that ended that."""
        releasers, needs = [], []
        for call in awaited:
            done_ns = _done_ns(call, collective := _matched(call))
            if collective is not None and (done_ns is None or done_ns > stretch.end_ns):
                # We do not know when the wait ended; but the rank has gone on, so it was after all had come.
                stretch.comparable = False
                done_ns = collective.last_arrival_before(stretch.end_ns).start_ns
            if done_ns is None or done_ns > stretch.end_ns:
                stretch.comparable = False
                if collective is None:
                    stretch.link = Link.BLIND
            elif collective is None:
                if done_ns > before.end_ns:
                    stretch.link = Link.BLIND
                    stretch.begin_ns = max(stretch.begin_ns, done_ns)
                    stretch.ready_ns = max(stretch.ready_ns, done_ns)
            else:
                if self.samples.hindered_share and before.lead_ns is None:
                    done_ns -= self._hindered_ns(collective, done_ns, before)
                stretch.begin_ns = max(stretch.begin_ns, done_ns)
                if call.start.flags & REPLAY and collective.last_launched().last_arrival.start_ns <= done_ns:
                    collective = collective.last_launched()
                if not collective.has_known_last:
                    stretch.link = Link.BLIND
                releasers.append(releaser := collective.last_arrival_before(done_ns))
                needs.append(_need(stretch, before, collective, releaser, done_ns))
        stretch.needs = needs
        if stretch.link is Link.BLIND or not releasers:
            return

        releaser = max(releasers, key=_START)
        if before.lead_ns is not None and before.call.start.operation in POINT_TO_POINT:
            # The messages of a batch end together, so each seems to take until the last partner has come.
            stretch.needs = [
                need._replace(transfer_ns=min(need.transfer_ns, stretch.begin_ns - releaser.start_ns))
                for need in needs
            ]
        # Without sizes, a larger transfer would pass for a slower one. A replay is mostly computing.
        has_transfer = stretch.comparable and not releaser.start.flags & REPLAY
        if has_transfer and releaser.collective is not None and releaser.collective.nbytes:
            self._time_transfers(stretch, releaser.collective, max(stretch.ready_ns, releaser.start_ns))
        self.waited_ns += 0 if self.is_excerpted else max(0, releaser.start_ns - before.end_ns)
        if releaser.start_ns < before.end_ns and stretch.begin_ns - before.end_ns < BLOCKED_NS:
            return
        arrival = self._arrival_of(releaser)
        # Paths must lead back in time, whatever the clocks' errors.
        if arrival is not None and arrival.end_ns < stretch.end_ns:
            stretch.previous, stretch.link = arrival, Link.RELEASED
        else:
            stretch.link = Link.BLIND

    def _hindered_ns(self, collective: Collective, done_ns: int, before: Segment) -> int:
        """By how much the rank may have left late for want of a core or the GIL. That is its own time."""
        if not collective.synchronises or collective.first_end_ns is None:
            return 0
        late_ns = done_ns - max(collective.first_end_ns, before.end_ns)
        return int(max(0, min(late_ns, self.samples.hindered_share * (done_ns - before.begin_ns))))

    def _time_transfers(self, stretch: Segment, collective: Collective, all_there_ns: int) -> None:
        """Those that are waited for together queue behind each other, so they are timed as one."""
        busy_ns, nbytes, until_ns = 0, 0, 0
        for source, transfer_ns, done_ns in stretch.needs:
            busy_ns += max(0, min(transfer_ns, done_ns - until_ns))
            nbytes += source.nbytes if isinstance(source, Collective) else source.start.nbytes
            until_ns = max(until_ns, done_ns)
        call = collective.calls[self.rank]
        usual_ns = self._transfers.usual_if_slow(call, nbytes, busy_ns)
        if usual_ns is not None and busy_ns > usual_ns:
            stretch.slowdown = Slowdown(
                max(0, min(busy_ns - usual_ns, stretch.begin_ns - all_there_ns)),
                busy_ns,
                usual_ns,
                nbytes,
                collective.operation,
                call.group.key,
                call.group.label,
                collective.members,
            )

    def lane(self, call: RankCall) -> int:
        """Numbers the kinds of call in the order of their first use, so that like programs agree."""
        key = (call.group.key, call.start.operation, call.start.peer)
        if key not in self._lanes and len(self._lanes) < MAX_LANES:
            self._lanes[key] = len(self._lanes)
            self._role = hash((self._role, call.start.operation, len(call.group.ranks or ())))
        return self._lanes.get(key, MAX_LANES)

    def _habit(self, call: RankCall) -> tuple[int, bool]:
        """Calls that are waited for alike. DDP's buckets share their lane with the user's own all-reduces."""
        return call.lane, call.start.backward != NO_BACKWARD


def _done_ns(call: RankCall, collective: Collective | None) -> int | None:
    """When the call really ended on this rank."""
    if collective is None:
        return call.end_ns
    if call.start.flags & UNTIMED:
        return collective.last_arrival.start_ns
    if call.end_ns is None and call.start.flags & DEVICE:
        # The transfer then passes for work, but on all members alike.
        done_ns = (collective.synchronises and collective.first_end_ns) or collective.last_arrival.start_ns
        return min(done_ns, call.over_ns or done_ns)
    if call.end_ns is None:
        return collective.first_end_ns if collective.synchronises else None
    if call.held_since_ns is None:
        return call.end_ns
    # Otherwise a pause that begins as the call ends would pass for transfer time.
    arrived_ns = collective.last_arrival_before(call.end_ns).start_ns
    return min(call.end_ns, max(call.held_since_ns, arrived_ns, collective.first_end_ns or 0))


def _need(
    stretch: Segment, before: Segment, collective: Collective, releaser: RankCall, done_ns: int
) -> Dependency:
    source = collective if releaser is collective.last_arrival else releaser
    first_end_ns = collective.first_end_ns if collective.synchronises else None
    was_over = first_end_ns is not None and first_end_ns < before.end_ns
    could_have_been_over = before.is_wait and done_ns > before.end_ns > releaser.start_ns
    if could_have_been_over and (was_over or done_ns - before.end_ns < BLOCKED_NS):
        # The wait did not block, so its end says nothing of how long the transfer took.
        stretch.ready_ns = max(stretch.ready_ns, done_ns)
        done_ns = min(done_ns, first_end_ns or releaser.start_ns)
    return Dependency(source, done_ns - releaser.start_ns, done_ns)


def _matched(call: RankCall) -> Collective | None:
    collective = call.collective
    return collective if collective is not None and collective.complete and collective.plausible else None
