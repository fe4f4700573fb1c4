"""Matches the ranks' calls in NumPy arrays: who came last, whether they agree, and how long each waited."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from collexport.analysis.downsampling.batch_table import BatchTable, Places
from collexport.analysis.downsampling.event_buffer import (
    BACKWARD,
    FLAGS,
    OPERATION,
    PEER,
    PHASE,
    SEQUENCE,
    TAG,
    TIME,
    Numbers,
)
from collexport.protocol.events import (
    BLOCKING,
    NO_BACKWARD,
    NO_PEER,
    POINT_TO_POINT,
    SECOND_NS,
    START,
    WAIT,
    Group,
    Operation,
)

MAX_CHANNELS = 100_000
MAX_COLLECTIVES = 2**22  # in one channel
LONGEST_WAIT_NS = 120 * SECOND_NS
# This many waits are kept for later if their collectives still lack a member at the rank's next batch.
MAX_UNCOUNTED = 16
RECENT_NS = 5 * SECOND_NS
_NUMBER_BITS = 40
# These are the rows of a channel's table. The last call's rank and number are one value.
_COUNT, _LAST_NS, _LAST_CALL, _HASH = _ROWS = range(4)
_SEND = int(Operation.SEND)


class LastArrival(NamedTuple):
    time_ns: int
    rank: int
    number: int  # of its START, in the rank's buffer


class Channel:
    """The collectives of a group, or the messages from one rank to another, by sequence number."""

    def __init__(self, key: Hashable, members: Sequence[int]) -> None:
        self.key = key
        self.members = members
        self.latest_ns = 0
        self._first = 0
        self._table = np.zeros((len(_ROWS), 0), np.int64)

    def add(self, rank: int, starts: Numbers, kept_ns: int) -> list[tuple[int, int, int]]:
        """Adds one rank's calls. The rows of `starts` are sequence numbers, times, event numbers and hashes.

        Returns the sequence number of the first call whose hash differs from a member's, with both hashes.
        """
        least, most = int(starts[0].min()), int(starts[0].max())
        if most >= self._first + self._table.shape[1]:
            self._make_room(least, most, kept_ns)
        if least < self._first:
            starts = starts[:, starts[0] >= self._first]
        sequences, times_ns, numbers, hashes = starts
        places = sequences - self._first
        counts, lasts_ns, last_calls, known_hashes = self._table

        before, theirs = counts[places], known_hashes[places]
        counts[places], known_hashes[places] = before + 1, hashes
        later = (times_ns > lasts_ns[places]).nonzero()[0]
        if len(later):
            lasts_ns[places[later]] = times_ns[later]
            last_calls[places[later]] = numbers[later] + (rank << _NUMBER_BITS)
            self.latest_ns = max(self.latest_ns, int(times_ns[later[-1]]))
        differing = ((theirs != hashes) & (before > 0)).nonzero()[0][:1]
        return [(int(sequences[i]), int(hashes[i]), int(theirs[i])) for i in differing]

    def last(self, sequence: int) -> LastArrival | None:
        """Returns None until all members have arrived."""
        if not 0 <= (place := sequence - self._first) < self._table.shape[1]:
            return None
        count, time_ns, call, _ = self._table[:, place].tolist()
        return LastArrival(time_ns, *divmod(call, 1 << _NUMBER_BITS)) if count == len(self.members) else None

    def waited_ns(self, waits: Numbers) -> tuple[int, Numbers]:
        """Sums up waits, given as sequence numbers and times. Also returns those that lack a member."""
        places = waits[0] - self._first
        is_known = (places >= 0) & (places < self._table.shape[1])
        if not is_known.all():
            waits, places = waits[:, is_known], places[is_known]
        is_over = self._table[_COUNT][places] == len(self.members)
        waited_ns = np.maximum(0, self._table[_LAST_NS][places] - waits[1]) @ is_over
        return int(waited_ns), waits[:, ~is_over]

    def is_needed(self, since_ns: int) -> bool:
        """A channel is needed while it has recent calls, or a collective that may still wait for a member."""
        if self.latest_ns >= since_ns:
            return True
        may_still_wait = self.latest_ns >= since_ns - LONGEST_WAIT_NS
        return may_still_wait and bool((self._table[_COUNT] % len(self.members)).any())

    def _make_room(self, least: int, most: int, kept_ns: int) -> None:
        recent = (self._table[_LAST_NS] >= kept_ns).nonzero()[0]
        first = self._first + int(recent[0]) if len(recent) else max(least, self._first)
        first = max(first, most + 1 - MAX_COLLECTIVES // 2)
        kept = self._table[:, first - self._first :]
        length = max(kept.shape[1], 2 * (most + 1 - first))
        self._first, self._table = first, np.zeros((len(_ROWS), length), np.int64)
        self._table[:, : kept.shape[1]] = kept


class CollectiveIndex:
    """Finds the channel to which a call belongs."""

    def __init__(self, world_size: int) -> None:
        self._world = range(world_size)
        self._channels: dict[Hashable, Channel] = {}

    def open(self, rank: int, event: Sequence[int], group: Group) -> Channel | None:
        """Returns None for a receive from any source, and if there are too many channels."""
        if (key := key_of(rank, event, group)) is None:
            return None
        if key not in self._channels and len(self._channels) < MAX_CHANNELS:
            self._channels[key] = Channel(key, key[3:] or group.ranks or self._world)
        return self._channels.get(key)

    def last(self, rank: int, event: Sequence[int], group: Group | None) -> LastArrival | None:
        channel = group and self._channels.get(key_of(rank, event, group))
        return channel.last(event[SEQUENCE]) if channel else None

    def forget(self, before_ns: int) -> None:
        self._channels = {key: own for key, own in self._channels.items() if own.is_needed(before_ns)}


def key_of(rank: int, event: Sequence[int], group: Group) -> tuple[Any, ...] | None:
    """Returns the key of a call's channel. Ranks that began to count at different points never match."""
    if event[OPERATION] not in POINT_TO_POINT:
        return group.key, group.unseen, 0
    if event[PEER] == NO_PEER:
        return None
    ends = (rank, event[PEER]) if event[OPERATION] == _SEND else (event[PEER], rank)
    return group.key, group.unseen, event[TAG], *ends


