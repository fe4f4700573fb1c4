"""Corrects segments for what overlaps on a GPU: a side stream's calls with work, and work with GC pauses."""

from collections.abc import Hashable, Iterable, Iterator

from collexport.analysis.stragglers.graph.segment import Segment
from collexport.protocol.events import NO_BACKWARD, SIDE_STREAM

MAX_PLACES = 65_536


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
