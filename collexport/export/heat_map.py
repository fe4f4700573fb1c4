"""Computes the heat map of lost time by rank, in as few rows as a page or a terminal has room for."""

import heapq
from bisect import bisect_right
from dataclasses import dataclass
from datetime import timedelta, timezone

from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.export.text import duration
from collexport.protocol.events import SECOND_NS
from collexport.report import Report, State

# At each of these shares of lost time a cell takes the next colour. They are fixed, so jitter stays pale.
LEVELS = (0.01, 0.03, 0.07, 0.15, 0.3, 0.5)
# In a large job, this many ranks get rows of their own: culprits, and then those that reach the first level.
MAX_SINGLED_OUT = 8


@dataclass(frozen=True)
class HeatMapRow:
    """The shares of time that one rank, or a range of ranks, has cost the job."""

    label: str
    node: str
    is_culprit: bool
    share: float  # of all the time shown
    cells: list[float | None]  # None where nothing is known
    awaited: int = 0  # how many of the last columns the others have hung for, waiting for this rank


@dataclass(frozen=True)
class HeatMap:
    singled_out: list[HeatMapRow]  # empty if `rows` has one for each rank
    rows: list[HeatMapRow]
    states: list[State]  # for each column; empty for a table
    times: list[str]  # at which each column begins, and the last one ends
    column_seconds: float
    ranks_in_row: int


def level(share: float) -> int:
    return bisect_right(LEVELS, share)


def heat_map(report: Report, history: LostTimeHistory | None, max_rows: int) -> HeatMap | None:
    """Return None if no time has been analysed yet. A row of several ranks has the sum of their losses."""
    if history is None or history.begin_ns is None or history.analysed_ns <= history.begin_ns:
        return None
    begin_ns, column_ns, size = history.begin_ns, history.column_ns, report.world_size
    count, analysed_ns = (history.now_ns - begin_ns) // column_ns + 1, history.analysed_ns - begin_ns
    known_ns = [min(column_ns, analysed_ns - column * column_ns) for column in range(count)]
    states = history.states or [report.state] * count
    nodes = {info.rank: info.node for info in report.ranks}
    culprits = dict.fromkeys(rank for finding in report.findings for rank in finding.ranks)
    hung_seconds = {
        r: f.lost_seconds for f in report.findings if f.kind == "hang" and not f.cleared for r in f.ranks
    }

    def row(ranks: range) -> HeatMapRow:
        own = [history.lost_ns[rank] for rank in ranks if rank in history.lost_ns]
        lost_ns = [sum(column) for column in zip(*own, strict=True)] or [0.0] * count
        hung_ns = max(hung_seconds.get(rank, 0) for rank in ranks) * SECOND_NS
        return HeatMapRow(
            label=f"rank {ranks[0]}" if len(ranks) == 1 else f"{ranks[0]}-{ranks[-1]}",
            node=nodes.get(ranks[0], "") if len(ranks) == 1 else "",
            is_culprit=len(ranks) == 1 and ranks[0] in culprits,
            share=min(1.0, sum(lost_ns) / analysed_ns),
            cells=[_cell(*each, column_ns) for each in zip(lost_ns, known_ns, states, strict=False)],
            awaited=min(count, -int(-hung_ns // column_ns)),
        )

    # This is a power of two, so that a row holds whole nodes.
    ranks_in_row = 1 << (-(-size // max_rows) - 1).bit_length()
    singled_out = list(culprits | _costly_ranks(history, analysed_ns)) if ranks_in_row > 1 else []
    return HeatMap(
        singled_out=[row(range(rank, rank + 1)) for rank in singled_out[:MAX_SINGLED_OUT]],
        rows=[row(range(first, min(first + ranks_in_row, size))) for first in range(0, size, ranks_in_row)],
        states=history.states,
        times=[time_at(history, begin_ns + column * column_ns) for column in range(count + 1)],
        column_seconds=column_ns / SECOND_NS,
        ranks_in_row=ranks_in_row,
    )


def time_at(history: LostTimeHistory, time_ns: int) -> str:
    """Format the time of day in UTC, or for an event table, the time since its beginning."""
    begin_ns = history.begin_ns or 0
    if history.now is None:
        return duration((time_ns - begin_ns) / SECOND_NS) if time_ns != begin_ns else "0"
    moment = history.now.astimezone(timezone.utc) - timedelta(seconds=(history.now_ns - time_ns) / SECOND_NS)
    spans_days = timedelta(seconds=(history.now_ns - begin_ns) / SECOND_NS).days > 0
    return f"{moment:%m-%d %H:%M}" if spans_days else f"{moment:%H:%M:%S}"


def _cell(lost_ns: float, known_ns: int, state: State, column_ns: int) -> float | None:
    if 2 * known_ns < column_ns:  # One step in a small part of a column would look like a trend.
        return None
    share = round(min(1.0, lost_ns / known_ns), 3)
    return None if state == "unknown" and not level(share) else share


def _costly_ranks(history: LostTimeHistory, analysed_ns: int) -> dict[int, None]:
    totals = {rank: sum(row) for rank, row in history.lost_ns.items()}
    worst = heapq.nlargest(MAX_SINGLED_OUT, totals, key=totals.__getitem__)
    return dict.fromkeys(rank for rank in worst if totals[rank] >= LEVELS[0] * analysed_ns)