class WaitCounter:
    """Sums up how long one rank has waited for others to arrive."""

    def __init__(self) -> None:
        self.share = 0.0  # the share of the rank's recent time that it has spent waiting
        self._until_ns = 0
        self._uncounted: list[tuple[Channel, Numbers]] = []  # the rows are sequence numbers and times
        # DDP waits after the last call of a backward pass. Only the next batch shows if that has come.
        self._undecided: tuple[int, Channel, Numbers] | None = None

    def count(self, until_ns: int) -> int:
        """Returns the newly known wait. By the rank's next batch, the others have sent their arrivals too."""
        counted = [(channel, *channel.waited_ns(waits)) for channel, waits in self._uncounted]
        left = [(channel, waits[:, -MAX_UNCOUNTED:]) for channel, _, waits in counted if waits.size]
        waited_ns, length_ns = sum(ns for _, ns, _ in counted), max(0, until_ns - self._until_ns)
        self._uncounted, self._until_ns = left[-MAX_UNCOUNTED:], until_ns
        self.share = (self.share * RECENT_NS + waited_ns) / (RECENT_NS + length_ns)
        return waited_ns

    def add(self, batch_table: BatchTable, call_kinds: list[tuple[Channel, Places]]) -> None:
        table = batch_table.table
        if not len(places := np.flatnonzero(table[PHASE] <= WAIT)):
            return
        passes = table[BACKWARD][places]
        if self._undecided and self._undecided[0] != passes[0]:
            self._uncounted.append(self._undecided[1:])
        self._undecided = None

        is_waiting = (table[PHASE] == WAIT) | ((table[PHASE] == START) & (table[FLAGS] & BLOCKING != 0))
        is_waiting[places[:-1][(passes[:-1] != passes[1:]) & (passes[:-1] != NO_BACKWARD)]] = True
        for channel, own in call_kinds:
            if len(waits := own[is_waiting[own]]):
                self._uncounted.append((channel, np.array([table[SEQUENCE][waits], table[TIME][waits]])))
            if passes[-1] != NO_BACKWARD and not is_waiting[places[-1]] and places[-1] in own:
                self._undecided = passes[-1], channel, table[[SEQUENCE, TIME], places[-1], None]
