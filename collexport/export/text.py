"""Formats a report and its findings as text, for the job's log and the terminal."""

from collections.abc import Sequence

from collexport.analysis.rank_names import who
from collexport.report import SLOW_KINDS, Finding, Report

MAX_RANK_ROWS = 16
_RANK_COLUMNS = ("rank", "node", "pid", "collectives", "dropped")


def appeared(finding: Finding) -> str:
    lines = [f"{finding.summary}.", *finding.evidence.get("details", ()), f"Fix: {finding.remedy}"]
    return "\n  ".join(map(printable, lines))


def cleared(finding: Finding) -> str:
    if finding.kind not in SLOW_KINDS:
        return f"cleared: the {finding.kind} is over."
    if finding.kind == "slow_transfer":
        return "cleared: the job no longer loses time to slow transfers."
    whom = who(finding.ranks, finding.nodes) if finding.ranks else "the ranks in turn"
    return printable(f"cleared: the job no longer loses time to {whom} ({finding.kind}, {finding.cause}).")


def full(report: Report) -> str:
    """Format the whole report: first the verdict, then the job, and then its ranks."""
    lines = [_finding_with_period(finding) for finding in report.findings] or [
        printable(f"{report.summary}.")
    ]
    run = f" (run {report.run_id})" if report.run_id else ""
    reporting = f"{report.ranks_reporting} of {report.world_size} ranks reporting"
    lines += ["", printable(f"job {report.job}{run}: {report.state}, {reporting}")]
    culprits = {rank for finding in report.findings for rank in finding.ranks}
    shown = sorted(report.ranks, key=lambda info: info.rank not in culprits)[:MAX_RANK_ROWS]
    rows: list[Sequence[str]] = [_RANK_COLUMNS] if shown else []
    for info in sorted(shown, key=lambda info: info.rank):
        rows.append([printable(str(getattr(info, column))) for column in _RANK_COLUMNS])
    if not any(info.pid for info in shown):  # Another tool's trace has only ranks and their collectives.
        rows = [(row[0], row[3]) for row in rows]
    lines += [f"  {line}" for line in aligned(rows)]
    if len(report.ranks) > len(shown):
        lines.append(f"  and {len(report.ranks) - len(shown)} more")
    return "\n".join([*lines, *[""] * bool(report.notes), *map(printable, report.notes)])


def _finding_with_period(finding: Finding) -> str:
    over = f"It began at {finding.since} and was over by {finding.evidence.get('cleared_at')}."
    return appeared(finding) + f"\n  {printable(over)}" * finding.cleared


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def duration(seconds: float) -> str:
    for limit, unit_seconds, unit in ((0.9995, 0.001, "ms"), (180, 1, "s"), (7200, 60, "min")):
        if seconds < limit:
            return f"{round(seconds / unit_seconds, 1 if seconds < 10 * unit_seconds else 0):g} {unit}"
    return f"{seconds / 3600:.1f} h"


def printable(text: str) -> str:
    """Escape control characters, so that a name from the job cannot move the cursor or fake a log line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
