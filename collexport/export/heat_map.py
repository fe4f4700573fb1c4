"""Computes the heat map of lost time by rank, in as few rows as a page or a terminal has room for."""

import heapq
import re
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta, timezone
from itertools import takewhile

from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.export.text import duration
from collexport.protocol.events import SECOND_NS
from collexport.report import Report, State

# At each of these shares of lost time a cell takes the next colour. They are fixed, so jitter stays pale.
LEVELS = (0.01, 0.03, 0.07, 0.15, 0.3, 0.5)
# In a large job, this many ranks get rows of their own: culprits, and then those that reach the first level.
MAX_SINGLED_OUT = 8
# A row has room for this many characters of a node's name.
NODE_WIDTH = 14


@dataclass(frozen=True)
class HeatMapRow:
    """The shares of time that one rank, or a range of ranks, has cost the job."""

    label: str
    node: str
    short_node: str
    is_culprit: bool
    share: float | None  # of all the time shown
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
    if history is None or history.begin_ns is None:
        return None
    begin_ns, column_ns, size = history.begin_ns, history.column_ns, report.world_size
    count = (history.now_ns - begin_ns) // column_ns + 1
    analysed_ns = max(0, history.analysed_ns - begin_ns)  # A long hang pushes all of it off the map.
    known_ns = [min(column_ns, analysed_ns - column * column_ns) for column in range(count)]
    states = history.states or [report.state] * count
    nodes = {info.rank: info.node for info in report.ranks}
    short_nodes = shortened(nodes)
    culprits = dict.fromkeys(rank for finding in report.findings for rank in finding.ranks)
    hung_seconds = {
        r: f.lost_seconds for f in report.findings if f.kind == "hang" and not f.cleared for r in f.ranks
    }

    def row(ranks: range) -> HeatMapRow:
        own = [history.lost_ns[rank] for rank in ranks if rank in history.lost_ns]
        lost_ns = [sum(column) for column in zip(*own, strict=True)] or [0.0] * count
        hung_ns = max(hung_seconds.get(rank, 0) for rank in ranks) * SECOND_NS
        bits = ((1 << len(ranks)) - 1) << ranks[0]
        was_followed = [followed & bits == bits for followed in history.followed]
        followed_ns = sum(max(0, ns) for ns, whole in zip(known_ns, was_followed, strict=False) if whole)
        share = min(1.0, sum(lost_ns) / max(1, analysed_ns))
        columns = zip(lost_ns, known_ns, states, was_followed, strict=False)
        return HeatMapRow(
            label=f"rank {ranks[0]}" if len(ranks) == 1 else f"{ranks[0]}-{ranks[-1]}",
            node=nodes.get(ranks[0], "") if len(ranks) == 1 else "",
            short_node=short_nodes.get(ranks[0], "") if len(ranks) == 1 else "",
            is_culprit=len(ranks) == 1 and ranks[0] in culprits,
            share=share if level(share) or 2 * followed_ns > analysed_ns else None,
            cells=[_cell(*each, column_ns) for each in columns],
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


def time_at(history: LostTimeHistory, time_ns: int, begin_ns: int | None = None) -> str:
    """Format the time of day in UTC, or for an event table, the time since its beginning.

    `begin_ns` is for a chart that begins at another time than the heat map.
    """
    begin_ns = begin_ns or history.begin_ns or 0
    if history.now is None:
        return duration((time_ns - begin_ns) / SECOND_NS) if time_ns != begin_ns else "0"
    moment = history.now.astimezone(timezone.utc) - timedelta(seconds=(history.now_ns - time_ns) / SECOND_NS)
    spans_days = timedelta(seconds=(history.now_ns - begin_ns) / SECOND_NS).days > 0
    return f"{moment:%m-%d %H:%M}" if spans_days else f"{moment:%H:%M:%S}"


def shortened(nodes: Mapping[int, str]) -> dict[int, str]:
    """Shorten each rank's long node name to its end, after dropping an ending that all nodes share."""
    names = set(nodes.values())
    from_the_end = zip(*map(reversed, names), strict=False)
    shared = "".join(same[0] for same in takewhile(lambda own: len(set(own)) == 1, from_the_end))[::-1]
    # Of a lone name, only the domain goes. No word or number is cut in two.
    ending = re.search(r"[-._].*" if len(names) > 1 else r"\.\D.*", shared)

    def short(name: str) -> str:
        if len(name) > NODE_WIDTH and ending:
            name = name.removesuffix(ending[0])
        return name if len(name) <= NODE_WIDTH else f"…{name[1 - NODE_WIDTH :]}"

    return {rank: short(name) for rank, name in nodes.items()}


def _cell(lost_ns: float, known_ns: int, state: State, was_followed: bool, column_ns: int) -> float | None:
    """A loss that was seen is always shown. That none was seen counts only if one would have shown."""
    if 2 * known_ns < column_ns:  # One step in a small part of a column would look like a trend.
        return None
    share = round(min(1.0, lost_ns / known_ns), 3)
    return share if level(share) or (was_followed and state != "unknown") else None


def _costly_ranks(history: LostTimeHistory, analysed_ns: int) -> dict[int, None]:
    totals = {rank: sum(row) for rank, row in history.lost_ns.items()}
    worst = heapq.nlargest(MAX_SINGLED_OUT, totals, key=totals.__getitem__)
    return dict.fromkeys(rank for rank in worst if totals[rank] > LEVELS[0] * analysed_ns)
