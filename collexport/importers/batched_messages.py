"""A dump does not say which messages of a batch have finished. The partner's dump shows which can have.

nccl2 may mark each as finished when it is issued. Otherwise none is marked until all have finished.
"""

from collections.abc import Mapping
from dataclasses import replace

from collexport.events import NO_PEER, SYNCHRONISING, Group, Operation
from collexport.importers.dump_calls import Call, RankDump

_Dumps = Mapping[int, RankDump]


def checked(dumps: _Dumps, groups: Mapping[str, Group]) -> dict[int, RankDump]:
    """Returns the dumps, with a batch's messages unfinished where their partners have not issued theirs."""
    return {rank: _checked(own, _lacking(rank, dumps, groups)) for rank, own in dumps.items()}


def _checked(own: RankDump, lacking: set[int]) -> RankDump:
    calls = own.calls
    if (first := min(lacking, default=None)) is None:
        return own
    row = calls[first].row
    if calls[first].is_presumed:
        waiting = calls[first]._replace(row=row._replace(sequence=0, end_ns=None))
        return replace(own, calls=[*calls[:first], waiting])
    if not calls[first].is_batched:
        return own
    # The batch waits for those, whatever has become of its other messages.
    begin = next((i + 1 for i in reversed(range(first)) if not calls[i].is_batched), 0)
    end = next((i for i in range(first, len(calls)) if not calls[i].is_batched), len(calls))
    others = {i for i in range(begin, end) if calls[i].row.end_ns is None} - lacking
    return replace(own, calls=[call for i, call in enumerate(calls) if i not in others])


def _lacking(rank: int, dumps: _Dumps, groups: Mapping[str, Group]) -> set[int]:
    """Returns the places of the messages that lack their partner, after the last call that is surely over."""
    own, unpaired = dumps[rank], set[int]()
    over = (i for i, call in enumerate(own.calls) if call.row.end_ns is not None and not call.is_presumed)
    since = max(over, default=-1) + 1
    for group, operation, peer in {_channel(call) for call in own.calls[since:] if call.row.peer != NO_PEER}:
        members = groups[group].ranks or ()
        if peer < len(members) and rank in members:
            reverse = Operation.RECV if operation is Operation.SEND else Operation.SEND
            channels = (group, operation, peer), (group, reverse, members.index(rank))
            unpaired.update(_unpaired(own, dumps.get(members[peer]), *channels))
    return {place for place in unpaired if place >= since}


def _unpaired(own: RankDump, partner: RankDump | None, channel: object, counterpart: object) -> list[int]:
    """Returns the places of the messages that are known to lack their partner."""
    places = [i for i, call in enumerate(own.calls) if _channel(call) == channel]
    if partner is None:
        return places
    # Messages have no common numbers, so they are counted from a collective that both have finished.
    own_meetings, partners_meetings = _meetings(own), _meetings(partner)
    if common := own_meetings.keys() & partners_meetings.keys():
        latest = max(common, key=own_meetings.__getitem__)
        since, partners_since = own_meetings[latest], partners_meetings[latest]
    elif own.whole_from is partner.whole_from is None:
        since = partners_since = 0
    else:
        return []
    issued = sum(_channel(call) == counterpart for call in partner.calls[partners_since:])
    return [place for place in places if place >= since][issued:]


def _meetings(own: RankDump) -> dict[tuple[str, int], int]:
    return {
        (row.group, row.sequence): place
        for place, (row, *_) in enumerate(own.calls)
        if place >= (own.whole_from or 0) and row.operation in SYNCHRONISING and row.end_ns is not None
    }


def _channel(call: Call) -> tuple[str, Operation, int]:
    return call.row.group, call.row.operation, call.row.peer
