"""A host's pause costs only the time for which it left the device idle. Queued work hides the rest."""

from collections.abc import Hashable, Iterable

from collexport.analysis.slow.stretch import Stretch

MAX_PLACES = 65_536


class HiddenPauses:
    """The idle time is what the stretch took more than it does elsewhere: on its peers, or with no pause."""

    def __init__(self) -> None:
        self._unpaused_ns: dict[Hashable, int] = {}  # the latest length at each place of a rank's program

    def discount(self, stretches: Iterable[Stretch]) -> None:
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

    def _discount_alone(self, stretch: Stretch) -> None:
        place = (stretch.rank, stretch.call.start.description, stretch.is_wait)
        if stretch.paused_ns:
            stretch.paused_ns = max(
                0, min(stretch.paused_ns, stretch.length_ns - self._unpaused_ns.get(place, stretch.length_ns))
            )
        elif place in self._unpaused_ns or len(self._unpaused_ns) < MAX_PLACES:
            self._unpaused_ns[place] = stretch.length_ns
