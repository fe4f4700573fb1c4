"""Keeps the few events that show what a rank's program is like and where the rank is now.

They are all that the hub needs to begin to track a rank, at any time.
"""

from collections.abc import Collection

import numpy as np

from collexport.protocol.events import END, FAILED, GAP, START
from collexport.sums import collectives, tables
from collexport.sums.tables import Mask, Numbers

# For each rank, this many kinds of call are kept, and this many of the events that are rare.
MAX_KINDS = 1024
MAX_RARE = 16


class KeyEvents:
    def __init__(self) -> None:
        self._table = tables.NO_EVENTS

    def of(self, rank: int, position: int) -> Numbers:
        """Returns the rank's events from this position on."""
        table = self._table
        return table[:, (table[tables.RANK] == rank) & (table[tables.POSITION] >= position)]

    def add(self, ranks: Collection[int], events: Numbers, is_unchecked: Mask) -> None:
        """Takes the new events of these ranks. Those that end a call which was open stay until their next."""
        is_affected = collectives.is_of(self._table, ranks)
        table = tables.joined([self._table[:, is_affected], events])
        phases, calls = table[tables.PHASE], tables.on_rank(table, tables.CALL)
        is_new = np.arange(len(phases)) >= len(phases) - events.shape[1]
        is_call, is_start = phases <= END, phases == START
        kinds = tables.key_of(
            tables.on_rank(table, tables.GROUP), table[tables.OPERATION], table[tables.PEER]
        )
        channels = tables.key_of(kinds, table[tables.TAG])
        most, rare = MAX_KINDS * len(ranks), MAX_RARE * len(ranks)
        wanted = [
            # The order of these shows which ranks run the same program.
            calls[_firsts(kinds, np.flatnonzero(is_start))[:most]],
            calls[_firsts(channels, np.flatnonzero(is_start)[::-1])[-most:]],
            calls[_firsts(channels, np.flatnonzero(is_call)[::-1])[-most:]],
            calls[is_start & ~tables.is_among(calls, calls[phases == END])][-most:],
            calls[is_new & is_call & ~tables.is_among(calls, calls[is_new & is_start])],
            calls[is_call & (table[tables.FLAGS] & FAILED != 0)][-rare:],
            calls[is_new][is_unchecked][:rare],
        ]
        is_kept = is_call & tables.is_among(calls, np.concatenate(wanted))
        is_kept[np.flatnonzero(~is_call)[-rare:]] = True
        is_kept |= is_new & ~is_call
        self._table = tables.joined([self._table[:, ~is_affected], table[:, is_kept]])

    def add_gap(self, rank: int, position: int, time_ns: int) -> None:
        """Notes that the rank has dropped events after the one at this position."""
        gap = np.zeros((len(self._table), 1), np.int64)
        gap[[tables.PHASE, tables.TIME, tables.RANK, tables.POSITION], 0] = GAP, time_ns, rank, position
        self._table = tables.joined([self._table, gap])

    def forget(self, rank: int) -> None:
        self._table = self._table[:, self._table[tables.RANK] != rank]


def is_in_a_call(events: Numbers) -> bool:
    """Takes one rank's key events. A call that began before a gap may have ended in it."""
    events = events[:, max(np.flatnonzero(events[tables.PHASE] == GAP), default=0) :]
    phases, calls = events[tables.PHASE], events[tables.CALL]
    return not tables.is_among(calls[phases == START], calls[phases == END]).all()


def _firsts(keys: Numbers, places: Numbers) -> Numbers:
    """Returns, sorted, each key's first among these places."""
    return np.sort(places[np.unique(keys[places], return_index=True)[1]])
