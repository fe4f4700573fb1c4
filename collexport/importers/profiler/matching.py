"""Finds which calls of different ranks belong together, with or without group names and sequence numbers."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from collexport.importers.profiler import clocks
from collexport.importers.profiler.calls import Call
from collexport.importers.profiler.clocks import Collective
from collexport.importers.profiler.rank_trace import RankTrace
from collexport.protocol.events import POINT_TO_POINT, Operation

# Profilers that mark no steps may have started up to this many calls apart.
MAX_SHIFT = 64
# This many calls show well enough whether a shift is right.
COMPARED_CALLS = 256
# Some calls may fail a check: gloo's two threads can swap a pair, and clocks drift.
MIN_FITTING_SHARE = 0.75

_Traces = Mapping[int, RankTrace]
_Calls = Mapping[int, Sequence[Call]]  # by rank


class Channel(NamedTuple):
    """Holds the collectives of one group, or the messages from one rank to another."""

    key: str
    description: str
    collectives: list[Collective]


class Matching(NamedTuple):
    channels: list[Channel]
    offsets_ns: dict[int, int]  # these put each rank's times on one clock
    edges: set[Call]  # they were made before another member's profiler started, or after it stopped


def match(traces: _Traces) -> Matching:
    named, unnamed, edges = list[Channel](), list[Channel](), set[Call]()
    for (key, is_named), calls in _by_channel(traces).items():
        numbered = _by_sequence(calls) or _by_order(calls, traces)
        edges.update(call for own in numbered if len(own) < len(calls) for call in own.values())
        description = next(iter(calls.values()))[0].description if is_named else "default_pg"
        if complete := [own for own in numbered if len(own) == len(calls)]:
            (named if is_named else unnamed).append(Channel(key, description, complete))
    if any(
        1 < len(ranks) < trace.world_size for trace in traces.values() for _, ranks in trace.groups.values()
    ):
        unnamed = [part for channel in unnamed for part in _split_by_group(channel, traces)]
    offsets_ns = clocks.offsets_ns([channel.collectives for channel in named + unnamed], traces)
    fitting = [channel for channel in named + unnamed if _most_fit(channel.collectives, offsets_ns)]
    return Matching(fitting, offsets_ns, edges)


def _by_channel(traces: _Traces) -> dict[tuple[str, bool], dict[int, list[Call]]]:
    """Calls without a group are first taken to be of all ranks. Messages without a peer cannot be paired."""
    channels = defaultdict[tuple[str, bool], dict[int, list[Call]]](dict)
    for rank, trace in traces.items():
        for call in trace.calls:
            key = call.group or call.backend
            if call.operation in POINT_TO_POINT and call.peer in traces.keys() - {rank}:
                ends = (rank, call.peer) if call.operation is Operation.SEND else (call.peer, rank)
                channels[f"{key}/{ends}", True].setdefault(rank, []).append(call)
            elif call.operation not in (*POINT_TO_POINT, Operation.OTHER):
                channels[key, call.group is not None].setdefault(rank, []).append(call)
    return {key: calls for key, calls in channels.items() if len(calls) > 1 or not _are_messages(calls)}


def _are_messages(calls: _Calls) -> bool:
    return next(iter(calls.values()))[0].operation in POINT_TO_POINT


def _by_sequence(calls: _Calls) -> list[Collective]:
    """Each rank counts its own messages, and early builds of nccl2 gave wrong numbers."""
    numbered = defaultdict[int, Collective](dict)
    for rank, own in calls.items():
        for call in own:
            if call.sequence is None or call.peer is not None or rank in numbered[call.sequence]:
                return []
            numbered[call.sequence][rank] = call
    complete = [list(own.values()) for own in numbered.values() if len(own) == len(calls)]
    is_right = complete and _are_alike([(own[0], other) for own in complete for other in own[1:]])
    return [numbered[number] for number in sorted(numbered)] if is_right else []


def _by_order(calls: _Calls, traces: _Traces) -> list[Collective]:
    """Returns nothing unless each rank's calls can be laid beside those of the first."""
    first, numbered = min(calls), defaultdict[int, Collective](dict)
    for rank, own in calls.items():
        shift = 0 if rank == first else _shift(calls[first], own, traces[first], traces[rank])
        if shift is None:
            return []
        for index, call in enumerate(own):
            numbered[index + shift][rank] = call
    return [numbered[number] for number in sorted(numbered)]


