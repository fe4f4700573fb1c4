"""Corrects segments for what overlaps on a GPU: side streams with the main stream, and both with the host."""

from collections.abc import Hashable, Iterable, Iterator

from collexport.analysis.stragglers.graph.matching import RankCall
from collexport.analysis.stragglers.graph.segment import Segment
from collexport.protocol.events import MAX_POLL_GAP_NS, MILLISECOND_NS, NO_BACKWARD, POLLED, SIDE_STREAM

# A side stream that gets to a call this much sooner than the main one has run ahead of it.
AHEAD_NS = MILLISECOND_NS
# A device that goes on this soon after a call has ended was waiting for that.
RESUMED_NS = 2 * MILLISECOND_NS
MAX_OPEN_CALLS = 1024
MAX_PLACES = 65_536


class SideStreamCalls:
    """One rank's calls on side streams, as FSDP2 makes them. The main stream's waits for them are unseen."""

    def __init__(self) -> None:
        self._open: list[RankCall] = []

    def awaited(self, before: Segment, segment: Segment) -> list[RankCall]:
        """Infers which of these calls the main stream waited for between the two segments."""
        if before.call.start.flags & SIDE_STREAM and not before.ends_in_wait:
            self._open.append(before.call)
        calls, self._open, awaited = self._open[-MAX_OPEN_CALLS:], [], []
        for call in calls:
            if call.end_ns is None or call.end_ns > segment.end_ns + _poll_error_ns(call, before):
                if call.end_ns is not None or not call.has_ended:
                    self._open.append(call)
                continue
            is_latest, overlaps = call is before.call and before.ends_in_wait, call.end_ns > before.end_ns
            # The wait came before the work if the host issued the call no sooner than it was needed, or
            # if the call's backward pass is over, since FSDP2 then waits for it as DDP does.
            is_on_demand = is_latest and before.end_ns - call.start_ns > AHEAD_NS
            is_after_backward = overlaps and call.start.backward not in (NO_BACKWARD, segment.backward)
            came_first = is_on_demand or is_after_backward
            has_resumed = overlaps and call.end_ns > segment.end_ns - RESUMED_NS
            if call.end_ns > segment.end_ns or (has_resumed and not came_first):  # the work came first
                awaited.append(call)
                segment.wait.masked_since_ns, segment.end_ns = before.end_ns, max(segment.end_ns, call.end_ns)
            elif came_first or (is_latest and _is_needed_and_late(call, before.end_ns)):
                awaited.append(call)  # or the wait would pass for work, and hide the rank that was late
        return awaited


def _poll_error_ns(call: RankCall, before: Segment) -> int:
    """Returns how far late polls may put the end of a long wait behind the segment that it has ended."""
    if not call.start.flags & POLLED or call.collective is None:
        return 0
    return MAX_POLL_GAP_NS if call.collective.last_arrival.start_ns - before.end_ns > MAX_POLL_GAP_NS else 0


def _is_needed_and_late(call: RankCall, time_ns: int) -> bool:
    """Outside a backward pass, a call fetches what is needed next. It is late if a member came later."""
    collective = call.collective if call.start.backward == NO_BACKWARD else None
    return collective is not None and collective.last_arrival.start_ns - time_ns > AHEAD_NS


class MaskedWork:
    """Estimates the length of work whose end is masked, because a wait for a side stream follows it.

    It is taken to be as long as when it was last seen, but no longer than any peer has had for it since.
    With none seen, all peers were as slow as the one that they waited for, so nobody is blamed.
    """

    def __init__(self) -> None:
        self._seen_ns: dict[Hashable, int] = {}

    def restore(self, segments: Iterable[Segment]) -> None:
        on_device = (s for s in segments if s.lead_ns is not None and s.call.start.flags & SIDE_STREAM)
        for peers in _largest_peer_sets(on_device):
            most_ns = min(peer.end_ns - (peer.wait.masked_since_ns or peer.begin_ns) for peer in peers)
            self._restore(peers, most_ns if len(peers) > 1 else peers[0].end_ns)

    def _restore(self, peers: list[Segment], most_ns: int) -> None:
        for peer in peers:
            call, in_backward = peer.call, peer.backward != NO_BACKWARD
            place = (peer.rank, call.kind_id, call.start.nbytes, peer.ends_in_wait, in_backward)
            if peer.wait.masked_since_ns is None:
                if place in self._seen_ns or len(self._seen_ns) < MAX_PLACES:
                    self._seen_ns[place] = peer.length_ns
                continue
            work_ns = min(most_ns, self._seen_ns.get(place, most_ns), peer.end_ns - peer.wait.masked_since_ns)
            if place in self._seen_ns:
                self._seen_ns[place] = work_ns
            # The wait is moved before the work, so that the segment still ends at the same time.
            if (by_ns := work_ns - peer.length_ns) > 0:
                peer.begin_ns -= by_ns
                peer.wait.dependencies = [
                    each._replace(transfer_ns=each.transfer_ns - by_ns, done_ns=each.done_ns - by_ns)
                    for each in peer.wait.dependencies
                ]


class HiddenPauses:
    """Cuts a GC pause down to the time for which it left the GPU idle, since queued work hides the rest.

    That time is what the segment took more than it does on its peers or, if it has none, without a pause.
    """

    def __init__(self) -> None:
        self._unpaused_ns: dict[Hashable, int] = {}  # the latest length at each place of a rank's program

    def discount(self, segments: Iterable[Segment]) -> None:
        for peers in _largest_peer_sets(segment for segment in segments if segment.lead_ns is not None):
            if len(peers) == 1:
                self._discount_alone(peers[0])
            else:
                shortest_ns = min(peer.length_ns for peer in peers)
                for peer in peers:
                    peer.paused_ns = min(peer.paused_ns, peer.length_ns - shortest_ns)

    def _discount_alone(self, segment: Segment) -> None:
        place = (segment.rank, segment.call.start.description, segment.ends_in_wait)
        if segment.paused_ns:
            idle_ns = segment.length_ns - self._unpaused_ns.get(place, segment.length_ns)
            segment.paused_ns = max(0, min(segment.paused_ns, idle_ns))
        elif place in self._unpaused_ns or len(self._unpaused_ns) < MAX_PLACES:
            self._unpaused_ns[place] = segment.length_ns


def _largest_peer_sets(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    """Yields the largest peer set of each segment, but none twice."""
    done: set[int] = set()
    for segment in segments:
        peers = max(segment.peer_sets, key=len, default=[segment])
        if len(peers) == 1 or id(peers) not in done:
            done.add(id(peers))
            yield peers
