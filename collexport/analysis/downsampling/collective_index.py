"""For every collective and message: how many have come, who came last, and whether they agree."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from collexport.analysis.downsampling.event_buffer import OPERATION, PEER, SEQUENCE, TAG, Numbers
from collexport.protocol.events import NO_PEER, POINT_TO_POINT, SECOND_NS, Group, Operation

MAX_CHANNELS = 100_000
MAX_MEETINGS = 2**22  # of a channel
LONGEST_WAIT_NS = 120 * SECOND_NS
_NUMBER_BITS = 40
# The rows of a channel's table. The last call's rank and number are one value.
_COUNT, _LAST_NS, _LAST_CALL, _MARK = _ROWS = range(4)
_SEND = int(Operation.SEND)


class Last(NamedTuple):
    """The call that came last."""

    time_ns: int
    rank: int
    number: int  # of its START, in the rank's stream


class Channel:
    """The collectives of a group, or the messages from one rank to another, by sequence number."""

    def __init__(self, key: Hashable, members: Sequence[int]) -> None:
        self.key = key
        self.members = members
        self.latest_ns = 0
        self._first = 0
        self._table = np.zeros((len(_ROWS), 0), np.int64)

    def add(self, rank: int, starts: Numbers, kept_ns: int) -> list[tuple[int, int, int]]:
        """The rows of `starts` are sequence numbers, times, event numbers and marks.

        Returns the first call whose mark differs from another member's: its sequence number, and both marks.
        """
        least, most = int(starts[0].min()), int(starts[0].max())
        if most >= self._first + self._table.shape[1]:
            self._make_room(least, most, kept_ns)
        if least < self._first:
            starts = starts[:, starts[0] >= self._first]
        sequences, times_ns, numbers, marks = starts
        places = sequences - self._first
        counts, lasts_ns, last_calls, known_marks = self._table

        before, theirs = counts[places], known_marks[places]
        counts[places], known_marks[places] = before + 1, marks
        later = (times_ns > lasts_ns[places]).nonzero()[0]
        if len(later):
            lasts_ns[places[later]] = times_ns[later]
            last_calls[places[later]] = numbers[later] + (rank << _NUMBER_BITS)
            self.latest_ns = max(self.latest_ns, int(times_ns[later[-1]]))
        differing = ((theirs != marks) & (before > 0)).nonzero()[0][:1]
        return [(int(sequences[i]), int(marks[i]), int(theirs[i])) for i in differing]

    def last(self, sequence: int) -> Last | None:
        """None until all members have come."""
        if not 0 <= (place := sequence - self._first) < self._table.shape[1]:
            return None
        count, time_ns, call, _ = self._table[:, place].tolist()
        return Last(time_ns, *divmod(call, 1 << _NUMBER_BITS)) if count == len(self.members) else None

    def waited_ns(self, waits: Numbers) -> tuple[int, Numbers]:
        """The rows of `waits` are sequence numbers and times. Also returns those that lack a member."""
        places = waits[0] - self._first
        is_known = (places >= 0) & (places < self._table.shape[1])
        if not is_known.all():
            waits, places = waits[:, is_known], places[is_known]
        is_over = self._table[_COUNT][places] == len(self.members)
        waited_ns = np.maximum(0, self._table[_LAST_NS][places] - waits[1]) @ is_over
        return int(waited_ns), waits[:, ~is_over]

    def is_needed(self, since_ns: int) -> bool:
        """Also while the last member of a collective is long in coming."""
        if self.latest_ns >= since_ns:
            return True
        may_still_wait = self.latest_ns >= since_ns - LONGEST_WAIT_NS
        return may_still_wait and bool((self._table[_COUNT] % len(self.members)).any())

    def _make_room(self, least: int, most: int, kept_ns: int) -> None:
        recent = (self._table[_LAST_NS] >= kept_ns).nonzero()[0]
        first = self._first + int(recent[0]) if len(recent) else max(least, self._first)
        first = max(first, most + 1 - MAX_MEETINGS // 2)
        kept = self._table[:, first - self._first :]
        length = max(kept.shape[1], 2 * (most + 1 - first))
        self._first, self._table = first, np.zeros((len(_ROWS), length), np.int64)
        self._table[:, : kept.shape[1]] = kept


class Meetings:
    def __init__(self, world_size: int) -> None:
        self._world = range(world_size)
        self._channels: dict[Hashable, Channel] = {}

    def open(self, rank: int, event: Sequence[int], group: Group) -> Channel | None:
        """None for a receive from any source, and where there are too many channels."""
        if (key := key_of(rank, event, group)) is None:
            return None
        if key not in self._channels and len(self._channels) < MAX_CHANNELS:
            self._channels[key] = Channel(key, key[3:] or group.ranks or self._world)
        return self._channels.get(key)

    def last(self, rank: int, event: Sequence[int], group: Group | None) -> Last | None:
        channel = group and self._channels.get(key_of(rank, event, group))
        return channel.last(event[SEQUENCE]) if channel else None

    def forget(self, before_ns: int) -> None:
        self._channels = {key: own for key, own in self._channels.items() if own.is_needed(before_ns)}


def key_of(rank: int, event: Sequence[int], group: Group) -> tuple[Any, ...] | None:
    """Ranks that began to count at different points never meet."""
    if event[OPERATION] not in POINT_TO_POINT:
        return group.key, group.unseen, 0
    if event[PEER] == NO_PEER:
        return None
    ends = (rank, event[PEER]) if event[OPERATION] == _SEND else (event[PEER], rank)
    return group.key, group.unseen, event[TAG], *ends
