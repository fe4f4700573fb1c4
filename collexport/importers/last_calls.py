"""Makes a batch of each rank's last calls in a Trace, and marks the call that the rank is blocked in.

A GPU's host queues calls far ahead. The calls after the blocking one have not been made as far as the other
ranks are concerned, so they are left out.
"""

import math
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

# Each rank's latest calls are checked for mismatches. These limit their number, for one rank and in all.
MIN_COMPARED, MAX_COMPARED, MAX_COMPARED_IN_ALL = 16, 512, 50_000
_GAP_EVENT = (GAP, *[0] * (len(Event._fields) - 1))


class LastCalls:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._has_open_calls = any(rows and rows[-1].end_ns is None for rows in trace.rows.values())
        # In a timed trace without unfinished calls, there is no hang for a mismatch to explain.
        most = 0 if trace.is_timed and not self._has_open_calls else MAX_COMPARED
        self._compared = max(MIN_COMPARED, min(most, MAX_COMPARED_IN_ALL // len(trace.rows)))
        # By channel, these hold each rank's last sequence number, and the highest that any has finished.
        self._reached: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._finished: dict[Hashable, int] = {}
        for rank, rows in trace.rows.items() if self._has_open_calls else ():
            for channel, sequence in {row.channel(rank): row.sequence for row in rows}.items():
                insort(self._reached[channel], sequence)
            finished = {row.channel(rank): row.sequence for row in rows if row.end_ns is not None}
            for channel, sequence in finished.items():
                self._finished[channel] = max(sequence, self._finished.get(channel, sequence))

    def batch(self, job: JobInfo, source: RankIdentity) -> Batch:
        rank, rows = source.rank, self._trace.rows[source.rank]
        unfinished = self._unfinished(rank, rows)
        stalled = next((call for call in unfinished if self._is_finished_elsewhere(rank, rows[call])), None)
        blocking = self._blocking_call(rank, rows, unfinished) if stalled is None else stalled
        until_ns = math.inf if blocking is None else rows[blocking].start_ns
        queued = {call for call in unfinished if rows[call].start_ns > until_ns}
        made = [call for call in range(len(rows)) if call not in queued]
        latest = {(rows[c].group, rows[c].peer, rows[c].operation is Operation.SEND): c for c in made}
        included = sorted({*made[-self._compared :], *latest.values(), *unfinished} - queued)

        events = [_GAP_EVENT] if rank in self._trace.ranks_with_gaps else []
        for call in included:
            phases = [START] if call in unfinished else [START, END]
            phases += [WAIT] * (call == blocking and stalled is None)
            fields = self._trace.event_fields(rows[call], call)
            events += [(phase, rows[call].start_ns, 0, *fields) for phase in phases]
        return Batch(
            job=job,
            source=source,
            until_ns=0,
            position=0,
            columns=as_columns(events),
            groups=[self._trace.groups[key] for key in {rows[call].group for call in included}],
            descriptions=[description for call in included if (description := rows[call].description)],
        )

    def _unfinished(self, rank: int, rows: Sequence[Row]) -> dict[int, None]:
        """If the rank has finished later calls, only a call that still lacks a member can block it."""
        last = next((call for call in reversed(range(len(rows))) if rows[call].end_ns is not None), -1)
        return {
            call: None
            for call, row in enumerate(rows if self._has_open_calls else ())
            if row.end_ns is None
            and (call > last or (self._lacks_a_member(rank, row) and not self._has_any_finished(rank, row)))
        }

    def _blocking_call(self, rank: int, rows: Sequence[Row], unfinished: dict[int, None]) -> int | None:
        """Returns the oldest unfinished call. Ranks seldom wait for a send, so any other is preferred."""
        calls = [call for call in unfinished if rows[call].operation is not Operation.SEND] or [*unfinished]
        together = (call for call in calls if rows[call].start_ns == rows[calls[0]].start_ns)
        return max(together, key=lambda call: self._lacks_a_member(rank, rows[call]), default=None)

    def _lacks_a_member(self, rank: int, row: Row) -> bool:
        reached = self._reached[row.channel(rank)]
        return len(reached) - bisect_left(reached, row.sequence) < self._trace.member_count(row)

    def _has_any_finished(self, rank: int, row: Row) -> bool:
        return self._finished.get(row.channel(rank), -1) >= row.sequence

    def _is_finished_elsewhere(self, rank: int, row: Row) -> bool:
        """If another member has finished a collective, this rank waits for nobody and has itself stalled."""
        all_came = row.operation in SYNCHRONISING or not self._lacks_a_member(rank, row)
        return row.peer == NO_PEER and all_came and self._has_any_finished(rank, row)
