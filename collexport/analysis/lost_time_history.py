"""Keeps the job's past for the page: each rank's cost and the state over time, the findings and the steps."""

import operator
from array import array
from collections.abc import Sequence
from copy import copy
from datetime import datetime, timedelta

from collexport.analysis.example_collective import CostliestCollectives
from collexport.analysis.finding_history import FindingHistory
from collexport.analysis.inputs import Tick
from collexport.analysis.steps.history import StepHistory
from collexport.analysis.stragglers.detector import StragglerDetector
from collexport.analysis.stragglers.graph.matching import Collective
from collexport.protocol.events import SECOND_NS
from collexport.report import Report, State, timestamp

COLUMNS = 120
# Columns double in length as the job goes on. Live, they stop at 16 minutes in all, or at two windows.
LIVE_COLUMN_NS = 8 * SECOND_NS
LIVE_WINDOWS = 2
# A finding that is over stays on the live page for this long.
RECENT = timedelta(seconds=COLUMNS * LIVE_COLUMN_NS / SECOND_NS)
ALL_RANKS = -1  # as a bit mask
# Of the states that fall into one column, it shows the one that comes last here.
_SEVERITY = ("starting", "healthy", "unknown", "degraded", "hung", "finished", "stopped", "failed")


class LostTimeHistory:
    """Holds `COLUMNS` numbers for each rank, however long the job runs."""

    def __init__(self, is_whole: bool = False) -> None:
        self.is_whole = is_whole  # whether it covers the whole run, or drops its oldest columns
        self.column_ns = SECOND_NS
        self.begin_ns: int | None = None  # None until a collective has been analysed
        self.analysed_ns = self.now_ns = 0
        self.now: datetime | None = None  # the date at `now_ns`; an imported trace has none
        self.lost_ns: dict[int, array[float]] = {}  # by rank
        self.states: list[State] = []
        # For each column, this has a bit for each rank that was followed whenever the column was analysed.
        self.followed = [ALL_RANKS] * COLUMNS
        self.findings = FindingHistory()  # only live: the replay of a whole run puts them in its report
        self.costliest = CostliestCollectives()
        self.steps = StepHistory()  # The analyzer puts its own here. That always covers the whole run.
        self._totals: dict[tuple[int, str], int] = {}

    def copy(self) -> "LostTimeHistory":
        """Returns a history that stays as it is, for another thread to draw or to write."""
        other = copy(self)
        other.lost_ns = {rank: row[:] for rank, row in self.lost_ns.items()}
        other.states, other.followed = self.states[:], self.followed[:]
        other.findings, other.costliest, other.steps = (
            self.findings.copy(),
            copy(self.costliest),
            self.steps.copy(),
        )
        return other

    def add_delays(self, detector: StragglerDetector, analysed: Sequence[Collective], now_ns: int) -> None:
        """Spreads the delays that are new since the previous call over the time analysed since then."""
        self.now_ns = max(self.now_ns, now_ns)
        times = [min(collective.last_arrival.start_ns, now_ns) for collective in analysed]
        if self.begin_ns is None:
            if not analysed:
                return
            self.begin_ns = self.analysed_ns = min(times)
        self.begin_ns = begin_ns = self._make_room(self.begin_ns, detector.window_ns)
        if (until_ns := max(times, default=self.analysed_ns)) <= self.analysed_ns:
            return
        shares = self._shares(self.analysed_ns - begin_ns, until_ns - begin_ns)
        followed = sum(1 << rank for rank in detector.followed)
        for column, _ in shares:
            self.followed[column] &= followed
        for key, total_ns in detector.caused_delay_ns.items():
            if (new_ns := total_ns - self._totals.get(key, 0)) > 0:
                row = self.lost_ns.get(key[0]) or self.lost_ns.setdefault(key[0], _zeros(COLUMNS))
                for column, share in shares:
                    row[column] += share * new_ns
        self._totals, self.analysed_ns = dict(detector.caused_delay_ns), until_ns
        self.costliest.add(analysed, begin_ns if self.is_whole else until_ns - detector.window_ns)

    def add_report(self, report: Report, tick: Tick) -> None:
        """Call this after `add_delays` for the same moment."""
        self.now, state = tick.now, report.state
        if not self.is_whole and report.ranks_reporting:  # Silence does not show that a finding is over.
            self.findings.add(report)
            self.findings.forget(timestamp(tick.now - RECENT))
        if self.begin_ns is not None:
            self.states += [state] * ((self.now_ns - self.begin_ns) // self.column_ns + 1 - len(self.states))
            self.states[-1] = _most_severe([self.states[-1], state])

    def _make_room(self, begin_ns: int, window_ns: int) -> int:
        """Widens or drops columns until the present fits. Returns where the first column then begins."""
        longest_ns = max(LIVE_COLUMN_NS, LIVE_WINDOWS * window_ns // COLUMNS)
        while (over := (self.now_ns - begin_ns) // self.column_ns + 1 - COLUMNS) > 0:
            if self.is_whole or self.column_ns < longest_ns:
                self.column_ns *= 2
                self.states = [_most_severe(self.states[i : i + 2]) for i in range(0, len(self.states), 2)]
                pairs = map(operator.and_, self.followed[::2], self.followed[1::2])
                self.followed = [*pairs, *[ALL_RANKS] * (COLUMNS // 2)]
                for row in self.lost_ns.values():
                    row[:] = array("f", map(operator.add, row[::2], row[1::2])) + _zeros(COLUMNS // 2)
            else:
                begin_ns += over * self.column_ns
                del self.states[:over]
                self.followed = self.followed[over:] + [ALL_RANKS] * min(over, COLUMNS)
                rows = {rank: row[over:] + _zeros(min(over, COLUMNS)) for rank, row in self.lost_ns.items()}
                self.lost_ns = {rank: row for rank, row in rows.items() if any(row)}
        return begin_ns

    def _shares(self, from_ns: int, to_ns: int) -> list[tuple[int, float]]:
        """Returns the columns that a period overlaps, each with its share of the period."""
        width_ns = self.column_ns
        return [
            (i, (min(to_ns, (i + 1) * width_ns) - max(from_ns, i * width_ns)) / (to_ns - from_ns))
            for i in range(max(0, from_ns // width_ns), to_ns // width_ns + 1)
        ]


def _zeros(count: int) -> "array[float]":
    return array("f", [0.0]) * count


def _most_severe(states: Sequence[State]) -> State:
    return max(states, key=_SEVERITY.index)
