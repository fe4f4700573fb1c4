"""Takes every batch whole: matches, compares and counts its calls, keeps its events, and abridges it.

A call's fingerprint as one number. Calls with the same mark fit together, and others may.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from collexport.analysis.downsampling.batch_table import Columns, Places, Waits
from collexport.analysis.downsampling.collective_index import Channel, Meetings, key_of
from collexport.analysis.downsampling.event_buffer import (
    BACK,
    DESCRIPTION,
    GROUP,
    OPERATION,
    PEER,
    PHASE,
    SEQUENCE,
    TIME,
    Numbers,
    Stream,
)
from collexport.analysis.failures.mismatches import COMPARED
from collexport.analysis.inputs import BatchReceived, BatchSummary, MismatchCandidate
from collexport.protocol.events import NO_PEER, POINT_TO_POINT, START, Batch, CallMetadata, Group, Operation

MAX_DESCRIPTIONS = 50_000
_SEND, _RECV = int(Operation.SEND), int(Operation.RECV)


class Descriptions:
    """All ranks send much the same ones, again and again. One copy of each is kept."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[CallMetadata, int, int]] = {}

    def of(self, batch: Batch, table: Numbers) -> tuple[dict[int, CallMetadata], Numbers]:
        """The batch's, by their ids, and the mark of each event."""
        known = sorted(map(self._marked, batch.descriptions), key=lambda marked: marked[0].id)
        ids, marks, of_messages = np.array([(own.id, *marks) for own, *marks in known] or [(0, 0, 0)]).T
        places, operations = ids.searchsorted(table[DESCRIPTION]), table[OPERATION]
        found = marks.take(places, mode="clip") ^ operations
        if (is_message := (operations == _SEND) | (operations == _RECV)).any():
            found[is_message] = of_messages.take(places[is_message], mode="clip")
        return {own.id: own for own, *_ in known}, found

    def _marked(self, description: CallMetadata) -> tuple[CallMetadata, int, int]:
        """With its mark in a collective, and in a message, whose ends may differ in all but the dtype."""
        if (key := repr(description)) not in self._known:
            if len(self._known) >= MAX_DESCRIPTIONS:
                self._known.clear()
            self._known[key] = description, hash(repr(COMPARED(description))), hash(repr(description.dtypes))
        return self._known[key]


# They take about 25 bytes each.
MAX_EVENTS = 20_000_000
MAX_GROUPS = 50_000
MAX_LANES = 4096
# Calls can differ and still fit, as a list and a flat tensor do. So many pairs of marks are looked into.
MAX_DISPUTES = 256