def _shift(
    first: Sequence[Call], own: Sequence[Call], first_trace: RankTrace, trace: RankTrace
) -> int | None:
    """Returns what to add to the index of a rank's call to get that of the same call on the first rank."""

    def pairs(shift: int, most: int | None = None) -> list[tuple[Call, Call]]:
        indices = range(max(0, -shift), min(len(own), len(first) - shift))
        return [(first[index + shift], own[index]) for index in indices[:most]]

    if first_trace.steps and trace.steps:
        shifts = list(dict.fromkeys(_shifts_at_steps(first, own, first_trace, trace)))
    elif len(first) == len(own) and _are_alike(pairs(0)):
        return 0
    else:
        shifts = [
            s for s in range(-MAX_SHIFT, MAX_SHIFT + 1) if 2 * len(pairs(s)) > min(len(first), len(own))
        ]
        shifts.sort(key=lambda shift: (clocks.scatter_ns(pairs(shift, COMPARED_CALLS)), abs(shift)))
    return next((shift for shift in shifts if _are_alike(pairs(shift))), None)


def _shifts_at_steps(first: Sequence[Call], own: Sequence[Call], *traces: RankTrace) -> Iterator[int]:
    """The first call of a step is the same on all ranks. The last steps, being whole, come first."""
    for number in sorted(traces[0].steps.keys() & traces[1].steps.keys(), reverse=True):
        theirs, mine = (
            bisect_left(calls, trace.steps[number].begin_ns, key=attrgetter("issued_ns"))
            for calls, trace in zip((first, own), traces, strict=True)
        )
        if theirs < len(first) and mine < len(own):
            yield theirs - mine


def _are_alike(pairs: Sequence[tuple[Call, Call]]) -> bool:
    if not all(one.operation == other.operation or one.peer is not None for one, other in pairs):
        return False
    sized = [
        (a.nbytes, b.nbytes) for a, b in pairs if a.nbytes and b.nbytes and a.operation is Operation.ALLREDUCE
    ]
    return sum(one == other for one, other in sized) >= MIN_FITTING_SHARE * len(sized)


def _most_fit(collectives: Sequence[Collective], offsets_ns: Mapping[int, int]) -> bool:
    return sum(clocks.fits(own, offsets_ns) for own in collectives) >= MIN_FITTING_SHARE * len(collectives)


def _split_by_group(channel: Channel, traces: _Traces) -> list[Channel]:
    """A group has its own streams or threads. Each is of the largest group with which all its calls overlap.

    The clocks are taken as they are, unless the offsets of the stream whose ends agree best explain more.
    """
    streams = defaultdict[tuple[int, str], list[Collective]](list)
    for collective in channel.collectives:
        for rank, call in collective.items():
            streams[rank, call.stream].append(collective)
    first, parts = min(channel.collectives[0]), dict[tuple[int, ...], Channel]()
    steadiest = min(
        (own for (rank, _), own in streams.items() if rank == first),
        key=lambda own: sum(
            clocks.scatter_ns([(c[first], c[rank]) for c in own[:COMPARED_CALLS]]) for rank in own[0]
        ),
    )
    choices = (
        {key: _largest_fit(own, traces[key[0]], offsets_ns) for key, own in streams.items()}
        for offsets_ns in (
            {r: t.origin_ns for r, t in traces.items()},
            clocks.offsets_ns([steadiest], traces),
        )
    )
    groups = max(
        choices, key=lambda own: (all(own.values()), max(len(g[1]) if g else 0 for g in own.values()))
    )
    for collective in channel.collectives:
        chosen = {rank: groups[rank, call.stream] for rank, call in collective.items()}
        for description, members in set(filter(None, chosen.values())):
            if all(chosen[rank] == (description, members) for rank in members):
                part = parts.setdefault(members, Channel(f"{channel.key}:{len(parts)}", description, []))
                part.collectives.append({rank: collective[rank] for rank in members})
    return list(parts.values())


def _largest_fit(
    collectives: Sequence[Collective], trace: RankTrace, offsets_ns: Mapping[int, int]
) -> tuple[str, tuple[int, ...]] | None:
    for description, ranks in sorted(trace.groups.values(), key=lambda group: -len(group[1])):
        members = tuple(rank for rank in ranks if rank in collectives[0])
        parts = ({rank: own[rank] for rank in members} for own in collectives[:COMPARED_CALLS])
        if len(members) > 1 and trace.rank in members and all(clocks.fits(own, offsets_ns) for own in parts):
            return description, members
    return None
