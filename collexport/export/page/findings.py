"""The verdict, and each finding with its evidence, stacks and remedy."""

import json
import re
from collections.abc import Sequence
from typing import Any

from collexport.analysis.rank_names import rank_list
from collexport.export.page.markup import Content, Html, legend, tag
from collexport.export.text import duration
from collexport.report import SLOW_KINDS, Finding, Report

# What a finding on thousands of ranks may put on one page. The report's JSON has the rest.
MAX_FINDINGS, MAX_DETAILS, MAX_STACKS, MAX_NODES, MAX_FIGURE_LENGTH = 20, 24, 8, 3, 400
MAX_RANK_SQUARES = 128

_CAUSES = {
    "gc": "garbage collection",
    "cpu_starved": "no free CPU core",
    "gil_contention": "GIL contention",
    "unknown": "",
}
_CODE = re.compile(r"`([^`]+)`|(\b[\w.]+\([^()\s]*\))")


def verdict_card(report: Report, is_stale: bool) -> Html:
    """Which job, which rank, which node, why, and what to do."""
    worst = next(iter(report.findings), None)
    return tag(
        f"section.card.verdict.{report.state}" + ".stale" * is_stale,
        tag("p.subject", tag("span.pill", report.state), tag("b", report.job)),
        tag("h1", report.summary),
        tag(
            "dl.facts",
            (tag("div", tag("dt", name), tag("dd", value)) for name, value in _facts(report) if value),
        ),
        _remedy(worst) if worst else None,
        id="verdict",
        data_key=f"{report.run_id} {report.state} {worst and worst.id}",
    )


def finding_cards(report: Report) -> Html:
    cards = [_finding_card(finding, report) for finding in report.findings[:MAX_FINDINGS]]
    return tag("div.findings", cards, _rest(report.findings, MAX_FINDINGS, "findings"), id="findings")


def _facts(report: Report) -> list[tuple[str, str | None]]:
    if not report.findings:
        is_known = report.state == "healthy" and report.window_seconds
        return [
            ("Ranks reporting", f"{report.ranks_reporting:,} of {report.world_size:,}"),
            ("Time lost", f"{report.lost_fraction:.0%}" if is_known else None),
        ]
    worst = report.findings[0]
    name, _, ranks = rank_list(worst.ranks).partition(" ")
    nodes = [node for node in dict.fromkeys(worst.nodes) if node]
    more = f" and {len(nodes) - MAX_NODES} more" * (len(nodes) > MAX_NODES)
    return [
        (name.capitalize(), ranks or ("in turn" if worst.kind == "rotating" else "none named")),
        ("Node" + "s" * (len(nodes) > 1), ", ".join(nodes[:MAX_NODES]) + more),
        ("Why", _why(worst)),
        _cost(worst),
        ("Where", worst.where),
    ]


def _why(finding: Finding) -> str:
    cause, kind = _CAUSES.get(finding.cause, finding.cause), finding.kind
    if kind in ("straggler", "rotating"):
        return cause.replace("_", " ") or "not known"
    return ", ".join(filter(None, (kind, cause))).replace("_", " ")


def _cost(finding: Finding) -> tuple[str, str | None]:
    if finding.kind in SLOW_KINDS:
        return "Time lost", f"{finding.lost_fraction:.0%}"
    return "Waited", duration(finding.lost_seconds) if finding.lost_seconds else None


def _remedy(finding: Finding) -> Html:
    parts = _CODE.split(finding.remedy)  # plain text, and then each of the two kinds of code
    words = (tag("code", part) if i % 3 else part for i, part in enumerate(parts) if part)
    return tag("p.remedy", tag("b", "What to do"), tag("span", words))


def _finding_card(finding: Finding, report: Report) -> Html:
    evidence = dict(finding.evidence)
    stacks, details = evidence.pop("stacks", []), evidence.pop("details", [])
    if stacks:  # the details have their last frames, for the log
        details = [line for line in details if not line.startswith(("stack of ", "  "))]
    period = f"since {in_words(finding.since)}" if report.run_id else None  # a trace has no dates
    if finding.cleared:
        period = f"from {in_words(finding.since)}, over by {in_words(evidence.pop('cleared_at', ''))}"
    figures = [(tag("dt", name), tag("dd", _figure(value))) for name, value in evidence.items()]
    return tag(
        "article.card.finding."
        + ("finished" if finding.cleared else "degraded" if finding.kind in SLOW_KINDS else "hung"),
        tag("header", tag("span.pill", finding.kind.replace("_", " ")), tag("p", period)),
        tag("h2", finding.summary),
        _who_waits(finding, report.world_size),
        tag("ul.evidence", (tag("li", line) for line in details[:MAX_DETAILS])),
        _rest(details, MAX_DETAILS, "lines"),
        tag(
            "div",
            (_stack(stack, finding) for stack in stacks[:MAX_STACKS]),
            _rest(stacks, MAX_STACKS, "stacks"),
        ),
        _whereabouts(finding, report),
        _remedy(finding),
        tag("details", tag("summary", "All figures"), tag("dl.figures", figures)),
        data_key=finding.id,
    )


def _whereabouts(finding: Finding, report: Report) -> Html:
    """The line, and the processes that a remedy may ask for."""
    ranks = finding.ranks[:MAX_NODES]
    places = [("Where", finding.where)] * bool(finding.where)
    places += [
        (f"Rank {r.rank}", f"pid {r.pid} on {r.host}") for r in report.ranks if r.rank in ranks and r.pid
    ]
    return tag("dl.places", ((tag("dt", name), tag("dd", tag("code", place))) for name, place in places))


def _who_waits(finding: Finding, world_size: int) -> Content:
    if finding.kind != "hang" or world_size > MAX_RANK_SQUARES:
        return None
    roles = dict.fromkeys(finding.evidence.get("waiting", ()), "waiting")
    roles |= dict.fromkeys(finding.ranks, "awaited")
    hints = {"waiting": "waits in this call", "awaited": "is waited for", "": "is elsewhere"}
    squares = (
        tag(f"span.{roles.get(rank, '')}", str(rank), title=f"rank {rank} {hints[roles.get(rank, '')]}")
        for rank in range(world_size)
    )
    return tag(
        "div", tag("p.squares", squares), legend(("awaited", hints["awaited"]), ("waiting", hints["waiting"]))
    )


def _stack(stack: dict[str, Any], finding: Finding) -> Html:
    is_culprit = not set(stack["ranks"]).isdisjoint(finding.ranks)
    title = f"Stack of {rank_list(stack['ranks'])}" + ("" if is_culprit else ", waiting")
    frames = (tag("li.own" if frame == finding.where else "li", frame) for frame in stack["frames"])
    return tag(
        "details",
        tag("summary", title),
        tag("ol.stack", frames),
        open="" if is_culprit else None,
        data_key=title,
    )


def _figure(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:MAX_FIGURE_LENGTH] + "…" * (len(text) > MAX_FIGURE_LENGTH)


def in_words(timestamp: str) -> str:
    return timestamp.replace("T", " ").replace("Z", " UTC")


def _rest(items: Sequence[object], shown: int, name: str) -> Html:
    return tag(
        "p.caption",
        f"The JSON report has {len(items) - shown:,} more {name}." if len(items) > shown else None,
    )
