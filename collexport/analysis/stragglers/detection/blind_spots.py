"""Says where a job in which no straggler was found could still be losing time."""

from collections.abc import Collection

from collexport.analysis.rank_names import agree, rank_list
from collexport.analysis.stragglers.attribution.wait_shares import Imbalance
from collexport.analysis.stragglers.detection.window_stats import WindowStats
from collexport.analysis.stragglers.graph.ingest import RankIngest
from collexport.analysis.thresholds import LARGE_RATIO, MIN_SEEN_SHARE


def find_blind_spot(stats: WindowStats, ranks: Collection[RankIngest], imbalance: Imbalance | None) -> str:
    """Returns the first such place as a summary, or nothing."""
    if any(rank.latest.device and rank.latest.device.has_graphs for rank in ranks):
        limit = "a slow GPU inside a CUDA graph could go unseen: set COLLEXPORT_TIMING=device"
        return f"no straggler was seen, but {limit}"
    if stats.history.compared_share() < MIN_SEEN_SHARE:
        if any(rank.has_untimed_device for rank in ranks):
            return "stragglers cannot be seen, as the calls on GPUs are not timed there"
        return "no straggler was seen, but most of the ranks' calls cannot be compared with each other"
    if slow := stats.loaders.ranks:
        waiting = f"{rank_list(slow)} keep waiting for their loaders' workers"
        return f"{waiting}, so curing just one would gain nothing"
    transfers, lost_ns = stats.transfers
    if transfers.is_reportable(False, lost_ns / LARGE_RATIO, 0, is_active=False):
        return "transfers have become slow, but it is not clear whether for their links or for want of cores"
    if imbalance:
        waits = (
            f"{rank_list(imbalance.fast)} {agree(imbalance.fast, 'waits')} for {rank_list(imbalance.slow)}"
        )
        return f"{waits} for up to {imbalance.share:.0%} of the time, but that is no proven delay"
    return ""
