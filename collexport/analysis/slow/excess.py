"""Charges the ranks on the critical path. Somebody is always on it, so only excess over peers counts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from collexport.analysis.slow.excuses import Excuses
from collexport.analysis.slow.timeline import Link, Stretch, Timeline, Work
from collexport.events import Pause

# A pause counts only if it is this many times the peers': ranks that collect together never take
# quite equally long, and that is no reason to change anything.
TOGETHER_RATIO = 2


@dataclass(frozen=True, slots=True)
class Charge:
    stretch: Stretch
    judged: bool  # False if any excess but a GC pause would have gone unseen
    gc_ns: int = 0
    other_ns: int = 0
    sole_ns: int = 0  # the part by which even the next latest peer had to wait
    pauses: Sequence[Pause] = ()


def charges(path: Sequence[Stretch], timelines: Mapping[int, Timeline], excuses: Excuses) -> Iterator[Charge]:
    """One charge for each stretch of `path`, which runs back in time. Peers come from `timelines`."""
    on_path = True
    # A rank cannot have cost more than it was late by. So a wait that we did not see, which ranks
    # begin apart and end together, is never charged, and neither is a delay that was made up for.
    lateness_ns = lead_ns = float("inf")
    for stretch in path:
        cohorts = (
            [w for w in cohort if w.rank != stretch.rank and w.rank in timelines]
            for cohort in stretch.cohorts
        )
        peers: list[Work] = max(cohorts, key=len, default=[])
        if not on_path or len(timelines) == 1:
            yield Charge(stretch, judged=on_path)
        else:
            if peers:
                own_ns = stretch.end_ns - stretch.call.uncertainty_ns - max(p.uncertainty_ns for p in peers)
                lateness_ns = min(lateness_ns, own_ns - median(peer.end_ns for peer in peers))
                lead_ns = min(lead_ns, own_ns - max(peer.end_ns for peer in peers))
            charge = _charge(stretch, peers, timelines, excuses, lateness_ns, lead_ns)
            lateness_ns -= charge.gc_ns + charge.other_ns
            lead_ns -= charge.sole_ns
            yield charge

        if stretch.link is not Link.OWN:
            on_path = stretch.link is Link.RELEASED
            lateness_ns = lead_ns = float("inf")


def _charge(
    stretch: Stretch,
    peers: list[Work],
    timelines: Mapping[int, Timeline],
    excuses: Excuses,
    lateness_ns: float,
    lead_ns: float,
) -> Charge:
    length_ns = stretch.end_ns - stretch.begin_ns
    judged = stretch.comparable and bool(peers)
    usual_pause_ns = _usual_pause_ns(stretch, peers, timelines)
    extra_pause_ns = max(0, stretch.paused_ns - usual_pause_ns)
    excess_ns = (
        length_ns - median(peer.end_ns - peer.begin_ns for peer in peers) if judged else extra_pause_ns
    )

    if excess_ns > 0:
        excess_ns -= excuses.total_ns(stretch.begin_ns, stretch.end_ns)
    total_ns = int(max(0, min(excess_ns, lateness_ns)))
    gc_ns = int(min(total_ns, extra_pause_ns))
    other_ns = total_ns - gc_ns
    if stretch.paused_ns < TOGETHER_RATIO * usual_pause_ns:
        gc_ns = 0
    pauses = timelines[stretch.rank].pauses.overlapping(stretch.begin_ns, stretch.end_ns) if gc_ns else ()
    return Charge(stretch, judged, gc_ns, other_ns, int(max(0, min(gc_ns + other_ns, lead_ns))), pauses)


def _usual_pause_ns(stretch: Stretch, peers: list[Work], timelines: Mapping[int, Timeline]) -> float:
    if not stretch.paused_ns:
        return 0
    if peers:
        return median(peer.paused_ns for peer in peers)
    # Ranks with other programs reach a planned collection at about the same time, not at the same call.
    around = (stretch.begin_ns - stretch.paused_ns, stretch.end_ns + stretch.paused_ns)
    return median(line.pauses.total_ns(*around) for rank, line in timelines.items() if rank != stretch.rank)
