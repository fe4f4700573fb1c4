"""Gives each call the number of its collective and the hash of its fingerprint, alike on all nodes."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import numpy as np

from collexport.protocol.events import COMPARED_FIELDS, END, NO_PEER, CallMetadata, Operation, unpack_ranks
from collexport.sums import arrivals, tables
from collexport.sums.tables import EventBlock, Mask, Numbers

# A job has about as many messages as ranks. So with more ranks than this, only a sample is matched.
ALL_MESSAGES_RANKS = 1024
UNMATCHED = 0
_SEND, _RECV = int(Operation.SEND), int(Operation.RECV)
_COMPARED = list(map(CallMetadata._fields.index, COMPARED_FIELDS))
_DTYPES = CallMetadata._fields.index("dtypes")


def message_stride(world_size: int) -> int:
    """One message in this many is matched."""
    return -(-world_size // ALL_MESSAGES_RANKS)


def is_message(events: Numbers) -> Mask:
    found: Mask = (events[tables.OPERATION] == _SEND) | (events[tables.OPERATION] == _RECV)
    return found


def identify(blocks: Sequence[EventBlock], events: Numbers, world_size: int) -> Numbers:
    """Returns two rows: each event's collective, or UNMATCHED, and how many members that has."""
    known = {(b.rank, group[0]): _channel(group, world_size) for b in blocks for group in b.groups}
    channels, sizes = tables.look_up(events, tables.GROUP, known, 0, 0)
    numbers = tables.key_of(channels, events[tables.SEQUENCE])
    if (messages := np.flatnonzero(is_message(events))).size:
        own = events[:, messages]
        is_send, ranks, peers = own[tables.OPERATION] == _SEND, own[tables.RANK], own[tables.PEER]
        ends = np.where(is_send, ranks, peers), np.where(is_send, peers, ranks)
        keys = tables.key_of(numbers[messages], *ends, own[tables.TAG], channels[messages])
        is_matched = (peers != NO_PEER) & ((keys >> 8) % message_stride(world_size) == 0)
        numbers[messages], sizes[messages] = keys, 2 * (is_matched & (sizes[messages] > 0))
    numbers[(sizes == 0) | (events[tables.PHASE] > END)] = UNMATCHED
    return np.array([numbers, sizes])


def fingerprints(blocks: Sequence[EventBlock], events: Numbers) -> tuple[Numbers, Mask]:
    """Returns each event's hash, and whether its metadata is there. Calls with equal hashes fit together."""
    known = {(b.rank, metadata[0]): _hashes(metadata) for b in blocks for metadata in b.descriptions}
    of_collectives, of_messages, is_known = tables.look_up(events, tables.DESCRIPTION, known, 0, 0, 0)
    hashes = np.where(is_message(events), of_messages, of_collectives ^ events[tables.OPERATION])
    return hashes * is_known + events[tables.OPERATION] * (1 - is_known) * ~is_message(events), is_known > 0


def arrivals_of(
    starts: Numbers, identity: Numbers, hashes: Numbers | int = 0, is_comparable: Mask | bool = False
) -> Numbers:
    """Returns an arrival for each start that is matched. `identity` is what `identify` says of these."""
    table = np.ones((arrivals.ROWS, starts.shape[1]), np.int64)
    table[[arrivals.COLLECTIVE, arrivals.SIZE]] = identity
    table[[arrivals.LAST_NS, arrivals.LAST_RANK]] = starts[[tables.TIME, tables.RANK]]
    for row, none in zip((arrivals.LEAST_HASH, arrivals.MOST_HASH), arrivals.NO_HASHES, strict=True):
        table[row] = np.where(is_comparable, hashes, none)
    return table[:, table[arrivals.COLLECTIVE] != UNMATCHED]


def is_of(events: Numbers, ranks: Collection[int]) -> Mask:
    return tables.is_among(events[tables.RANK], list(ranks))


@lru_cache(maxsize=4096)
def stable_hash(text: str) -> int:
    digest = blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _channel(group: Sequence[Any], world_size: int) -> tuple[int, int]:
    """Ranks that began to count at different points never match."""
    _, key, _, ranks, unseen = group
    return stable_hash(f"{key} {unseen}"), len(unpack_ranks(ranks) or range(world_size))


def _hashes(metadata: Sequence[Any]) -> tuple[int, int, int]:
    """The two ends of a message may differ in all but the dtype."""
    return (
        stable_hash(repr([metadata[index] for index in _COMPARED])),
        stable_hash(repr(metadata[_DTYPES])),
        1,
    )
