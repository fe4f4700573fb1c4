"""Works out from the slow transfers whose network link is to blame."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from collexport.analysis.stragglers.detection.delay_history import DelayBucket
from collexport.analysis.stragglers.graph.transfer_times import Slowdown
from collexport.protocol.events import SECOND_NS

# A channel with less than this share of the worst one's excess may be chance.
MIN_CHANNEL_SHARE = 0.1
# A link has two ends. If more ranks are in all slow channels, any of them could be behind it.
MAX_RANKS_BEHIND = 2


def worst(buckets: Sequence[DelayBucket]) -> Slowdown:
    return _channels(buckets)[0]


def describe(buckets: Sequence[DelayBucket]) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Returns the ranks behind the slow link, if they can be told, and the finding's evidence."""
    channels = _channels(buckets)
    common = set(channels[0].members).intersection(*(channel.members for channel in channels[1:]))
    evidence = {
        "operation": channels[0].operation.name,
        "group": channels[0].group.label,
        "bytes": channels[0].nbytes,
        "transfer_seconds": round(channels[0].transfer_ns / SECOND_NS, 6),
        "usual_transfer_seconds": round(channels[0].usual_ns / SECOND_NS, 6),
        "slow_channels": len(channels),
    }
    return tuple(sorted(common)) if len(common) <= MAX_RANKS_BEHIND else (), evidence


def _channels(buckets: Sequence[DelayBucket]) -> list[Slowdown]:
    """Returns a recent transfer of each slow channel, the worst channel first."""
    excess_ns, latest = Counter[object](), {}
    for bucket in buckets:
        for key, channel in bucket.channels.items():
            excess_ns[key] += channel.excess_ns
            latest[key] = channel.latest
    ranked = excess_ns.most_common()
    return [latest[key] for key, ns in ranked if ns >= MIN_CHANNEL_SHARE * ranked[0][1]]
