"""The page's twin in a terminal. Strings go to rich as `Text`, in which brackets are no markup."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from collexport.export.heat_map import LEVELS, HeatMap, Row, level
from collexport.export.text import printable
from collexport.report import Finding, Report

_TONES = {
    "healthy": "green",
    "degraded": "dark_orange",
    "hung": "red",
    "failed": "red",
    "finished": "blue",
    "stopped": "blue",
}
# By level. The height alone tells it, for a terminal without colours.
_CELLS = (
    *(("·", "dim"), ("▁", "gold3"), ("▂", "gold3"), ("▃", "orange1")),
    *(("▄", "dark_orange"), ("▆", "dark_orange3"), ("▇", "orange_red1")),
)
_UNKNOWN, _AWAITED = ("?", "dim"), ("x", "bold red")
NAME_WIDTH, SUM_WIDTH = 20, 4


@dataclass(frozen=True)
class Screen:
    report: Report
    heat: HeatMap | None
    warning: str | None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """What matters most comes first, since a short terminal cuts the end off."""
        report, is_stale = self.report, self.warning is not None
        tone = "bright_black" if is_stale else _TONES.get(report.state, "bright_black")
        if self.warning is not None:
            yield _text(self.warning, "bold black on yellow")
        yield Text.assemble(
            _text(
                f" {'last seen: ' * (is_stale and report.state != 'unknown')}{report.state.upper()} ",
                f"bold reverse {tone}",
            ),
            _text(f" {report.job}", "bold"),
            _text(f"  {report.ranks_reporting} of {report.world_size} ranks reporting", "dim"),
        )
        yield _text(f"{report.summary}.", f"bold {tone}")
        if report.findings:
            yield _fix(report.findings[0])
        if self.heat is not None:
            yield Padding(_heat(self.heat, options.max_width), (1, 0, 0, 0))
        for finding in report.findings:
            yield Text()
            yield Text.assemble(_text(f"{finding.kind}: ", f"bold {tone}"), _text(finding.summary))
            for line in finding.evidence.get("details", ()):
                yield Padding.indent(_text(line), 2)
            if finding is not report.findings[0]:
                yield Padding.indent(_fix(finding), 2)
        yield Text()
        for line in (*report.notes, f"run {report.run_id or 'not begun'}, as of {report.generated_at}"):
            yield _text(line, "dim")


def _heat(heat: HeatMap, width: int) -> Table:
    rows, count = [*heat.singled_out, *heat.rows], len(heat.times) - 1
    names = [_text(f"{row.label} {row.node}".strip(), "bold dark_orange" * row.is_culprit) for row in rows]
    name_width = min(NAME_WIDTH, max(name.cell_len for name in names))
    room = max(1, width - name_width - SUM_WIDTH - 2)
    spans = [
        range(i * count // room, max(i * count // room + 1, (i + 1) * count // room)) for i in range(room)
    ]
    table = Table.grid(padding=(0, 1))
    for column_width in (name_width, room, SUM_WIDTH):
        table.add_column(width=column_width, no_wrap=True)
    for name, row in zip(names, rows, strict=True):
        table.add_row(
            name,
            Text.assemble(*(_cell(row, span) for span in spans)),
            Text("hang" if row.awaited else f"{row.share:4.0%}"),
        )
    first, last = heat.times[0], f"{heat.times[-1]} UTC"
    table.add_row("", _text(first + last.rjust(room - len(first)), "dim"))
    meanings = [(_CELLS[level(share)], f"{share:.0%}") for share in LEVELS] + [(_UNKNOWN, "not known")]
    meanings += [(_AWAITED, "hung")] * any(row.awaited for row in rows)
    legend = Text(" ").join(Text.assemble(cell, (f" {meaning}", "dim")) for cell, meaning in meanings)
    table.add_row(Text("lost", "dim"), legend)
    return table


def _cell(row: Row, columns: Sequence[int]) -> tuple[str, str]:
    if columns[-1] >= len(row.cells) - row.awaited:
        return _AWAITED
    known = [share for column in columns if (share := row.cells[column]) is not None]
    return _CELLS[level(sum(known) / len(known))] if known else _UNKNOWN


def _fix(finding: Finding) -> Text:
    return Text.assemble(("Fix: ", "bold"), _text(finding.remedy))


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)