class Store:
    def __init__(self, world_size: int) -> None:
        self.streams: defaultdict[int, Stream] = defaultdict(Stream)
        self.waits: defaultdict[int, Waits] = defaultdict(Waits)
        self.meetings = Meetings(world_size)
        self.dropped_until_ns = 0  # for want of room
        self._kept_ns = 0
        self._events = 0
        self._positions: dict[int, int] = {}  # by rank, of its next event
        self._groups: dict[tuple[object, ...], Group] = {}  # one copy of each, however many ranks send it
        self._descriptions = Descriptions()
        self._disputed: set[frozenset[int]] = set()
        self._disputes: list[tuple[int, Channel, int]] = []  # when, where, and the sequence number

    def add(self, arrival: BatchReceived) -> BatchReceived:
        batch, rank = arrival.batch, arrival.batch.source.rank
        stream = self.streams[rank]
        groups = [self._groups.setdefault((*g[:3], g.unseen), g) for g in batch.groups]
        stream.groups.update((group.index_on_rank, group) for group in groups)
        waited_ns = self.waits[rank].count(batch.until_ns + arrival.offset_ns)
        seen = max(0, self._positions.get(rank, 0) - batch.position)
        self._positions[rank] = max(self._positions.get(rank, 0), batch.end_position)

        fields: dict[str, Any] = vars(batch) | {
            "columns": [()] * BACK,
            "places": (),
            "traffic": (),
            "groups": groups,
        }
        if seen < len(batch.columns[0]):
            fields |= self._take(arrival, seen, stream)
        abridged = BatchSummary(**fields, length=len(batch.columns[0]), waited_ns=waited_ns)
        return replace(arrival, batch=abridged)

    def disputes(self, until_ns: int) -> Iterator[MismatchCandidate]:
        """The collectives up to then whose members may not agree."""
        due = [dispute for dispute in self._disputes if dispute[0] <= until_ns]
        self._disputes = [dispute for dispute in self._disputes if dispute[0] > until_ns]
        for _, channel, sequence in due:
            calls = [
                (group, (rank, event[:BACK], description))
                for rank in channel.members
                if (stream := self.streams.get(rank)) is not None
                for event, description in stream.find(sequence)
                if event[PHASE] == START and (group := stream.groups.get(event[GROUP]))
                if key_of(rank, event, group) == channel.key
            ]
            if calls:
                yield MismatchCandidate(calls[0][0], [call for _, call in calls])

    def forget(self, before_ns: int) -> None:
        self._kept_ns = before_ns
        self._events -= sum(stream.forget(before_ns) for stream in self.streams.values())
        self.meetings.forget(before_ns)
        if len(self._groups) > MAX_GROUPS:
            self._groups.clear()

    def _make_room(self) -> None:
        """The oldest eighth goes."""
        ends = [(int(block.times_ns[-1]), rank) for rank, s in self.streams.items() for block in s.blocks]
        for self.dropped_until_ns, rank in sorted(ends)[: len(ends) // 8 + 1]:
            self._events -= len(self.streams[rank].blocks.pop(0))

    def _take(self, arrival: BatchReceived, seen: int, stream: Stream) -> dict[str, list[object]]:
        """Returns the fields of the abridged batch."""
        batch, columns = arrival.batch, Columns(arrival, seen, stream)
        descriptions, marks = self._descriptions.of(batch, columns.table)
        wanted: list[int] = []
        traffic: list[object] = []
        lanes = []
        for event, lane in columns.lanes():
            if (group := stream.groups.get(event[GROUP])) is None:
                continue
            starts = columns.starts(lane)
            wanted += [lane[-1], *starts[-1:]]
            if (kind := (group.key, event[OPERATION], event[PEER])) not in stream.lanes and len(starts):
                wanted.append(starts[0])  # like programs are told by the order of these
                stream.lanes.update([kind][: MAX_LANES - len(stream.lanes)])
                stream.partners.update(
                    {event[PEER]} - {NO_PEER} if event[OPERATION] in POINT_TO_POINT else ()
                )
            sums = columns.traffic(lane, starts)
            traffic.append((event[OPERATION], group.label, len(starts), *vars(sums).values()))
            if channel := self.meetings.open(batch.source.rank, event, group):
                lanes.append((channel, lane))
                if len(starts):
                    self._meet(batch.source.rank, channel, columns.table, starts, marks)
        self.waits[batch.source.rank].note(columns, lanes)

        stream.append(columns.table, descriptions)
        self._events += columns.table.shape[1]
        if self._events > MAX_EVENTS:
            self._make_room()

        places = columns.whereabouts(wanted)
        kept = columns.table[:BACK, places]
        kept[TIME] -= arrival.offset_ns
        rows = kept.tolist()
        named = [descriptions[id] for id in set(rows[DESCRIPTION]) if id in descriptions]
        return {
            "columns": rows,
            "places": (places + seen).tolist(),
            "descriptions": named,
            "traffic": traffic,
        }

    def _meet(self, rank: int, channel: Channel, table: Numbers, starts: Places, marks: Numbers) -> None:
        calls = table[SEQUENCE][starts], table[TIME][starts], starts + self.streams[rank].end, marks[starts]
        for sequence, *pair in channel.add(rank, np.array(calls), self._kept_ns):
            if frozenset(pair) not in self._disputed and len(self._disputed) < MAX_DISPUTES:
                self._disputed.add(frozenset(pair))
                self._disputes.append((int(calls[1][calls[0] == sequence][0]), channel, sequence))
