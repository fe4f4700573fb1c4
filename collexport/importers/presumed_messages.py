"""nccl2 marks each message of a batch as finished when it is issued. The partner's dump shows if it can be."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from collexport.events import NO_PEER, SYNCHRONISING, Group, Operation
from collexport.importers.dump_calls import Call, RankDump

_Dumps = Mapping[int, RankDump]


def checked(dumps: _Dumps, groups: Mapping[str, Group]) -> _Dumps:
    """Returns the dumps, each cut off after its first such message that the partner has not issued."""
    return {rank: _cut(own, rank, dumps, groups) for rank, own in dumps.items()}


def _cut(own: RankDump, rank: int, dumps: _Dumps, groups: Mapping[str, Group]) -> RankDump:
    calls, unpaired = own.calls, set[int]()
    proven = max((i for i, c in enumerate(calls) if c.row.end_ns is not None and not c.is_presumed), default=-1)
    for group, operation, peer in {_channel(call) for call in calls[proven + 1 :] if call.is_presumed}:
        members = groups[group].ranks or ()
        if peer < len(members) and rank in members:
            reverse = Operation.RECV if operation is Operation.SEND else Operation.SEND
            channels = (group, operation, peer), (group, reverse, members.index(rank))
            unpaired.update(_unpaired(own, dumps.get(members[peer]), *channels))
    if (first := min((i for i in unpaired if i > proven and calls[i].is_presumed), default=None)) is None:
        return own
    waiting = calls[first]._replace(row=calls[first].row._replace(sequence=0, end_ns=None))
    return replace(own, calls=[*calls[:first], waiting])


def _unpaired(own: RankDump, partner: RankDump | None, channel: object, counterpart: object) -> list[int]:
    """Returns the places of the messages that are known to lack their partner."""
    places = [i for i, call in enumerate(own.calls) if _channel(call) == channel]
    if partner is None:
        return places
    # Messages have no common numbers, so they are counted from a collective that both have finished.
    own_meetings, partners_meetings = _meetings(own.calls), _meetings(partner.calls)
    if common := own_meetings.keys() & partners_meetings.keys():
        latest = max(common, key=own_meetings.__getitem__)
        since, partners_since = own_meetings[latest], partners_meetings[latest]
    elif not (own.since_ns or partner.since_ns):
        since = partners_since = 0
    else:
        return []
    issued = sum(_channel(call) == counterpart for call in partner.calls[partners_since:])
    return [place for place in places if place >= since][issued:]


def _meetings(calls: Sequence[Call]) -> dict[tuple[str, int], int]:
    return {
        (row.group, row.sequence): place
        for place, (row, *_) in enumerate(calls)
        if row.peer == NO_PEER and row.operation in SYNCHRONISING and row.end_ns is not None
    }


def _channel(call: Call) -> tuple[str, Operation, int]:
    return call.row.group, call.row.operation, call.row.peer
