"""Draws the screen of `status --watch`. Strings go to rich as `Text`, in which brackets are not markup."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from collexport.export.heat_map import LEVELS, NODE_WIDTH, HeatMap, HeatMapRow, level
from collexport.export.text import printable, step_lines, traffic_lines
from collexport.report import Finding, Report

_STATE_COLOURS = {
    "healthy": "green",
    "degraded": "dark_orange",
    "hung": "red",
    "failed": "red",
    "finished": "blue",
    "stopped": "blue",
}
# There is one cell for each level. Its height shows the level also in a terminal without colours.
_CELLS = (
    *(("·", "dim"), ("▁", "gold3"), ("▂", "gold3"), ("▃", "orange1")),
    *(("▄", "dark_orange"), ("▆", "dark_orange3"), ("▇", "orange_red1")),
)
_UNKNOWN, _AWAITED = ("?", "dim"), ("x", "bold red")
NAME_WIDTH, SUM_WIDTH = len("rank 100000 ") + NODE_WIDTH, 4


@dataclass(frozen=True)
class Screen:
    report: Report
    heat: HeatMap | None
    warning: str | None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """What matters most comes first, since a short terminal cuts the end off."""
        report, is_stale = self.report, self.warning is not None
        colour = "bright_black" if is_stale else _STATE_COLOURS.get(report.state, "bright_black")
        if self.warning is not None:
            yield _text(self.warning, "bold black on yellow")
        prefix = "last seen: " if is_stale and report.state != "unknown" else ""
        yield Text.assemble(
            _text(f" {prefix}{report.state.upper()} ", f"bold reverse {colour}"),
            _text(f" {report.job}", "bold"),
            _text(f"  {report.ranks_reporting} of {report.world_size} ranks reporting", "dim"),
        )
        yield _text(f"{report.summary}.", f"bold {colour}")
        if report.findings:
            yield _remedy(report.findings[0])
        if report.steps is not None:
            yield Text()
            yield from map(_text, step_lines(report.steps))
        if self.heat is not None:
            yield Padding(_heat_table(self.heat, options.max_width), (1, 0, 0, 0))
        for finding in report.findings:
            yield Text()
            yield Text.assemble(_text(f"{finding.kind}: ", f"bold {colour}"), _text(finding.summary))
            for line in finding.evidence.get("details", ()):
                yield Padding.indent(_text(line), 2)
            if finding is not report.findings[0]:
                yield Padding.indent(_remedy(finding), 2)
        if report.traffic:
            yield Text()
            yield from map(_text, traffic_lines(report.traffic))
        yield Text()
        for line in (*report.notes, f"run {report.run_id or 'not begun'}, as of {report.generated_at}"):
            yield _text(line, "dim")


def _heat_table(heat: HeatMap, width: int) -> Table:
    rows, count = [*heat.singled_out, *heat.rows], len(heat.times) - 1
    names = [
        _text(f"{row.label} {row.short_node}".strip(), "bold dark_orange" * row.is_culprit) for row in rows
    ]
    name_width = min(NAME_WIDTH, max(name.cell_len for name in names))
    chart_width = max(1, width - name_width - SUM_WIDTH - 2)
    edges = [i * count // chart_width for i in range(chart_width + 1)]
    columns_by_cell = [range(begin, max(begin + 1, end)) for begin, end in pairwise(edges)]
    table = Table.grid(padding=(0, 1))
    for column_width in (name_width, chart_width, SUM_WIDTH):
        table.add_column(width=column_width, no_wrap=True)
    for name, row in zip(names, rows, strict=True):
        cells = Text.assemble(*(_cell(row, columns) for columns in columns_by_cell))
        total = "hang" if row.awaited else _UNKNOWN[0] if row.share is None else f"{row.share:.0%}"
        table.add_row(name, cells, Text(total.rjust(SUM_WIDTH)))
    first, last = heat.times[0], f"{heat.times[-1]} UTC"
    table.add_row("", _text(first + last.rjust(chart_width - len(first)), "dim"))
    meanings = [(_CELLS[level(share)], f"{share:.0%}") for share in LEVELS] + [(_UNKNOWN, "not known")]
    meanings += [(_AWAITED, "hung")] * any(row.awaited for row in rows)
    legend = Text(" ").join(Text.assemble(cell, (f" {meaning}", "dim")) for cell, meaning in meanings)
    table.add_row(Text("lost", "dim"), legend)
    return table


def _cell(row: HeatMapRow, columns: Sequence[int]) -> tuple[str, str]:
    if columns[-1] >= len(row.cells) - row.awaited:
        return _AWAITED
    known = [share for column in columns if (share := row.cells[column]) is not None]
    return _CELLS[level(sum(known) / len(known))] if known else _UNKNOWN


def _remedy(finding: Finding) -> Text:
    return Text.assemble(("Fix: ", "bold"), _text(finding.remedy))


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)
