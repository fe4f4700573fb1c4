"""Cuts a batch down to periodic time slices, for when the hub cannot analyse all events."""

from array import array
from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from collexport.protocol.events import GAP, Batch, Event

# The last events of each batch are always sent: they show where the rank is, should the job hang.
TAIL = 64
_TIME = Event._fields.index("time_ns")


class TimeSlices(NamedTuple):
    """The slices are the same moments on all ranks, each expressed on the rank's own clock."""

    begin_ns: int  # the beginning of any one slice
    length_ns: int
    period_ns: int

    def around(self, time_ns: int) -> tuple[int, int]:
        """Return the beginning and the end of the slice that holds this time, or else of the next."""
        begin_ns = time_ns - (time_ns - self.begin_ns) % self.period_ns
        begin_ns += self.period_ns * (time_ns >= begin_ns + self.length_ns)
        return begin_ns, begin_ns + self.length_ns

    def cut(self, batch: Batch) -> Batch:
        """Replace each run of events outside the slices with a GAP. The batch ends at the same position."""
        times_ns, columns = batch.columns[_TIME], [array("q") for _ in batch.columns]
        done, tail = 0, max(0, len(times_ns) - TAIL)
        while done < len(times_ns):
            first, end = (bisect_left(times_ns, ns, done, tail) for ns in self.around(times_ns[done]))
            end = len(times_ns) if end >= tail else max(end, first + 1)
            gap = [GAP, times_ns[done]] + [0] * len(columns)
            for column, whole, value in zip(columns, batch.columns, gap, strict=False):
                column.extend([value] * (first > done))
                column.extend(whole[first:end])
            done = end
        return replace(batch, position=batch.end_position - len(columns[0]), columns=columns)
