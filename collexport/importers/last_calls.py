"""Where each rank of a Trace had come to a stop.

A GPU's host queues calls far ahead. Those behind the one that the rank is blocked in have not been made,
as far as the other ranks are concerned, so they are left out.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Sequence

from collexport.importers.trace import Row, Trace, as_columns
from collexport.protocol.events import (
    END,
    GAP,
    NO_PEER,
    START,
    SYNCHRONISING,
    WAIT,
    Batch,
    Event,
    JobInfo,
    Operation,
    RankIdentity,
)

# Finished calls are compared between ranks: so many of each rank's latest, and of all ranks'.
MIN_COMPARED, MAX_COMPARED, MAX_COMPARED_IN_ALL = 16, 512, 50_000


class LastCalls:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._has_stopped = any(rows and rows[-1].end_ns is None for rows in trace.rows.values())
        most = 0 if trace.is_timed and not self._has_stopped else MAX_COMPARED  # then they explain nothing
        self._compared = max(MIN_COMPARED, min(most, MAX_COMPARED_IN_ALL // len(trace.rows)))
        # By channel: how far each rank has come, and the furthest that any has finished.
        self._reached: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._finished: dict[Hashable, int] = {}
        for rank, rows in trace.rows.items() if self._has_stopped else ():
            for channel, sequence in {row.channel(rank): row.sequence for row in rows}.items():
                insort(self._reached[channel], sequence)
            finished = {row.channel(rank): row.sequence for row in rows if row.end_ns is not None}
            for channel, sequence in finished.items():
                self._finished[channel] = max(sequence, self._finished.get(channel, sequence))

    def batch(self, job: JobInfo, source: RankIdentity) -> Batch:
        rank, rows = source.rank, self._trace.rows[source.rank]
        unfinished = self._unfinished(rank, rows)
        stalled = next((call for call in unfinished if self._is_over_for_others(rank, rows[call])), None)
        front = self._front(rank, rows, unfinished) if stalled is None else stalled
        queued = {
            call for call in unfinished if front is not None and rows[call].start_ns > rows[front].start_ns
        }
        made = [call for call in range(len(rows)) if call not in queued]
        latest = {(rows[c].group, rows[c].peer, rows[c].operation is Operation.SEND): c for c in made}
        told = sorted({*made[-self._compared :], *latest.values(), *unfinished} - queued)

        events: list[tuple[int, ...]] = [(GAP, *[0] * (len(Event._fields) - 1))] * (rank in self._trace.vague)
        for call in told:
            phases = [START] if call in unfinished else [START, END]
            phases += [WAIT] * (call == front and stalled is None)
            events += [
                (phase, rows[call].start_ns, 0, *self._trace.fields(rows[call], call)) for phase in phases
            ]
        return Batch(
            job=job,
            source=source,
            until_ns=0,
            position=0,
            columns=as_columns(events),
            groups=[self._trace.groups[key] for key in {rows[call].group for call in told}],
            descriptions=[description for call in told if (description := rows[call].description)],
        )

    def _unfinished(self, rank: int, rows: Sequence[Row]) -> dict[int, None]:
        """If the rank has finished later calls, only one that still lacks a member can hold it up."""
        last = next((call for call in reversed(range(len(rows))) if rows[call].end_ns is not None), -1)
        return {
            call: None
            for call, row in enumerate(rows if self._has_stopped else ())
            if row.end_ns is None
            and (call > last or (self._lacks_a_member(rank, row) and not self._has_any_finished(rank, row)))
        }

    def _front(self, rank: int, rows: Sequence[Row], unfinished: dict[int, None]) -> int | None:
        """The oldest, but a send only if there is nothing else: ranks seldom wait for those."""
        calls = [call for call in unfinished if rows[call].operation is not Operation.SEND] or [*unfinished]
        together = (call for call in calls if rows[call].start_ns == rows[calls[0]].start_ns)
        return max(together, key=lambda call: self._lacks_a_member(rank, rows[call]), default=None)

    def _lacks_a_member(self, rank: int, row: Row) -> bool:
        reached = self._reached[row.channel(rank)]
        return len(reached) - bisect_left(reached, row.sequence) < self._trace.members(row)

    def _has_any_finished(self, rank: int, row: Row) -> bool:
        return self._finished.get(row.channel(rank), -1) >= row.sequence

    def _is_over_for_others(self, rank: int, row: Row) -> bool:
        """Then this rank has all that it needs, and is itself what has stopped."""
        all_came = row.operation in SYNCHRONISING or not self._lacks_a_member(rank, row)
        return row.peer == NO_PEER and all_came and self._has_any_finished(rank, row)
