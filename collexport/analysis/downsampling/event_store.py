"""Stores every event of a downsampled job, matches and counts its calls, and summarises each batch."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from collexport.analysis import bounded
from collexport.analysis.downsampling.batch_table import BatchTable, Places
from collexport.analysis.downsampling.collective_index import Channel, CollectiveIndex, WaitCounter, key_of
from collexport.analysis.downsampling.event_buffer import (
    BACK,
    DESCRIPTION,
    GROUP,
    OPERATION,
    PEER,
    PHASE,
    SEQUENCE,
    TIME,
    EventBuffer,
    Numbers,
)
from collexport.analysis.failures.mismatches import COMPARED
from collexport.analysis.inputs import BatchReceived, BatchSummary, MismatchCandidate
from collexport.protocol.events import NO_PEER, POINT_TO_POINT, START, Batch, CallMetadata, Group, Operation

# An event takes about 25 bytes.
MAX_EVENTS = 20_000_000
MAX_GROUPS = 50_000
MAX_CALL_KINDS = 4096
# Calls can differ and still fit, as a list and a flat tensor do. This many pairs of hashes are checked.
MAX_CANDIDATES = 256
MAX_METADATA = 50_000
_SEND, _RECV = int(Operation.SEND), int(Operation.RECV)


class _MetadataCache:
    """Keeps one copy of the call metadata that all ranks send again and again, and hashes it.

    Calls with the same hash fit together. Calls with different hashes may still do so.
    """

    def __init__(self) -> None:
        self._known: dict[str, tuple[CallMetadata, int, int]] = {}

    def of(self, batch: Batch, table: Numbers) -> tuple[dict[int, CallMetadata], Numbers]:
        """Returns the batch's metadata by id, and the hash of each event."""
        known = sorted(map(self._hashed, batch.descriptions), key=lambda hashed: hashed[0].id)
        ids, hashes, of_messages = np.array([(own.id, *hashes) for own, *hashes in known] or [(0, 0, 0)]).T
        places, operations = ids.searchsorted(table[DESCRIPTION]), table[OPERATION]
        found = hashes.take(places, mode="clip") ^ operations
        if (is_message := (operations == _SEND) | (operations == _RECV)).any():
            found[is_message] = of_messages.take(places[is_message], mode="clip")
        return {own.id: own for own, *_ in known}, found

    def _hashed(self, metadata: CallMetadata) -> tuple[CallMetadata, int, int]:
        """Adds its hash for a collective, and for a message, whose ends may differ in all but the dtype."""
        if (key := repr(metadata)) not in self._known:
            if len(self._known) >= MAX_METADATA:
                self._known.clear()
            self._known[key] = metadata, hash(repr(COMPARED(metadata))), hash(repr(metadata.dtypes))
        return self._known[key]


