"""Cuts a rank's time into segments of its own work, and links each to what the rank waited for before it."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping
from itertools import count
from operator import attrgetter

from collexport.analysis import bounded
from collexport.analysis.stragglers.graph.awaited_calls import BLOCKED_NS, AwaitedCalls
from collexport.analysis.stragglers.graph.gc_pauses import GcPauses
from collexport.analysis.stragglers.graph.like_links import LikeLinks
from collexport.analysis.stragglers.graph.matching import Collective, RankCall
from collexport.analysis.stragglers.graph.pipelines import Stage
from collexport.analysis.stragglers.graph.segment import Blocker, Dependency, PrecedingWait, Segment
from collexport.analysis.stragglers.graph.steps import StepCounter
from collexport.analysis.stragglers.graph.thread_samples import MIN_COVERAGE, Profile, ThreadSamples
from collexport.analysis.stragglers.graph.transfer_times import TransferTimes
from collexport.protocol.events import MILLISECOND_NS, POINT_TO_POINT, REPLAY, UNTIMED

# Peers were in an implicit wait if they began this far apart, and ended this many times closer together.
MIN_APART_NS = 5 * MILLISECOND_NS
TOGETHER_RATIO = 4
_START = attrgetter("start_ns")


class Timeline:
    """Holds one rank's segments. `arrival_of` finds the segment, on any rank, that issued a call."""

    def __init__(
        self, rank: int, arrival_of: Callable[[RankCall], Segment | None], like_links: LikeLinks
    ) -> None:
        self.rank = rank
        self.pauses = GcPauses()
        self.samples = ThreadSamples(self.pauses)
        self.steps = StepCounter()
        self.stage: Stage | None = None
        self.unlinked: deque[Segment] = deque()
        self.head: Segment | None = None  # the latest linked segment
        self.dropped_at_ns: int | None = None  # the end of the latest batch that had dropped events
        self._arrival_of = arrival_of
        self._transfer_times = TransferTimes(like_links)
        self._awaited = AwaitedCalls()
        self._kind_ids = OrderedDict[Hashable, int]()
        self._new_kind_id = count().__next__
        self._program_hash = 0  # equal on ranks that make the same kinds of call in the same order
        self._position: Hashable = None  # where in the program the head ends

    def learn_from(self, other: "Timeline") -> None:
        """Copies which calls get a WAIT from a rank with the same program. A few segments do not show it."""
        if other._program_hash == self._program_hash:
            for kind in other._awaited.explicit_kinds.keys() - self._awaited.explicit_kinds:
                bounded.put(self._awaited.explicit_kinds, kind, True)

    def add(self, segment: Segment) -> None:
        """Queues a segment in the order of time. A device's events come a little later than the host's."""
        later = 0
        for other in reversed(self.unlinked) if segment.lead_ns is not None else ():
            if other.lead_ns is not None or other.end_ns <= segment.end_ns:
                break
            later += 1
        self.unlinked.insert(len(self.unlinked) - later, segment)

    def link_next(self) -> tuple[Segment, tuple[Hashable, ...]]:
        """Links the oldest unlinked segment. Returns it with the keys under which to look for its peers."""
        segment, before = self.unlinked.popleft(), self.head
        self.head, call = segment, segment.call
        if segment.follows_gap:
            before = None
            self._awaited.interrupt()
        start, is_message = call.start, call.start.operation in POINT_TO_POINT
        if not segment.ends_in_wait:
            call.kind_id = self.kind_id(call)
            self.steps.note(call.kind_id, start.nbytes, is_message, segment.backward, segment.end_ns)
        previous_position = self._position
        self._position = (call.kind_id, start.tag, start.sequence, segment.ends_in_wait)
        segment.step, segment.step_mark = self.steps.count, self.steps.mark
        if before is None:
            segment.begin_ns = segment.wait.ready_ns = segment.end_ns
            return segment, ()

        segment.end_ns = max(segment.end_ns, before.end_ns)
        segment.begin_ns = segment.wait.ready_ns = before.end_ns
        segment.wait.previous = before
        is_timed = segment.is_exact and not (call.start.flags | before.call.start.flags) & UNTIMED
        segment.comparable = is_timed
        if awaited := self._awaited.between(before, segment):
            self._link_wait(segment, before, awaited)
            if before.lead_ns is None:  # the host does not wait with its device
                self.samples.note_wait(before.end_ns, segment.begin_ns)
        # Without the device's times, queued work may have hidden a pause.
        segment.paused_ns = self.pauses.total_ns(*segment.on_host) if is_timed else 0
        if not segment.is_exact:  # it would make its peers look slow
            return segment, ()

        # Peers run the same program in other groups, or at least go between the same two collectives.
        key = (self._program_hash, self.stage, previous_position, self._position)
        if is_message or before.call.start.operation in POINT_TO_POINT:
            return segment, (key,)
        between = tuple((s.call.group.key, s.call.start.sequence, s.ends_in_wait) for s in (before, segment))
        return segment, (key, between)

    def _link_wait(self, segment: Segment, before: Segment, awaited: list[RankCall]) -> None:
        """Moves the segment's beginning to the end of the wait, and links it to the rank that came last."""
        wait, last_arrivals, dependencies = segment.wait, [], []
        for call in awaited:
            collective, done_ns = call.matched, call.done_ns()
            if collective is not None and (done_ns is None or done_ns > segment.end_ns):
                # The wait's end is unknown. But the rank has gone on, so all members had arrived by then.
                segment.comparable = False
                done_ns = collective.last_arrival_before(segment.end_ns).start_ns
            if done_ns is None or done_ns > segment.end_ns:
                segment.comparable = False
                if collective is None:
                    wait.blocker = Blocker.UNKNOWN
            elif collective is None:
                if done_ns > before.end_ns:
                    wait.blocker = Blocker.UNKNOWN
                    segment.begin_ns = max(segment.begin_ns, done_ns)
                    wait.ready_ns = max(wait.ready_ns, done_ns)
            else:
                if self.samples.contention_share and before.lead_ns is None:
                    done_ns -= self._contention_ns(collective, done_ns, before)
                segment.begin_ns = max(segment.begin_ns, done_ns)
                if call.start.flags & REPLAY and collective.last_launched().last_arrival.start_ns <= done_ns:
                    collective = collective.last_launched()
                if not collective.has_known_last:
                    wait.blocker = Blocker.UNKNOWN
                last_arrivals.append(last := collective.last_arrival_before(done_ns))
                dependencies.append(_dependency(wait, before, collective, last, done_ns))
        wait.dependencies = dependencies
        if wait.blocker is Blocker.UNKNOWN or not last_arrivals:
            return

        last = max(last_arrivals, key=_START)
        if before.lead_ns is not None and before.call.start.operation in POINT_TO_POINT:
            # The messages of a batch end together, so each seems to take until the last partner has come.
            wait.dependencies = [
                each._replace(transfer_ns=min(each.transfer_ns, segment.begin_ns - last.start_ns))
                for each in dependencies
            ]
        # Without sizes, a larger transfer would pass for a slower one. A graph's replay is mostly computing.
        has_transfer = segment.comparable and not last.start.flags & REPLAY
        if has_transfer and last.collective is not None and last.collective.nbytes:
            self._time_transfers(segment, last.collective, max(wait.ready_ns, last.start_ns))
        if last.collective is not None and last.rank not in last.collective.calls:
            # The path goes on with the last of the ranks that were fetched.
            wait.unseen_ns = max(0, last.start_ns - max(before.end_ns, last.collective.last_seen.start_ns))
            last = last.collective.last_seen
        if last.start_ns < before.end_ns and segment.begin_ns - before.end_ns < BLOCKED_NS:
            return
        arrival = self._arrival_of(last)
        # Paths must lead back in time, whatever the clocks' errors.
        if arrival is not None and arrival.end_ns < segment.end_ns:
            wait.previous, wait.blocker = arrival, Blocker.LAST_ARRIVAL
        else:
            wait.blocker = Blocker.UNKNOWN

    def _contention_ns(self, collective: Collective, done_ns: int, before: Segment) -> int:
        """Returns how late the rank may have left for lack of a core or the GIL. That is its own time."""
        if not collective.synchronises or collective.first_end_ns is None:
            return 0
        late_ns = done_ns - max(collective.first_end_ns, before.end_ns)
        return int(max(0, min(late_ns, self.samples.contention_share * (done_ns - before.begin_ns))))

    def _time_transfers(self, segment: Segment, collective: Collective, arrived_ns: int) -> None:
        """Notes a slowdown. Transfers that are awaited together queue up, so they are timed as one."""
        busy_ns, nbytes, until_ns = 0, 0, 0
        for source, transfer_ns, done_ns in segment.wait.dependencies:
            busy_ns += max(0, min(transfer_ns, done_ns - until_ns))
            nbytes += source.nbytes if isinstance(source, Collective) else source.start.nbytes
            until_ns = max(until_ns, done_ns)
        call = collective.calls[self.rank]
        if not busy_ns and call.ended_by_ns is not None:
            self._transfer_times.note_bound(call, nbytes, call.ended_by_ns - collective.last_arrival.start_ns)
            return
        if slow := self._transfer_times.note(collective, call, nbytes, busy_ns):
            excess_ns = max(0, min(slow.excess_ns, segment.begin_ns - arrived_ns))
            segment.wait.slowdown = slow._replace(excess_ns=excess_ns)

    def note_usual_transfer(self, call: RankCall, transfer_ns: int) -> None:
        self._transfer_times.note_usual(call, transfer_ns)

    def is_unknown(self, before: Segment, segment: Segment) -> bool:
        """Returns whether the time between their ends is on a GPU that is not timed, or may hide calls."""
        may_hide_calls = segment.call.dropped > 0 and before.end_ns <= (self.dropped_at_ns or 0)
        return may_hide_calls or bool(segment.call.start.flags & UNTIMED)

    def kind_id(self, call: RankCall) -> int:
        """Numbers the kinds of call in the order of their first use, so that like programs agree."""
        key = (call.group.key, call.start.operation, call.start.peer)
        if key not in self._kind_ids:
            bounded.put(self._kind_ids, key, self._new_kind_id())
            self._program_hash = hash((self._program_hash, call.start.operation, len(call.group.ranks or ())))
        return self._kind_ids[key]

    def profile(self, segment: Segment) -> Profile | None:
        """Returns how the rank spent one of its segments, or None if it was sampled too seldom."""
        profile = self.samples.profile(*segment.on_host)
        if not segment.queued_ns:
            return profile
        if profile is None and segment.queued_ns < MIN_COVERAGE * (segment.length_ns - segment.paused_ns):
            return None
        profile = profile or Profile()
        profile.states["device"] += segment.queued_ns
        return profile


