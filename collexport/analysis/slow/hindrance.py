"""A rank that lacks a core or the GIL is slow in its transfers too, and not only in its own work."""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable
from statistics import median

from collexport.analysis.slow.matching import Call, Collective
from collexport.analysis.slow.path import Part
from collexport.analysis.slow.profile import Samples
from collexport.analysis.slow.stretch import Need, Stretch

# A rank that waits for a core or the GIL for this share of its time is slow to serve the others too.
# Its helpers' waits do not count for that: too many OpenMP threads crowd only its own operators.
STALLED_SHARE = 0.2
# Now and then such a rank gets a core at once. So the fastest of this many transfers shows the link's time.
KEPT_TRANSFERS = 32


class Hindrance:
    """How long transfers would take at most, if the cured ranks were no more hindered than the rest.

    Such a rank is slow to take its own result. It also has that while its threads have yet to serve
    the others, so what they take longer is its doing as well.
    """

    def __init__(self, cured: Collection[int]) -> None:
        self._cured = cured
        self._latest: dict[Hashable, deque[int]] = defaultdict(lambda: deque(maxlen=KEPT_TRANSFERS))

    def transfers_ns(self, part: Part) -> dict[Call | Collective, int]:
        samples = {rank: line.samples for rank, line in part.timelines.items()} if self._cured else {}
        stalled = {r for r in self._cured if r in samples and samples[r].stalled_share > STALLED_SHARE}
        if not stalled:
            return {}
        usual = median([own.hindered_share for r, own in samples.items() if r not in self._cured] or [0.0])
        transfers = {}
        for stretch in (stretch for stretch in part.stretches if stretch.rank in stalled):
            own = samples[stretch.rank]
            curable = max(0, 1 - usual / own.hindered_share)
            for need in stretch.needs:
                if need.transfer_ns > 0:  # else it did not wait, and cannot tell how long the other end needs
                    hindered_ns = self._hindered_ns(stretch, need, own)
                    transfers[need.source] = need.transfer_ns - int(curable * hindered_ns)
        return transfers

    def _hindered_ns(self, stretch: Stretch, need: Need, own: Samples) -> float:
        transfer_ns, latest_ns = need.transfer_ns, self._latest_ns(stretch.rank, need)
        sampled_ns = own.hindered_ns(need.done_ns - transfer_ns, need.done_ns)
        if own.lacks_gil:
            # The link works on while the rank waits for the GIL, so such a wait need not have cost anything.
            # It spares many transfers, and the very fastest would understate the link's usual time.
            return max(0, min(sampled_ns, transfer_ns - latest_ns[len(latest_ns) // 4]))
        if stretch.lead_ns is None:
            # The threads that make the transfer are not sampled, but they share its cores.
            return max(sampled_ns, min(transfer_ns - latest_ns[0], own.crowding * transfer_ns))
        return sampled_ns

    def _latest_ns(self, rank: int, need: Need) -> list[int]:
        """Note a transfer, and return the latest like it, the fastest first."""
        call = need.source.last_arrival if isinstance(need.source, Collective) else need.source
        start = call.start
        latest = self._latest[rank, call.group.key, start.operation, start.peer, start.nbytes.bit_length()]
        latest.append(need.transfer_ns)
        return sorted(latest)
