"""Finds where each rank waited for each call: a call that overlaps its rank's work is not waited for.

The analysis compares the work between two such points across the ranks. So all ranks with one program get
the wait at the same point of it: the latest at which the call was still running on any of them.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from collexport.importers.profiler.calls import Call
from collexport.importers.profiler.clocks import Collective
from collexport.importers.profiler.rank_trace import RankTrace
from collexport.importers.trace import Wait
from collexport.protocol.events import MILLISECOND_NS

# A call's end may be stamped this long after the rank has gone on: by gloo's worker thread, or by rounding.
LATE_STAMP_NS = {"gloo": 2 * MILLISECOND_NS, "nccl": 10_000}


class _Point(NamedTuple):
    later_calls: int  # how many more calls the rank had started
    share: float  # of its work between that call and the next


class RankWaits:
    def __init__(self, trace: RankTrace, calls: Sequence[Call], end_ns: int) -> None:
        """The calls must start in their order, and end before `end_ns`."""
        self.program = hash(tuple(call.operation for call in calls))
        self.points: dict[Call, _Point] = {}
        self._busy, self._calls = trace.busy, calls
        self._starts_ns = [*(call.start_ns for call in calls), end_ns]
        self._idle_since_ns: dict[Call, tuple[int, int]] = {}  # with the index of the latest call by then
        for index, call in enumerate(calls):
            self._correct_end(call)
            latest = max(index, bisect_left(self._starts_ns, call.end_ns) - 1)
            begin_ns, until_ns = self._starts_ns[latest : latest + 2]
            share = self._busy.total_ns(begin_ns, call.end_ns) / max(
                1, self._busy.total_ns(begin_ns, until_ns)
            )
            self.points[call] = _Point(latest - index, share)
            if (since_ns := self._busy.gap_at(call.end_ns, (begin_ns, call.end_ns))[0]) < call.end_ns:
                self._idle_since_ns[call] = latest, since_ns

    def waits(self) -> dict[Call, Wait]:
        """A rank waits for one call after the other."""
        waits, free_ns = {}, self._starts_ns[0]
        for latest, index in sorted(
            (i + self.points[call].later_calls, i) for i, call in enumerate(self._calls)
        ):
            call, latest = self._calls[index], min(latest, len(self._calls) - 1)
            begin_ns, until_ns = self._starts_ns[latest : latest + 2]
            idle_after, time_ns = self._idle_since_ns.get(call, (None, 0))
            if idle_after != latest:
                work_ns = int(self.points[call].share * self._busy.total_ns(begin_ns, until_ns))
                time_ns = max(call.end_ns, self._busy.time_after(begin_ns, work_ns))
            waits[call] = Wait(latest, min(max(time_ns, free_ns), until_ns))
            free_ns = max(waits[call].time_ns, call.end_ns)
        return waits

    def _correct_end(self, call: Call) -> None:
        late_ns = LATE_STAMP_NS[call.backend]
        begin_ns, end_ns = self._busy.gap_at(call.end_ns - late_ns, (call.start_ns, call.end_ns))
        if end_ns - begin_ns > late_ns:
            call.end_ns = end_ns


def agree_on_points(collectives: Iterable[Collective], ranks: Mapping[int, RankWaits]) -> None:
    for collective in collectives:
        latest: dict[int, _Point] = {}
        members = [(ranks[rank], call) for rank, call in collective.items() if call.peer is None]
        for own, call in members:
            latest[own.program] = max(own.points[call], latest.get(own.program, own.points[call]))
        for own, call in members:
            own.points[call] = latest[own.program]
