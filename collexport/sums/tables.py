"""Puts the events of several ranks into one table, and looks keys up in a table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collexport.protocol.events import Event

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]

# A table of events has a row for each field of Event, then the rank, and then the position in its queue.
PHASE, TIME, FLAGS, BACKWARD, CALL, OPERATION, GROUP, DESCRIPTION, NBYTES, PEER, TAG, SEQUENCE = range(12)
RANK = FIELDS = len(Event._fields)
POSITION = RANK + 1
NO_EVENTS = np.zeros((POSITION + 1, 0), np.int64)

# A rank's oldest open call is forgotten beyond this many.
MAX_OPEN_CALLS = 1024
_ODD_FACTOR = 0x2545F4914F6CDD1D
_RANK_BITS = 20


class EventBlock(NamedTuple):
    """Consecutive events of one rank. The groups and descriptions may be records, or their JSON arrays."""

    rank: int
    position: int
    columns: Numbers
    groups: Sequence[Sequence[Any]]
    descriptions: Sequence[Sequence[Any]] = ()

    @property
    def end_position(self) -> int:
        return self.position + int(self.columns.shape[1])


def events_of(blocks: Sequence[EventBlock]) -> Numbers:
    table, begin = np.empty((len(NO_EVENTS), sum(block.columns.shape[1] for block in blocks)), np.int64), 0
    for block in blocks:
        own = table[:, begin : (begin := begin + block.columns.shape[1])]
        own[:FIELDS], own[RANK] = block.columns, block.rank
        own[POSITION] = np.arange(block.position, block.end_position)
    return table


def joined(tables: Iterable[Numbers]) -> Numbers:
    return np.concatenate(list(tables), axis=1)


def key_of(first: Numbers, *more: Numbers) -> Numbers:
    """Folds several rows into one. Different columns get the same number only by a 64-bit collision."""
    key = first
    for row in more:
        key = key * _ODD_FACTOR
        key = (key ^ (key >> 29)) + row
    return key


def on_rank(table: Numbers, row: int) -> Numbers:
    """Returns keys for a field whose values mean something only on their own rank."""
    keys: Numbers = (table[row] << _RANK_BITS) + table[RANK]
    return keys


def find(ordered: Numbers, keys: Numbers) -> tuple[Numbers, Mask]:
    """Returns whether each key is among the sorted ones, and the places of those that are."""
    places = ordered.searchsorted(keys)
    is_found = ordered.take(places, mode="clip") == keys if len(ordered) else np.zeros(len(keys), np.bool_)
    return places[is_found], is_found


def is_among(keys: Numbers, others: Numbers | Sequence[int]) -> Mask:
    return find(np.sort(others), keys)[1]


def look_up(
    table: Numbers, row: int, known: Mapping[tuple[int, int], Sequence[int]], *absent: int
) -> Numbers:
    """Returns, as rows, what `known` has for each event's rank and field, or else the `absent` values."""
    entries = [((value << _RANK_BITS) + rank & 2**64 - 1, *more) for (rank, value), more in known.items()]
    found = np.empty((len(absent), table.shape[1]), np.int64)
    found.T[:] = absent
    if entries:
        keys = np.array([key for key, *_ in entries], np.uint64).view(np.int64)
        order = keys.argsort()
        places, is_found = find(keys[order], on_rank(table, row))
        found[:, is_found] = np.array([more for _, *more in entries], np.int64)[order[places]].T
    return found