class EventStore:
    """Holds each rank's recent events, and the index of their collectives."""

    def __init__(self, world_size: int) -> None:
        self.buffers: defaultdict[int, EventBuffer] = defaultdict(EventBuffer)
        self.waits: defaultdict[int, WaitCounter] = defaultdict(WaitCounter)
        self.collectives = CollectiveIndex(world_size)
        self.dropped_until_ns = 0  # events up to then were dropped to make room
        self._kept_ns = 0
        self._events = 0
        self._positions: dict[int, int] = {}  # by rank, of its next event
        self._groups: dict[tuple[object, ...], Group] = {}  # one copy of each, however many ranks send it
        self._metadata = _MetadataCache()
        self._differing_hashes: set[frozenset[int]] = set()
        self._candidates: list[tuple[int, Channel, int]] = []  # with time and sequence number

    def add(self, received: BatchReceived) -> BatchReceived:
        """Stores the batch, and returns its summary."""
        batch, rank = received.batch, received.batch.source.rank
        buffer = self.buffers[rank]
        groups = [self._groups.setdefault((*g[:3], g.unseen), g) for g in batch.groups]
        for group in groups:
            bounded.put(buffer.groups, group.index_on_rank, group)
        waited_ns = self.waits[rank].count(batch.until_ns + received.offset_ns)
        seen = max(0, self._positions.get(rank, 0) - batch.position)
        self._positions[rank] = max(self._positions.get(rank, 0), batch.end_position)

        fields: dict[str, Any] = dict(vars(batch), columns=[()] * BACK, places=(), traffic=(), groups=groups)
        if seen < len(batch.columns[0]):
            fields |= self._store_events(received, seen, buffer)
        summary = BatchSummary(**fields, length=len(batch.columns[0]), waited_ns=waited_ns)
        return replace(received, batch=summary)

    def mismatch_candidates(self, until_ns: int) -> Iterator[MismatchCandidate]:
        """Yields the collectives up to that time whose members may disagree."""
        due = [candidate for candidate in self._candidates if candidate[0] <= until_ns]
        self._candidates = [candidate for candidate in self._candidates if candidate[0] > until_ns]
        for _, channel, sequence in due:
            calls = [
                (group, (rank, event[:BACK], metadata))
                for rank in channel.members
                if (buffer := self.buffers.get(rank)) is not None
                for event, metadata in buffer.find(sequence)
                if event[PHASE] == START and (group := buffer.groups.get(event[GROUP]))
                if key_of(rank, event, group) == channel.key
            ]
            if calls:
                yield MismatchCandidate(calls[0][0], [call for _, call in calls])

    def forget(self, before_ns: int) -> None:
        self._kept_ns = before_ns
        self._events -= sum(buffer.forget(before_ns) for buffer in self.buffers.values())
        self.collectives.forget(before_ns)
        if len(self._groups) > MAX_GROUPS:
            self._groups.clear()

    def _make_room(self) -> None:
        """Drops the oldest eighth of the blocks."""
        ends = [(int(block.times_ns[-1]), rank) for rank, s in self.buffers.items() for block in s.blocks]
        for self.dropped_until_ns, rank in sorted(ends)[: len(ends) // 8 + 1]:
            self._events -= len(self.buffers[rank].blocks.pop(0))

    def _store_events(self, received: BatchReceived, seen: int, buffer: EventBuffer) -> dict[str, Any]:
        """Stores the new events of a batch, and returns the fields of its summary."""
        batch, batch_table = received.batch, BatchTable(received, seen, buffer)
        descriptions, hashes = self._metadata.of(batch, batch_table.table)
        # A call whose metadata is lost stays in the summary, where the failure detector notices that.
        is_lost = (batch_table.table[PHASE] == START) & ~np.isin(
            batch_table.table[DESCRIPTION], [*descriptions]
        )
        wanted: list[int] = is_lost.nonzero()[0][: bool(descriptions)].tolist()
        traffic: list[object] = []
        call_kinds = []
        for event, own_places in batch_table.call_kinds():
            if (group := buffer.groups.get(event[GROUP])) is None:
                continue
            starts = batch_table.starts(own_places)
            wanted += [own_places[-1], *starts[-1:]]
            if (kind := (group.key, event[OPERATION], event[PEER])) not in buffer.call_kinds and len(starts):
                wanted.append(starts[0])  # the order of these shows which ranks run the same program
                buffer.call_kinds.update([kind][: MAX_CALL_KINDS - len(buffer.call_kinds)])
                if event[OPERATION] in POINT_TO_POINT and event[PEER] != NO_PEER:
                    buffer.partners.add(event[PEER])
            sums = batch_table.traffic(own_places, starts)
            traffic.append((event[OPERATION], group.label, len(starts), *sums))
            if channel := self.collectives.open(batch.source.rank, event, group):
                call_kinds.append((channel, own_places))
                if len(starts):
                    self._match(batch.source.rank, channel, batch_table.table, starts, hashes)
        self.waits[batch.source.rank].add(batch_table, call_kinds)

        buffer.append(batch_table.table, descriptions)
        self._events += batch_table.table.shape[1]
        if self._events > MAX_EVENTS:
            self._make_room()

        places = batch_table.summary_places(wanted)
        kept = batch_table.table[:BACK, places]
        kept[TIME] -= received.offset_ns
        rows, indices = kept.tolist(), (places + seen).tolist()
        named = [descriptions[id] for id in set(rows[DESCRIPTION]) if id in descriptions]
        return {"columns": rows, "places": indices, "descriptions": named, "traffic": traffic}

    def _match(self, rank: int, channel: Channel, table: Numbers, starts: Places, hashes: Numbers) -> None:
        calls = table[SEQUENCE][starts], table[TIME][starts], starts + self.buffers[rank].end, hashes[starts]
        for sequence, *pair in channel.add(rank, np.array(calls), self._kept_ns):
            if frozenset(pair) not in self._differing_hashes and len(self._differing_hashes) < MAX_CANDIDATES:
                self._differing_hashes.add(frozenset(pair))
                self._candidates.append((int(calls[1][calls[0] == sequence][0]), channel, sequence))
