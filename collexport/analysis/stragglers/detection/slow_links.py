"""Works out from the slow transfers whether a network link is to blame, and whose."""

from collections import Counter
from collections.abc import Sequence
from statistics import mean, median_low
from typing import Any

from collexport.analysis.stragglers.detection.delay_history import DelayBucket
from collexport.analysis.stragglers.detection.window_stats import WindowStats
from collexport.analysis.stragglers.graph.transfer_times import SlowTransfer
from collexport.analysis.thresholds import LOAD_NS, LOAD_SLACK, MIN_INVOLVEMENT
from collexport.protocol.events import SECOND_NS


def excess_without_cpu_wait_ns(job: WindowStats) -> float:
    """A transfer on the host is as late as the threads that make it have had to wait for cores."""
    window, excess_ns = job.transfers[0].window, job.transfers[0].repeated_ns
    if job.history.compiled_ns is not None and job.history.compiled_ns > window.since_ns:
        return 0  # gloo's threads yield their cores even to an idle compiler
    shares = job.history.starved_shares(window.since_ns, native=True)
    waits_ns = mean(shares.values() or [0.0]) * window.observed_ns + job.jitter_ns(window)
    # Even if they are as usual, they may have grown by a little unnoticed.
    return excess_ns - waits_ns * (LOAD_SLACK - 1 if _has_usual_cpu_wait(job) else 1)


def _has_usual_cpu_wait(job: WindowStats) -> bool:
    """Returns whether ranks wait for cores no longer in each step than while transfers were fast.

    The moments just before the loss will not do: it may have set in when the node had long been busy.
    """
    history, window, lost_ns = job.history, job.transfers[0].window, job.transfers[1]
    loads = (
        sum(history.starved_shares(end_ns - LOAD_NS, end_ns).values())
        for end_ns in range(window.since_ns, job.window.since_ns, -LOAD_NS)
        if not any(end_ns - LOAD_NS < slow.last_ns and slow.first_ns < end_ns for slow in history.transfers)
    )
    before = median_low([load for load in loads if load] or [0.0])
    now = sum(history.starved_shares(window.since_ns).values())
    return 0 < now <= LOAD_SLACK * (1 - lost_ns / window.observed_ns) * before


def worst(buckets: Sequence[DelayBucket]) -> SlowTransfer:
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
        "compared_with": "like groups" if channels[0].is_against_others else "its past",
        "slow_channels": len(channels),
    }
    # A link has two ends. If more ranks are in all slow channels, any of them could be behind it.
    return tuple(sorted(common)) if len(common) <= 2 else (), evidence


def _channels(buckets: Sequence[DelayBucket]) -> list[SlowTransfer]:
    """Returns a recent transfer of each slow channel, the worst channel first."""
    excess_ns, latest = Counter[object](), {}
    for bucket in buckets:
        for key, channel in bucket.channels.items():
            excess_ns[key] += channel.excess_ns
            latest[key] = channel.latest
    ranked = excess_ns.most_common()
    return [latest[key] for key, ns in ranked if ns >= MIN_INVOLVEMENT * ranked[0][1]]
