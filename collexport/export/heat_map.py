"""Lost time by rank and time, in as few rows as a page or a terminal has."""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta, timezone

from collexport.analysis.cost_history import CostHistory
from collexport.export.text import duration
from collexport.protocol.events import SECOND_NS
from collexport.report import Report, State

# The shares of time from which a cell takes the next colour. They are fixed, so that jitter stays pale.
LEVELS = (0.01, 0.03, 0.07, 0.15, 0.3, 0.5)
# In a large job, so many ranks get rows of their own: culprits, and then those that cost this share.
MAX_SINGLED_OUT = 8
NOTABLE_SHARE = LEVELS[0]


@dataclass(frozen=True)
class Row:
    label: str
    node: str
    is_culprit: bool
    share: float  # of all the time shown
    cells: list[float | None]  # None where nothing is known
    awaited: int = 0  # for so many of the last columns, others have hung for want of this rank


@dataclass(frozen=True)
class HeatMap:
    singled_out: list[Row]  # empty if `rows` has one for each rank
    rows: list[Row]
    states: list[State]  # for each column; empty for a table
    times: list[str]  # at which each column begins, and the last one ends
    column_seconds: float
    ranks_in_row: int


def level(share: float) -> int:
    return bisect_right(LEVELS, share)


def heat_map(report: Report, chronicle: CostHistory | None, max_rows: int) -> HeatMap | None:
    """None if no time has been judged. Where ranks share a row, it has the sum of their losses."""
    if chronicle is None or chronicle.begin_ns is None or chronicle.judged_ns <= chronicle.begin_ns:
        return None
    begin_ns, column_ns, size = chronicle.begin_ns, chronicle.column_ns, report.world_size
    count, judged_ns = (chronicle.now_ns - begin_ns) // column_ns + 1, chronicle.judged_ns - begin_ns
    known_ns = [min(column_ns, judged_ns - column * column_ns) for column in range(count)]
    states = chronicle.states or [report.state] * count
    nodes = {info.rank: info.node for info in report.ranks}
    culprits = dict.fromkeys(rank for finding in report.findings for rank in finding.ranks)
    hung_seconds = {
        r: f.lost_seconds for f in report.findings if f.kind == "hang" and not f.cleared for r in f.ranks
    }

    def row(ranks: range) -> Row:
        own = [chronicle.lost_ns[rank] for rank in ranks if rank in chronicle.lost_ns]
        lost_ns = [sum(column) for column in zip(*own, strict=True)] or [0.0] * count
        hung_ns = max(hung_seconds.get(rank, 0) for rank in ranks) * SECOND_NS
        return Row(
            label=f"rank {ranks[0]}" if len(ranks) == 1 else f"{ranks[0]}-{ranks[-1]}",
            node=nodes.get(ranks[0], "") if len(ranks) == 1 else "",
            is_culprit=len(ranks) == 1 and ranks[0] in culprits,
            share=min(1.0, sum(lost_ns) / judged_ns),
            cells=[_cell(*each, column_ns) for each in zip(lost_ns, known_ns, states, strict=False)],
            awaited=min(count, -int(-hung_ns // column_ns)),
        )

    # A power of two, so that a row holds whole nodes.
    band = 1 << (-(-size // max_rows) - 1).bit_length()
    singled_out = list({**culprits, **dict.fromkeys(_notable(chronicle, judged_ns))}) if band > 1 else []
    return HeatMap(
        singled_out=[row(range(rank, rank + 1)) for rank in singled_out[:MAX_SINGLED_OUT]],
        rows=[row(range(first, min(first + band, size))) for first in range(0, size, band)],
        states=chronicle.states,
        times=[time_at(chronicle, begin_ns + column * column_ns) for column in range(count + 1)],
        column_seconds=column_ns / SECOND_NS,
        ranks_in_row=band,
    )


def time_at(chronicle: CostHistory, time_ns: int) -> str:
    """The time of day in UTC, or in a table, the time since its beginning."""
    if chronicle.now is None:
        return duration(seconds) if (seconds := (time_ns - (chronicle.begin_ns or 0)) / SECOND_NS) else "0"
    moment = chronicle.now.astimezone(timezone.utc) - timedelta(
        seconds=(chronicle.now_ns - time_ns) / SECOND_NS
    )
    is_long = timedelta(seconds=(chronicle.now_ns - (chronicle.begin_ns or 0)) / SECOND_NS).days > 0
    return f"{moment:%m-%d %H:%M}" if is_long else f"{moment:%H:%M:%S}"


def _cell(lost_ns: float, known_ns: int, state: State, column_ns: int) -> float | None:
    if 2 * known_ns < column_ns:  # one step in a sliver of a column would look like a trend
        return None
    share = round(min(1.0, lost_ns / known_ns), 3)
    return None if state == "unknown" and not level(share) else share


def _notable(chronicle: CostHistory, judged_ns: int) -> Sequence[int]:
    totals = {rank: sum(row) for rank, row in chronicle.lost_ns.items()}
    worst = heapq.nlargest(MAX_SINGLED_OUT, totals, key=totals.__getitem__)
    return [rank for rank in worst if totals[rank] >= NOTABLE_SHARE * judged_ns]
