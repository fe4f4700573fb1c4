"""Computes the bars of the heat map, and of the arrivals at one costly collective."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from collexport.analysis.example_collective import Arrivals
from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.export.heat_map import HeatMap, HeatMapRow, level, shortened, time_at
from collexport.export.text import duration
from collexport.protocol.events import SECOND_NS
from collexport.report import Report

# These three are shares of the width of the collective's chart.
MARGIN = 0.04
MIN_BAR_WIDTH = 0.004  # A quick transfer must still show.
MIN_LABELLED_WIDTH = 0.4


class Bar(NamedTuple):
    """A rectangle that lies between two shares of a chart's width."""

    css_class: str
    begin: float
    end: float
    tooltip: str = ""
    label: str = ""


class ArrivalRow(NamedTuple):
    rank: int
    node: str
    short_node: str
    bars: list[Bar]
    arrival: float  # as a share of the chart's width
    lateness: str


class CollectiveChart(NamedTuple):
    collective: Arrivals
    time: str
    delay: str
    pause: str  # the length of the longest GC pause, if there was one
    has_finding: bool
    culprit: int | None  # the late rank, if the finding names it
    rows: list[ArrivalRow]


def state_bars(heat: HeatMap) -> Iterator[Bar]:
    count = len(heat.states)
    for state, begin, end in _runs(heat.states):
        yield Bar(f"state {state}", begin / count, end / count, f"{state}, {_period(heat, begin, end)}")


def loss_bars(heat: HeatMap, row: HeatMapRow) -> Iterator[Bar]:
    count = len(row.cells)
    for colour, begin, end in _runs(["" if share is None else f"l{level(share)}" for share in row.cells]):
        if colour:
            mean = sum(share or 0 for share in row.cells[begin:end]) / (end - begin)
            tooltip = f"{row.label}: {mean:.0%}, {_period(heat, begin, end)}"
            yield Bar(colour, begin / count, end / count, tooltip)
    if row.awaited:
        yield Bar("awaited", 1 - row.awaited / count, 1, f"{row.label}: others hang for it")


def collective_chart(report: Report, history: LostTimeHistory | None) -> CollectiveChart | None:
    """Lay out a collective that shows the straggler, or in a healthy job the costliest one."""
    finding = next((f for f in report.findings if f.kind in ("straggler", "rotating")), None)
    # Beside trouble of another kind, a rank that was once late would look like the culprit.
    is_in_trouble = report.findings or report.ranks_reporting < report.world_size
    if history is None or (finding is None and is_in_trouble):
        return None
    if (shown := history.costliest.example_of(finding)) is None:
        return None
    return CollectiveChart(
        collective=shown,
        time=time_at(history, shown.last_ns),
        delay=_length(shown.delay_ns),
        pause=_length(shown.pauses[0].end_ns - shown.pauses[0].start_ns) if shown.pauses else "",
        has_finding=finding is not None,
        culprit=shown.late_rank if finding and shown.late_rank in finding.ranks else None,
        rows=list(_arrival_rows(shown, {info.rank: info.node for info in report.ranks})),
    )


def _arrival_rows(shown: Arrivals, nodes: dict[int, str]) -> Iterator[ArrivalRow]:
    short_nodes, first_ns = shortened(nodes), min(call.start_ns for call in shown.calls)
    begin_ns = min([first_ns, *(pause.start_ns for pause in shown.pauses)])
    end_ns = max(shown.last_ns, *(call.end_ns or 0 for call in shown.calls))

    def at(time_ns: int) -> float:
        return MARGIN + (1 - 2 * MARGIN) * (time_ns - begin_ns) / max(1, end_ns - begin_ns)

    def bar(css_class: str, name: str, from_ns: int, to_ns: int, label: str = "") -> Bar:
        begin, end = at(from_ns), max(at(to_ns), at(from_ns) + MIN_BAR_WIDTH)
        tooltip = f"{name}: {_length(to_ns - from_ns)}"
        return Bar(css_class, begin, end, tooltip, label if end - begin > MIN_LABELLED_WIDTH else "")

    for call in shown.calls:
        wait_end_ns = max(call.start_ns, min(shown.last_ns, call.end_ns or shown.last_ns))
        bars = [Bar("working", 0, at(call.start_ns)), bar("waiting", "waiting", call.start_ns, wait_end_ns)]
        if call.end_ns is not None and call.end_ns >= wait_end_ns:
            bars.append(bar("transfer", "transfer", wait_end_ns, call.end_ns))
        for pause in shown.pauses if call.rank == shown.late_rank else ():
            name = f"generation-{pause.generation} GC pause"
            bars.append(bar("pause", name, pause.start_ns, pause.end_ns, label="GC pause"))
        lateness = f"+{_length(call.start_ns - first_ns)}" if call.start_ns > first_ns else "first"
        node, short_node = nodes.get(call.rank, ""), short_nodes.get(call.rank, "")
        yield ArrivalRow(call.rank, node, short_node, bars, at(call.start_ns), lateness)


def _runs(values: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Yield each run of equal values, which is drawn as one bar, with its start and end index."""
    begin = 0
    for value, same in groupby(values):
        yield value, begin, (end := begin + len(list(same)))
        begin = end


def _period(heat: HeatMap, begin: int, end: int) -> str:
    return f"{heat.times[begin]} to {heat.times[end]}"


def _length(nanoseconds: int) -> str:
    return duration(nanoseconds / SECOND_NS)
