"""Estimates how the ranks' clocks differ, from collectives, which end together on all members."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median_low

from collexport.importers.profiler.calls import Call
from collexport.importers.profiler.rank_trace import RankTrace
from collexport.protocol.events import MILLISECOND_NS, SYNCHRONISING

# A call may seem to end this long before its last member came, since no offset is exact.
TOLERANCE_NS = 2 * MILLISECOND_NS

Collective = dict[int, Call]  # by rank


def offsets_ns(channels: Sequence[Sequence[Collective]], traces: Mapping[int, RankTrace]) -> dict[int, int]:
    """Returns what to add to each rank's times. Ranks that never meet keep their nodes' clocks."""
    of_rank = defaultdict[int, list[int]](list)
    ordered = sorted(channels, key=lambda own: (not any(map(_synchronises, own)), -len(own[0])))
    for index, collectives in enumerate(ordered):
        for rank in collectives[0]:
            of_rank[rank].append(index)
    offsets, used = dict[int, int](), set[int]()
    for first in sorted(traces):
        unvisited = [first] * (first not in offsets)
        offsets.setdefault(first, traces[first].origin_ns)
        for rank in unvisited:
            for collectives in (ordered[index] for index in of_rank[rank] if index not in used):
                for other in collectives[0].keys() - offsets.keys():
                    pairs = [(own[rank], own[other]) for own in collectives]
                    offsets[other] = offsets[rank] + _offset_ns(pairs, traces[rank], traces[other])
                    unvisited.append(other)
            used.update(of_rank[rank])
    return offsets


def fits(collective: Collective, offsets: Mapping[int, int]) -> bool:
    """Returns False if a member would have finished before another came, in a call that needs them all."""
    last_ns = max(call.start_ns + offsets[rank] for rank, call in collective.items())
    first_end_ns = min(call.end_ns + offsets[rank] for rank, call in collective.items())
    return last_ns <= first_end_ns + TOLERANCE_NS or not _synchronises(collective)


def scatter_ns(pairs: Sequence[tuple[Call, Call]]) -> float:
    """Returns how much the differences of the ends vary. For calls that belong together, they hardly do."""
    differences = [one.end_ns - other.end_ns for one, other in pairs]
    usual_ns = median_low(differences)
    return sum(abs(ns - usual_ns) for ns in differences) / len(differences)


def _offset_ns(pairs: Sequence[tuple[Call, Call]], one: RankTrace, other: RankTrace) -> int:
    meeting = [pair for pair in pairs if pair[0].operation in SYNCHRONISING]
    estimate_ns = median_low(a.end_ns - b.end_ns for a, b in meeting or pairs)
    if not meeting:  # A sender, or the root of a broadcast, need not wait. So only the clocks tell.
        is_near = abs(estimate_ns - other.origin_ns + one.origin_ns) <= max(
            a.end_ns - a.start_ns for a, _ in pairs
        )
        return other.origin_ns - one.origin_ns if is_near else estimate_ns
    least_ns = max(a.start_ns - b.end_ns for a, b in meeting)
    most_ns = min(a.end_ns - b.start_ns for a, b in meeting)
    if one.host and one.host == other.host and least_ns <= other.origin_ns - one.origin_ns <= most_ns:
        return other.origin_ns - one.origin_ns
    return min(max(estimate_ns, least_ns), most_ns) if least_ns <= most_ns else estimate_ns


def _synchronises(collective: Collective) -> bool:
    return next(iter(collective.values())).operation in SYNCHRONISING
