"""Compares the dumps to correct which calls have finished. A single dump can be wrong, as after a timeout.

nccl2 may mark each message of a batch as finished when it is issued, and other backends mark none until all
have finished. Only the partner's dump shows which of them can have finished.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from collexport.importers.flight_recorder.calls import DumpedCall, RankDump
from collexport.importers.trace import Row
from collexport.protocol.events import NO_PEER, SECOND_NS, SYNCHRONISING, Group, Operation

# A rank that lacks more than this many of another's finished collectives was dumped while the job still ran.
MAX_FAILED_CALLS = 32
# So was one that lacks a collective which took less than this: nobody gives up so soon.
MIN_ABORT_NS = SECOND_NS
# The wall clocks of two nodes are taken to differ by less.
CLOCK_ERROR_NS = SECOND_NS

_Dumps = Mapping[int, RankDump]
_Rows = dict[int, list[Row]]


def with_messages_checked(dumps: _Dumps, groups: Mapping[str, Group]) -> dict[int, RankDump]:
    """Returns the dumps, with a batch's messages unfinished where their partners have not issued theirs."""
    return {rank: _wait_for_unpaired(own, _unpaired(rank, dumps, groups)) for rank, own in dumps.items()}


def _wait_for_unpaired(own: RankDump, unpaired: set[int]) -> RankDump:
    calls = own.calls
    if (first := min(unpaired, default=None)) is None:
        return own
    row = calls[first].row
    if calls[first].is_presumed:
        waiting = calls[first]._replace(row=row._replace(sequence=0, end_ns=None))
        return replace(own, calls=[*calls[:first], waiting])
    if not calls[first].is_batched:
        return own
    # The batch waits for its unpaired messages, whatever has become of the others.
    begin = next((i + 1 for i in reversed(range(first)) if not calls[i].is_batched), 0)
    end = next((i for i in range(first, len(calls)) if not calls[i].is_batched), len(calls))
    others = {i for i in range(begin, end) if calls[i].row.end_ns is None} - unpaired
    return replace(own, calls=[call for i, call in enumerate(calls) if i not in others])


def _unpaired(rank: int, dumps: _Dumps, groups: Mapping[str, Group]) -> set[int]:
    """Returns the indices of the messages that lack a partner, after the last call that surely finished."""
    own, unpaired = dumps[rank], set[int]()
    over = (i for i, call in enumerate(own.calls) if call.row.end_ns is not None and not call.is_presumed)
    since = max(over, default=-1) + 1
    for group, operation, peer in {_channel(call) for call in own.calls[since:] if call.row.peer != NO_PEER}:
        members = groups[group].ranks or ()
        if peer < len(members) and rank in members:
            reverse = Operation.RECV if operation is Operation.SEND else Operation.SEND
            channels = (group, operation, peer), (group, reverse, members.index(rank))
            unpaired.update(_unpaired_on(own, dumps.get(members[peer]), *channels))
    return {index for index in unpaired if index >= since}


def _unpaired_on(own: RankDump, partner: RankDump | None, channel: object, counterpart: object) -> list[int]:
    """Returns the indices of one channel's messages that are known to lack their partner."""
    indices = [i for i, call in enumerate(own.calls) if _channel(call) == channel]
    if partner is None:
        return indices
    # Messages have no common numbers, so they are counted from a collective that both have finished.
    own_points, partners_points = _sync_points(own), _sync_points(partner)
    if common := own_points.keys() & partners_points.keys():
        latest = max(common, key=own_points.__getitem__)
        since, partners_since = own_points[latest], partners_points[latest]
    elif own.complete_from is partner.complete_from is None:
        since = partners_since = 0
    else:
        return []
    issued = sum(_channel(call) == counterpart for call in partner.calls[partners_since:])
    return [index for index in indices if index >= since][issued:]


def _sync_points(own: RankDump) -> dict[tuple[str, int], int]:
    return {
        (row.group, row.sequence): index
        for index, (row, *_) in enumerate(own.calls)
        if index >= (own.complete_from or 0) and row.operation in SYNCHRONISING and row.end_ns is not None
    }


def _channel(call: DumpedCall) -> tuple[str, Operation, int]:
    return call.row.group, call.row.operation, call.row.peer


def finish_unmarked_collectives(rows: _Rows, dumps: _Dumps) -> None:
    """gloo marks a call a moment after it has returned, so another member's mark counts too."""
    marked = {
        (row.group, row.sequence)
        for own in dumps.values()
        for row, *_ in own.calls
        if own.is_gloo and row.end_ns is not None and row.operation in SYNCHRONISING and not own.has_timed_out
    }
    for own in rows.values():
        for call, row in enumerate(own):
            if row.end_ns is None and row.peer == NO_PEER and (row.group, row.sequence) in marked:
                own[call] = row._replace(end_ns=row.start_ns)


def reopen_incomplete_collectives(rows: _Rows, dumps: _Dumps, groups: Mapping[str, Group]) -> set[int]:
    """Undoes the finish of calls that a member never issued. Returns the ranks that were dumped too early."""
    reached = {r: {row.group: row.sequence for row in own if row.peer == NO_PEER} for r, own in rows.items()}
    least_reached = {
        name: min((reached[r].get(name, 0), dumps[r].since_ns) for r in ranks)
        for name, group in groups.items()
        if (ranks := [rank for rank in group.ranks or () if rank in rows and not dumps[rank].has_gaps])
    }
    outdated = set()
    for own in rows.values():
        lacked = defaultdict(list)
        for call, row in enumerate(own):
            if row.end_ns and row.operation in SYNCHRONISING and row.group in least_reached:
                number, since_ns = least_reached[row.group]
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


def reopen_last_gloo_calls(
    absent: Sequence[int], rows: _Rows, dumps: _Dumps, groups: dict[str, Group]
) -> None:
    """gloo records no members, so `absent` ranks are added to each group whose call nobody has got past."""
    lasts = {rank: own[-1] for rank, own in rows.items() if own and dumps[rank].is_gloo}
    somebody_waits = any(last.end_ns is None for last in lasts.values())
    for name, sequence in {(last.group, last.sequence) for last in lasts.values()} if absent else ():
        present = [rank for rank in groups[name].ranks or () if rank in rows]
        if not all(r in lasts and (lasts[r].group, lasts[r].sequence) == (name, sequence) for r in present):
            continue
        if somebody_waits or all(dumps[rank].has_timed_out for rank in present):
            groups[name] = groups[name]._replace(ranks=tuple(sorted({*present, *absent})))
            for rank in present:
                rows[rank][-1] = lasts[rank]._replace(end_ns=None)
