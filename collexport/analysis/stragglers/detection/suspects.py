"""Which ranks are judged as one, and which are worth a closer look."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import repeat
from statistics import median

from collexport.analysis.stragglers.attribution.delays import Culprit
from collexport.analysis.stragglers.detection.delay_history import DelayBucket
from collexport.analysis.stragglers.detection.delay_stats import (
    Window,
)

# Ranks are one culprit if they share this much of their charges, and each has this share of the worst one's.
MIN_TIED_SHARE = 0.4
MIN_MEMBER_SHARE = 0.3
# Sampling and replay begin at this share of a loss that would be reported, in the window or in its
# latest part, so that their results are there when the finding is.
SUSPICIOUS_SHARE = 0.5
RECENT_SPAN = 1 / 6
MAX_SUSPECTS = 4
# A suspect has at least this share of the worst one's loss.
MIN_SUSPECT_SHARE = 0.15


def tied_groups(histories: Mapping[Culprit, Sequence[DelayBucket]], window: Window) -> list[list[Culprit]]:
    """Each culprit is in one group, most of them alone."""
    lost_ns = dict.fromkeys(histories, 0)
    leaders: dict[Culprit, Culprit] = {}
    for culprit, history in histories.items():
        if not history:
            continue
        episodes, tied_ns = window.within(history), Counter[int]()
        lost_ns[culprit] = sum(episode.lost_ns for episode in episodes)
        for episode in episodes:
            tied_ns.update(episode.tied_ns)
        if tied_ns.total() > MIN_TIED_SHARE * lost_ns[culprit]:
            lowest = max(tied_ns, key=tied_ns.__getitem__)
            if lowest < culprit[0]:
                leaders[culprit] = (lowest,)

    families = defaultdict(list)
    for culprit in histories:
        leader = culprit
        while leader in leaders:
            leader = leaders[leader]
        families[leader].append(culprit)
    groups = []
    for family in families.values():
        if len(family) == 1:
            groups.append(family)
            continue
        floor_ns = MIN_MEMBER_SHARE * max(lost_ns[culprit] for culprit in family)
        together = [culprit for culprit in family if lost_ns[culprit] >= floor_ns]
        if 2 * len(together) > len(histories):  # then they are the norm
            together = []
        groups += [[culprit] for culprit in set(family).difference(together)] + [together] * bool(together)
    return groups


def suspects(
    groups: list[list[Culprit]],
    histories: Mapping[Culprit, Sequence[DelayBucket]],
    window: Window,
    jitter: float,
) -> list[list[Culprit]]:
    """`jitter` is the share of time that the scheduler alone may make the job lose."""
    found: list[list[Culprit]] = []
    for span in (window, window.last(RECENT_SPAN)):
        own_ns = {c: sum(e.lost_ns for e in span.within(own)) for c, own in histories.items() if own}
        lost_ns = [sum(map(own_ns.get, group, repeat(0))) for group in groups]
        worst_ns = max(lost_ns, default=0)
        unusual_ns = max(worst_ns - median(lost_ns or [0]), sum(lost_ns) - jitter * span.observed_ns)
        if unusual_ns > suspicious_ns(span):
            worst_first = sorted(zip(lost_ns, groups, strict=True), reverse=True)[:MAX_SUSPECTS]
            found += [g for ns, g in worst_first if ns > MIN_SUSPECT_SHARE * worst_ns and g not in found]
    return found[: MAX_SUSPECTS + 1]


def suspicious_ns(window: Window) -> float:
    return (
        SUSPICIOUS_SHARE * window.min_lost_fraction * max(window.observed_ns, RECENT_SPAN * window.length_ns)
    )


def ranks_of(group: Sequence[Culprit]) -> tuple[int, ...]:
    return tuple(sorted({rank for culprit in group for rank in culprit}))
