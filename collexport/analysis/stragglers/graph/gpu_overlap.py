"""A host's pause costs only the time for which it left the device idle. Queued work hides the rest.

Calls on a device's side streams, as FSDP2 makes them. The main stream waits for those out of our sight.
"""

from collections.abc import Hashable, Iterable

from collexport.analysis.stragglers.graph.matching import RankCall
from collexport.analysis.stragglers.graph.segment import Segment
from collexport.protocol.events import MAX_POLL_GAP_NS, MILLISECOND_NS, NO_BACKWARD, POLLED, SIDE_STREAM

# A side stream that gets to a call this much sooner than the main one has run ahead of it.
AHEAD_NS = MILLISECOND_NS
# A device that goes on this soon after a call has ended was waiting for that.
RESUMED_NS = 2 * MILLISECOND_NS
MAX_OPEN_CALLS = 1024
MAX_PLACES = 65_536


class SideCalls:
    """One rank's."""

    def __init__(self) -> None:
        self._open: list[RankCall] = []

    def awaited(self, before: Segment, stretch: Segment) -> list[RankCall]:
        """Those that the rank waited for between the two."""
        call = before.call
        if call.start.flags & SIDE_STREAM and not before.is_wait:
            self._open.append(call)
        calls, self._open, awaited = self._open[-MAX_OPEN_CALLS:], [], []
        for other in calls:
            if other.end_ns is not None and _is_released_by(other, other.end_ns, before, stretch):
                awaited.append(other)
                stretch.masked_since_ns, stretch.end_ns = before.end_ns, other.end_ns
            elif other.end_ns is None or other.end_ns > stretch.end_ns:
                self._open += [other] * (other.end_ns is not None or not other.over)
            elif other is call and before.is_wait and before.end_ns - call.start_ns > AHEAD_NS:
                awaited.append(other)  # the host issued it no sooner than it was needed
            elif other.start.backward not in (NO_BACKWARD, stretch.backward) and before.end_ns < other.end_ns:
                awaited.append(other)  # like DDP, it waits for a backward pass's calls when that is over
            elif before.end_ns < other.end_ns > stretch.end_ns - RESUMED_NS:
                awaited.append(other)
                stretch.masked_since_ns = before.end_ns
            elif other is call and before.is_wait and _is_needed_and_late(call, before.end_ns):
                awaited.append(other)  # or the wait would pass for work, and hide the rank that was late
        return awaited


def _is_released_by(call: RankCall, end_ns: int, before: Segment, stretch: Segment) -> bool:
    """Whether a long wait for the call has ended the stretch, although late polls put its end after that."""
    if not call.start.flags & POLLED or call.collective is None:
        return False
    waited_ns = call.collective.last_arrival.start_ns - before.end_ns
    return 0 < end_ns - stretch.end_ns <= MAX_POLL_GAP_NS < waited_ns


def _is_needed_and_late(call: RankCall, time_ns: int) -> bool:
    """Outside a backward pass, a call fetches what is needed next. It is late if a member came later."""
    collective = call.collective if call.start.backward == NO_BACKWARD else None
    return collective is not None and collective.last_arrival.start_ns - time_ns > AHEAD_NS


class MaskedWork:
    """Work that is followed by such a wait has no end that we could see.

    It is taken to be as long as when it was last seen, but no longer than any peer has had for it since.
    With none seen, all peers were as slow as the one that they waited for, so nobody is charged.
    """

    def __init__(self) -> None:
        self._seen_ns: dict[Hashable, int] = {}

    def restore(self, stretches: Iterable[Segment]) -> None:
        done: set[int] = set()
        for stretch in stretches:
            if stretch.lead_ns is None or not stretch.call.start.flags & SIDE_STREAM:
                continue
            peers = max(stretch.cohorts, key=len, default=[stretch])
            if len(peers) == 1 or id(peers) not in done:
                done.add(id(peers))
                most_ns = min(peer.end_ns - (peer.masked_since_ns or peer.begin_ns) for peer in peers)
                self._restore(peers, most_ns if len(peers) > 1 else stretch.end_ns)

    def _restore(self, peers: list[Segment], most_ns: int) -> None:
        for peer in peers:
            call = peer.call
            place = (peer.rank, call.lane, call.start.nbytes, peer.is_wait, peer.backward != NO_BACKWARD)
            if peer.masked_since_ns is None:
                if place in self._seen_ns or len(self._seen_ns) < MAX_PLACES:
                    self._seen_ns[place] = peer.length_ns
                continue
            work_ns = min(most_ns, self._seen_ns.get(place, most_ns), peer.end_ns - peer.masked_since_ns)
            if place in self._seen_ns:
                self._seen_ns[place] = work_ns
            # As if the wait had come first, which ends the stretch at the same time.
            if (by_ns := work_ns - peer.length_ns) > 0:
                peer.begin_ns -= by_ns
                peer.needs = [
                    need._replace(transfer_ns=need.transfer_ns - by_ns, done_ns=need.done_ns - by_ns)
                    for need in peer.needs
                ]


class HiddenPauses:
    """The idle time is what the stretch took more than it does elsewhere: on its peers, or with no pause."""

    def __init__(self) -> None:
        self._unpaused_ns: dict[Hashable, int] = {}  # the latest length at each place of a rank's program

    def discount(self, stretches: Iterable[Segment]) -> None:
        done: set[int] = set()
        for stretch in stretches:
            if stretch.queued_ns is None:
                continue
            peers = max(stretch.cohorts, key=len, default=[stretch])
            if len(peers) == 1:
                self._discount_alone(stretch)
            elif id(peers) not in done:
                done.add(id(peers))
                shortest_ns = min(peer.length_ns for peer in peers)
                for peer in peers:
                    peer.paused_ns = min(peer.paused_ns, peer.length_ns - shortest_ns)

    def _discount_alone(self, stretch: Segment) -> None:
        place = (stretch.rank, stretch.call.start.description, stretch.is_wait)
        if stretch.paused_ns:
            stretch.paused_ns = max(
                0, min(stretch.paused_ns, stretch.length_ns - self._unpaused_ns.get(place, stretch.length_ns))
            )
        elif place in self._unpaused_ns or len(self._unpaused_ns) < MAX_PLACES:
            self._unpaused_ns[place] = stretch.length_ns