def relink_implicit_wait(peers: list[Segment], timelines: Mapping[int, Timeline]) -> None:
    """Peers that begin apart and end together have waited for each other in a way that we cannot see.

    All then begin with the last of them, so that the wait is nobody's work and the path leads to that rank.
    """
    if len(peers) < 2 or not all(peer.comparable and peer.peer_sets for peer in peers):
        return
    last = max(peers, key=lambda peer: peer.begin_ns)
    apart_ns = last.begin_ns - min(peer.begin_ns for peer in peers)
    ends = [peer.end_ns for peer in peers]
    if apart_ns < max(MIN_APART_NS, TOGETHER_RATIO * (max(ends) - min(ends))) or min(ends) <= last.begin_ns:
        return
    together = tuple(peers)
    blocker = Blocker.UNKNOWN if last.wait.blocker is Blocker.UNKNOWN else Blocker.LAST_ARRIVAL
    for peer in together:
        peer.wait.shared_with = together
        if peer is not last:
            peer.begin_ns, peer.wait.previous, peer.wait.blocker = last.begin_ns, last.wait.previous, blocker
            peer.paused_ns = timelines[peer.rank].pauses.total_ns(*peer.on_host)


def _dependency(
    wait: PrecedingWait, before: Segment, collective: Collective, last: RankCall, done_ns: int
) -> Dependency:
    source = collective if last is collective.last_arrival else last
    first_end_ns = collective.first_end_ns if collective.synchronises else None
    was_over = first_end_ns is not None and first_end_ns < before.end_ns
    could_have_been_over = before.ends_in_wait and done_ns > before.end_ns > last.start_ns
    if could_have_been_over and (was_over or done_ns - before.end_ns < BLOCKED_NS):
        # The wait did not block, so its end does not show how long the transfer took.
        wait.ready_ns = max(wait.ready_ns, done_ns)
        done_ns = min(done_ns, first_end_ns or last.start_ns)
    return Dependency(source, done_ns - last.start_ns, done_ns)
