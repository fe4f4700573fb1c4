"""A rank that lacks a core or the GIL is slow in its transfers too, and not only in its own work."""

from collections.abc import Collection
from statistics import median

from collexport.analysis.slow.matching import Call, Collective
from collexport.analysis.slow.path import Part

# A rank that waits for a core or the GIL for this share of its time is slow to serve the others too.
# Its helpers' waits do not count for that: too many OpenMP threads crowd only its own operators.
STALLED_SHARE = 0.2


def unhindered_transfers(part: Part, cured: Collection[int]) -> dict[Call | Collective, int]:
    """How long their transfers would take at most, if these ranks were no more hindered than the rest.

    Such a rank is slow to take its own result. It also has that while its threads have yet to serve
    the others, so what they take longer is its doing as well.
    """
    samples = {rank: line.samples for rank, line in part.timelines.items()} if cured else {}
    hindered = {rank for rank in cured if rank in samples and samples[rank].stalled_share > STALLED_SHARE}
    if not hindered:
        return {}
    usual = median([own.hindered_share for rank, own in samples.items() if rank not in cured] or [0.0])
    transfers = {}
    for stretch in part.stretches:
        if stretch.rank in hindered:
            own = samples[stretch.rank]
            # What a transfer takes beyond its own past is booked as a slowdown, and must not count twice.
            curable = 0 if stretch.slowdown else max(0, 1 - usual / own.hindered_share)
            for source, transfer_ns, done_ns in stretch.needs:
                if transfer_ns:  # else it did not wait, and so cannot tell how long the other end needs
                    hindered_ns = own.hindered_ns(done_ns - transfer_ns, done_ns)
                    transfers[source] = transfer_ns - int(curable * hindered_ns)
    return transfers
