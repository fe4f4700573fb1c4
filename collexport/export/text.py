"""Formats a report and its findings as text, for the job's log and the terminal."""

from collections.abc import Mapping, Sequence

from collexport.analysis.rank_names import who
from collexport.analysis.steps.analysis import StepAnalysis
from collexport.analysis.steps.messages import step_time
from collexport.analysis.steps.period import total
from collexport.protocol.events import SECOND_NS
from collexport.report import SLOW_KINDS, Finding, GroupTraffic, Report, Share, Steps

MAX_RANK_ROWS = 16
MAX_TRAFFIC_ROWS = 8
MAX_CLOSING_SHARES = 3
# A smaller share would read as 0%.
MIN_SHOWN_SHARE = 0.005
TRAFFIC_COLUMNS = ("group", "operation", "per step and rank", "bus bandwidth")
_RANK_COLUMNS = ("rank", "node", "pid", "collectives", "dropped")
_WORDS = {
    "gc": "garbage collection",
    "cpu_starved": "no free CPU core",
    "gil_contention": "GIL contention",
    "waiting": "waiting for other ranks",
}


def appeared(finding: Finding) -> str:
    lines = [
        f"{finding.summary.removesuffix('.')}.",
        *finding.evidence.get("details", ()),
        f"Fix: {finding.remedy}",
    ]
    return "\n  ".join(map(printable, lines))


def cleared(finding: Finding, remaining: Sequence[Finding]) -> str:
    if finding.kind not in SLOW_KINDS:
        return f"cleared: the {finding.kind} is over."
    if finding.kind == "slow_transfer":
        return "cleared: the job no longer loses time to slow transfers."
    if finding.kind == "bottleneck":
        return f"cleared: the bottleneck ({in_words(finding.cause)}) is over."
    if finding.kind == "slowdown":
        other = ", or another finding now explains it" * bool(remaining)
        return f"cleared: the slowdown since step {finding.evidence['step']:,} is over{other}."
    whom = who(finding.ranks, finding.nodes) if finding.ranks else "the ranks in turn"
    return printable(f"cleared: the job no longer loses time to {whom} ({finding.kind}, {finding.cause}).")


def closing_summary(steps: StepAnalysis) -> str | None:
    """Sum up the whole run in one line. Returns None if its steps have not yet filled one period."""
    if not (sums := total(steps.history.periods)).steps:
        return None
    count = f"{'about ' * (steps.counting_rank is None)}{steps.history.count:,}"
    made = f"this run has made {count} steps of {step_time(sums.step_ns / SECOND_NS)} on average"
    return f"{made}: {_split(sums.split.shares(), MAX_CLOSING_SHARES)}."


def full(report: Report) -> str:
    """Format the whole report: first the verdict, then the job and its ranks, and then their steps."""
    lines = [_finding_with_period(finding) for finding in report.findings] or [
        printable(f"{report.summary}.")
    ]
    ids = [f"run {report.run_id}"] + [f"Slurm job {report.scheduler_job_id}"] * bool(report.scheduler_job_id)
    run = f" ({', '.join(ids)})" if report.run_id else ""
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
    pace = step_lines(report.steps) if report.steps else []
    paragraphs = [lines, pace, traffic_lines(report.traffic), list(map(printable, report.notes))]
    return "\n\n".join("\n".join(paragraph) for paragraph in paragraphs if paragraph)


def step_lines(steps: Steps) -> list[str]:
    times = f"the latest took {step_time(steps.seconds)} each, and the best {step_time(steps.best_seconds)}"
    return [f"steps: {steps.count:,} so far; {times}", f"  {_split(steps.shares)}"]


def traffic_lines(traffic: Sequence[GroupTraffic]) -> list[str]:
    rows = [TRAFFIC_COLUMNS, *map(traffic_row, traffic[:MAX_TRAFFIC_ROWS])]
    more = [f"and {len(traffic) - MAX_TRAFFIC_ROWS} more"] * (len(traffic) > MAX_TRAFFIC_ROWS)
    return ["traffic:", *(f"  {line}" for line in aligned(rows) + more)] if traffic else []


def traffic_row(traffic: GroupTraffic) -> Sequence[str]:
    bus = "not known" if traffic.bus_bytes_per_second is None else f"{size(traffic.bus_bytes_per_second)}/s"
    return printable(traffic.group), printable(traffic.operation), size(traffic.bytes_per_step), bus


def largest_first(shares: Mapping[Share, float]) -> list[tuple[Share, float]]:
    """Leave out the shares that are too small to show."""
    return sorted((item for item in shares.items() if item[1] > MIN_SHOWN_SHARE), key=lambda item: -item[1])


def in_words(cause_or_share: str) -> str:
    return _WORDS.get(cause_or_share, cause_or_share.replace("_", " "))


def _split(shares: Mapping[Share, float], limit: int | None = None) -> str:
    return ", ".join(
        f"{share:.0%} {printable(in_words(name))}" for name, share in largest_first(shares)[:limit]
    )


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


def size(nbytes: float) -> str:
    """Give three digits in decimal units, as nccl-tests uses them."""
    rounded = float(f"{nbytes:.3g}")
    power = sum(rounded >= 1000**exponent for exponent in range(1, 5))
    return f"{rounded / 1000**power:g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def printable(text: str) -> str:
    """Escape control characters, so that a name from the job cannot move the cursor or fake a log line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
