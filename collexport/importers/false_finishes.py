"""A dump can be wrong about whether a call has finished, as after a timeout. The other dumps can tell."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from collexport.events import NO_PEER, SECOND_NS, SYNCHRONISING, Group
from collexport.importers.dump_calls import RankDump
from collexport.importers.trace import Row

# A rank that lacks more of the collectives which another has finished was dumped earlier, while the job ran.
MAX_FAILED_CALLS = 32
# So was one that lacks a collective which took less than this: nobody gives up so soon.
MIN_ABORT_NS = SECOND_NS
# The wall clocks of two nodes are taken to differ by less.
CLOCK_ERROR_NS = SECOND_NS

_Rows = dict[int, list[Row]]
_Dumps = Mapping[int, RankDump]


def add_those_not_marked_yet(rows: _Rows, dumps: _Dumps) -> None:
    """gloo marks a call a moment after it has returned, so another member's mark counts too."""
    marked = {
        (row.group, row.sequence)
        for own in dumps.values()
        for row, *_ in own.calls
        if own.is_gloo and row.end_ns is not None and row.operation in SYNCHRONISING and not own.has_outwaited
    }
    for own in rows.values():
        for call, row in enumerate(own):
            if row.end_ns is None and row.peer == NO_PEER and (row.group, row.sequence) in marked:
                own[call] = row._replace(end_ns=row.start_ns)


def undo_those_that_lack_a_member(rows: _Rows, dumps: _Dumps, groups: Mapping[str, Group]) -> set[int]:
    """Returns the ranks that are behind only because they were dumped earlier."""
    reached = {r: {row.group: row.sequence for row in own if row.peer == NO_PEER} for r, own in rows.items()}
    last_ones = {
        name: min((reached[r].get(name, 0), dumps[r].since_ns) for r in ranks)
        for name, group in groups.items()
        if (ranks := [rank for rank in group.ranks or () if rank in rows and not dumps[rank].is_vague])
    }
    outdated = set()
    for own in rows.values():
        lacked = defaultdict(list)
        for call, row in enumerate(own):
            if row.end_ns and row.operation in SYNCHRONISING and row.group in last_ones:
                number, since_ns = last_ones[row.group]
                is_in_ring = number or not since_ns or row.start_ns > since_ns + CLOCK_ERROR_NS
                if row.sequence > number and is_in_ring:
                    lacked[row.group].append(call)
        first = len(own)
        for name, calls in lacked.items():
            start_ns, end_ns = own[calls[0]].start_ns, own[calls[0]].end_ns or 0
            if len(calls) > MAX_FAILED_CALLS or 0 < end_ns - start_ns < MIN_ABORT_NS:
                members, until = groups[name].ranks or (), own[calls[-1]].sequence
                outdated |= {r for r in members if r in rows and reached[r].get(name, 0) < until}
            else:
                first = min(first, calls[0])
        own[first:] = [row._replace(end_ns=None) for row in own[first:]]
    return outdated


def undo_those_that_may_lack(
    absent: Sequence[int], rows: _Rows, dumps: _Dumps, groups: dict[str, Group]
) -> None:
    """For gloo, which does not tell who is in a group: the `absent` join those that nobody has got beyond."""
    lasts = {rank: own[-1] for rank, own in rows.items() if own and dumps[rank].is_gloo}
    somebody_waits = any(last.end_ns is None for last in lasts.values())
    for name, sequence in {(last.group, last.sequence) for last in lasts.values()} if absent else ():
        present = [rank for rank in groups[name].ranks or () if rank in rows]
        if not all(r in lasts and (lasts[r].group, lasts[r].sequence) == (name, sequence) for r in present):
            continue
        if somebody_waits or all(dumps[rank].has_outwaited for rank in present):
            groups[name] = groups[name]._replace(ranks=tuple(sorted({*present, *absent})))
            for rank in present:
                rows[rank][-1] = lasts[rank]._replace(end_ns=None)
