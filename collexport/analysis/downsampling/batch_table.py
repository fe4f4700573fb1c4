"""Sums up how long one rank has waited for others to arrive.

One batch as a table, and what can be read from it without a look at single events.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from collexport.analysis.counters import DURATION_BOUNDS_SECONDS, Traffic
from collexport.analysis.downsampling.collective_index import Channel
from collexport.analysis.downsampling.event_buffer import (
    BACK,
    BACKWARD,
    CALL,
    FLAGS,
    GROUP,
    NBYTES,
    OPERATION,
    PEER,
    PHASE,
    SEQUENCE,
    TAG,
    TIME,
    Begun,
    Numbers,
    Stream,
)
from collexport.analysis.inputs import BatchReceived
from collexport.protocol.events import (
    BLOCKING,
    END,
    FAILED,
    NO_BACKWARD,
    REPLAY,
    SECOND_NS,
    START,
    UNTIMED,
    WAIT,
    Operation,
)

MAX_OPEN_CALLS = 1024
_BOUNDS_NS = np.array([int(seconds * SECOND_NS) for seconds in DURATION_BOUNDS_SECONDS])
_NEW_GROUP = int(Operation.NEW_GROUP)
# Any large odd numbers: they make one number of a kind of call.
_LANE_FACTORS = {GROUP: 17, PEER: 1_000_003, TAG: 1_000_000_000_039}

Mask = NDArray[np.bool_]
Places = NDArray[np.intp]


class Columns:
    """It holds at least one event."""

    def __init__(self, arrival: BatchReceived, seen: int, stream: Stream) -> None:
        """The first `seen` events have come before. The rest are about to be added to `stream`."""
        columns = arrival.batch.columns
        self.table = table = np.empty((BACK + 1, len(columns[0]) - seen), np.int64)
        for row, column in enumerate(columns):
            table[row] = np.asarray(column)[seen:]
        table[TIME] += arrival.offset_ns
        phases = table[PHASE]
        self._is_call = (phases <= END) & (table[OPERATION] != _NEW_GROUP)
        self._is_start, is_end = phases == START, phases == END
        self._is_timed_end = is_end & (table[FLAGS] & (UNTIMED | FAILED | REPLAY) == 0)

        # A call stands for itself at the place of its START; an event without one here, at its own.
        self._homes = _homes(table[CALL], self._is_start.nonzero()[0])
        table[BACK] = np.arange(len(phases)) - self._homes
        self._durations_ns = table[TIME] - table[TIME][self._homes]
        self._is_needed = ~self._is_start[self._homes] | ~self._is_call | (table[FLAGS] & FAILED != 0)
        self._join_earlier_calls(stream, is_end)

    def lanes(self) -> Iterator[tuple[list[int], Places]]:
        """Each kind of call: its first event, and the places of all."""
        table = self.table
        kinds = table[OPERATION] + sum(table[row] * factor for row, factor in _LANE_FACTORS.items())
        places = self._is_call.nonzero()[0]
        places = places[kinds[places].argsort(kind="stable")]
        kinds = kinds[places]
        edges = [0, *((kinds[1:] != kinds[:-1]).nonzero()[0] + 1).tolist(), len(places)]
        for first, end in zip(edges, edges[1:] if len(places) else (), strict=False):
            yield table[:, places[first]].tolist(), places[first:end]

    def starts(self, lane: Places) -> Places:
        return lane.compress(self._is_start[lane])

    def traffic(self, lane: Places, starts: Places) -> Traffic:
        durations_ns = np.maximum(0, self._durations_ns[lane[self._is_timed_end[lane]]])
        buckets = np.bincount(_BOUNDS_NS.searchsorted(durations_ns), minlength=len(_BOUNDS_NS) + 1)
        return Traffic(int(self.table[NBYTES][starts].sum()), int(durations_ns.sum()), buckets.tolist())

    def whereabouts(self, wanted: list[int]) -> Places:
        """The events of these places' calls, and of all that are not over and done with in this batch."""
        is_wanted = np.zeros_like(self._is_needed)
        is_wanted[self._homes[wanted]] = is_wanted[self._homes[self._is_needed]] = True
        return np.flatnonzero(is_wanted[self._homes])

    def _join_earlier_calls(self, stream: Stream, is_end: Mask) -> None:
        table = self.table
        for place in (~self._is_start[self._homes] & self._is_call).nonzero()[0].tolist():
            call = int(table[CALL, place])
            if (begun := stream.open.pop(call, None) if is_end[place] else stream.open.get(call)) is None:
                self._is_timed_end[place] = False
            else:
                table[BACK, place] = stream.end + place - begun.number
                self._durations_ns[place] = table[TIME, place] - begun.time_ns

        is_open = self._is_start.copy()
        is_open[self._homes[is_end]] = False
        self._is_needed |= is_open
        for place in is_open.nonzero()[0][-MAX_OPEN_CALLS:].tolist():
            stream.open[int(table[CALL, place])] = Begun(stream.end + place, int(table[TIME, place]))
        for call in list(stream.open)[:-MAX_OPEN_CALLS]:
            del stream.open[call]


def _homes(calls: Numbers, starts: Places) -> Places:
    places = np.arange(len(calls))
    if not len(starts):
        return places
    starts = starts[calls[starts].argsort(kind="stable")]
    found = starts.take(calls[starts].searchsorted(calls), mode="clip")
    return np.where((calls[found] == calls) & (found <= places), found, places)


# Waits whose collectives still lack a member, after the rank's next batch.
MAX_UNCOUNTED = 16
RECENT_NS = 5 * SECOND_NS


class Waits:
    def __init__(self) -> None:
        self.share = 0.0  # of its recent time
        self._until_ns = 0
        self._uncounted: list[tuple[Channel, Numbers]] = []  # the rows are sequence numbers and times
        # DDP waits after the last call of a backward pass. Whether a batch's last is one, the next shows.
        self._undecided: tuple[int, Channel, Numbers] | None = None

    def count(self, until_ns: int) -> int:
        """What can be added, now that the rank's next batch has come, and so have the others'."""
        counted = [(channel, *channel.waited_ns(waits)) for channel, waits in self._uncounted]
        left = [(channel, waits[:, -MAX_UNCOUNTED:]) for channel, _, waits in counted if waits.size]
        waited_ns, length_ns = sum(ns for _, ns, _ in counted), max(0, until_ns - self._until_ns)
        self._uncounted, self._until_ns = left[-MAX_UNCOUNTED:], until_ns
        self.share = (self.share * RECENT_NS + waited_ns) / (RECENT_NS + length_ns)
        return waited_ns

    def note(self, columns: Columns, lanes: list[tuple[Channel, Places]]) -> None:
        table = columns.table
        if not len(places := np.flatnonzero(table[PHASE] <= WAIT)):
            return
        passes = table[BACKWARD][places]
        if self._undecided and self._undecided[0] != passes[0]:
            self._uncounted.append(self._undecided[1:])
        self._undecided = None

        is_waiting = (table[PHASE] == WAIT) | ((table[PHASE] == START) & (table[FLAGS] & BLOCKING != 0))
        is_waiting[places[:-1][(passes[:-1] != passes[1:]) & (passes[:-1] != NO_BACKWARD)]] = True
        for channel, lane in lanes:
            if len(waits := lane[is_waiting[lane]]):
                self._uncounted.append((channel, np.array([table[SEQUENCE][waits], table[TIME][waits]])))
            if passes[-1] != NO_BACKWARD and not is_waiting[places[-1]] and places[-1] in lane:
                self._undecided = passes[-1], channel, table[[SEQUENCE, TIME], places[-1], None]
