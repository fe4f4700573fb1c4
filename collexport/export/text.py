"""A report and its findings as text, for the job's log and the terminal."""

from collexport.report import SLOW_KINDS, Finding, Report

MAX_RANK_ROWS = 16


def appeared(finding: Finding) -> str:
    lines = [f"{finding.summary}.", *_evidence(finding), f"Fix: {finding.remedy}"]
    return "\n  ".join(map(printable, lines))


def cleared(finding: Finding) -> str:
    if finding.kind not in SLOW_KINDS:
        return f"cleared: the {finding.kind} is over."
    who = f"rank {finding.ranks[0]} ({finding.nodes[0]})" if finding.ranks else "the ranks in turn"
    return printable(f"cleared: the job no longer loses time to {who} ({finding.kind}, {finding.cause}).")


def full(report: Report) -> str:
    """The verdict first, then the job, then its ranks."""
    lines = [appeared(finding) for finding in report.findings] or [printable(f"{report.summary}.")]
    lines += [
        "",
        printable(
            f"job {report.job} (run {report.run_id}): {report.state}, "
            f"{report.ranks_reporting} of {report.world_size} ranks reporting"
        ),
    ]
    culprits = {rank for finding in report.findings for rank in finding.ranks}
    shown = sorted(report.ranks, key=lambda info: info.rank not in culprits)[:MAX_RANK_ROWS]
    rows = [("rank", "node", "pid", "collectives", "dropped")] if shown else []
    for info in sorted(shown, key=lambda info: info.rank):
        rows.append(
            (str(info.rank), printable(info.node), str(info.pid), str(info.collectives), str(info.dropped))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(report.ranks) > len(shown):
        lines.append(f"  and {len(report.ranks) - len(shown)} more")
    return "\n".join(lines)


def printable(text: str) -> str:
    """Names come from the job: they must not move the cursor or fake a line of the log."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _evidence(finding: Finding) -> list[str]:
    return [_cost(finding)] if finding.kind in SLOW_KINDS else list(finding.evidence.get("details", ()))


def _cost(finding: Finding) -> str:
    evidence = finding.evidence
    period = f"in the last {evidence.get('observed_seconds', 0):.0f} s"
    if "mean_pause_seconds" not in evidence:
        return f"The job lost {finding.lost_seconds:.1f} s {period}, and GC pauses do not explain it."
    pauses = f"{evidence['pauses']} generation-{evidence['generation']} pauses"
    spread = "" if finding.ranks else f" on {evidence['ranks_involved']} ranks"
    line = f", set off at {finding.where}" if finding.where else ""
    return f"{pauses} of {evidence['mean_pause_seconds']:.2g} s{spread} {period}{line}."
