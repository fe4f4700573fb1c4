"""Turns one batch into a NumPy table, and computes on it without making an object of each event."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from collexport.analysis.counters import DURATION_BOUNDS_SECONDS
from collexport.analysis.downsampling.event_buffer import (
    BACK,
    CALL,
    FLAGS,
    GROUP,
    NBYTES,
    OPERATION,
    PEER,
    PHASE,
    TAG,
    TIME,
    EventBuffer,
    Numbers,
)
from collexport.analysis.inputs import BatchReceived
from collexport.protocol.events import END, FAILED, REPLAY, SECOND_NS, START, UNTIMED, Operation

MAX_OPEN_CALLS = 1024
_BOUNDS_NS = np.array([int(seconds * SECOND_NS) for seconds in DURATION_BOUNDS_SECONDS])
_NEW_GROUP = int(Operation.NEW_GROUP)
# These fold the fields that make up a kind of call into one number. Any large odd factors will do.
_KIND_FACTORS = {GROUP: 17, PEER: 1_000_003, TAG: 1_000_000_000_039}

Mask = NDArray[np.bool_]
Places = NDArray[np.intp]


class BatchTable:
    """A table with a column for each event, of which there is at least one. A place is a column index."""

    def __init__(self, received: BatchReceived, seen: int, buffer: EventBuffer) -> None:
        """The first `seen` events have come before. The rest are about to be added to `buffer`."""
        columns = received.batch.columns
        self.table = table = np.empty((BACK + 1, len(columns[0]) - seen), np.int64)
        for row, column in enumerate(columns):
            table[row] = np.asarray(column)[seen:]
        table[TIME] += received.offset_ns
        phases = table[PHASE]
        self._is_call = (phases <= END) & (table[OPERATION] != _NEW_GROUP)
        self._is_start, is_end = phases == START, phases == END
        self._is_timed_end = is_end & (table[FLAGS] & (UNTIMED | FAILED | REPLAY) == 0)

        # For each event, this is the place of its call's START, or its own place if that is not in the batch.
        self._start_of = _start_places(table[CALL], self._is_start.nonzero()[0])
        table[BACK] = np.arange(len(phases)) - self._start_of
        self._durations_ns = table[TIME] - table[TIME][self._start_of]
        self._is_needed = ~self._is_start[self._start_of] | ~self._is_call | (table[FLAGS] & FAILED != 0)
        self._join_earlier_calls(buffer, is_end)

    def call_kinds(self) -> Iterator[tuple[list[int], Places]]:
        """Yields the first event of each kind of call, and the places of all its events."""
        table = self.table
        kinds = table[OPERATION] + sum(table[row] * factor for row, factor in _KIND_FACTORS.items())
        places = self._is_call.nonzero()[0]
        places = places[kinds[places].argsort(kind="stable")]
        kinds = kinds[places]
        edges = [0, *((kinds[1:] != kinds[:-1]).nonzero()[0] + 1).tolist(), len(places)]
        for first, end in zip(edges, edges[1:] if len(places) else (), strict=False):
            yield table[:, places[first]].tolist(), places[first:end]

    def starts(self, places: Places) -> Places:
        return places.compress(self._is_start[places])

    def traffic(self, places: Places, starts: Places) -> tuple[int, int, list[int]]:
        """Returns the arguments of `Traffic.add`."""
        durations_ns = np.maximum(0, self._durations_ns[places[self._is_timed_end[places]]])
        buckets = np.bincount(_BOUNDS_NS.searchsorted(durations_ns), minlength=len(_BOUNDS_NS) + 1)
        return int(self.table[NBYTES][starts].sum()), int(durations_ns.sum()), buckets.tolist()

    def summary_places(self, wanted: list[int]) -> Places:
        """Returns the places of the wanted calls, and of those that failed or cross the batch's ends."""
        is_wanted = np.zeros_like(self._is_needed)
        is_wanted[self._start_of[wanted]] = is_wanted[self._start_of[self._is_needed]] = True
        return np.flatnonzero(is_wanted[self._start_of])

    def _join_earlier_calls(self, buffer: EventBuffer, is_end: Mask) -> None:
        table = self.table
        for place in (~self._is_start[self._start_of] & self._is_call).nonzero()[0].tolist():
            call = int(table[CALL, place])
            if (begun := buffer.open.pop(call, None) if is_end[place] else buffer.open.get(call)) is None:
                self._is_timed_end[place] = False
            else:
                number, start_ns = begun
                table[BACK, place] = buffer.end + place - number
                self._durations_ns[place] = table[TIME, place] - start_ns

        is_open = self._is_start.copy()
        is_open[self._start_of[is_end]] = False
        self._is_needed |= is_open
        for place in is_open.nonzero()[0][-MAX_OPEN_CALLS:].tolist():
            buffer.open[int(table[CALL, place])] = buffer.end + place, int(table[TIME, place])
        for call in list(buffer.open)[:-MAX_OPEN_CALLS]:
            del buffer.open[call]


def _start_places(calls: Numbers, starts: Places) -> Places:
    places = np.arange(len(calls))
    if not len(starts):
        return places
    starts = starts[calls[starts].argsort(kind="stable")]
    found = starts.take(calls[starts].searchsorted(calls), mode="clip")
    return np.where((calls[found] == calls) & (found <= places), found, places)
