"""Whole pages. Each is one file, and its policy lets it load nothing and run no script but ours."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from importlib import resources
from urllib.parse import urlencode

from collexport.analysis.cost_history import CostHistory
from collexport.export.heat_map import heat_map
from collexport.export.job_list import Entry, worst_first
from collexport.export.page.collective_card import collective_card
from collexport.export.page.findings import finding_cards, in_words, verdict_card
from collexport.export.page.heat_card import heat_card
from collexport.export.page.markup import Content, Html, card, joined, tag
from collexport.report import Report
from collexport.version import __version__

MAX_ROWS = 32


def saved_page(report: Report, chronicle: CostHistory) -> str:
    """It has no script, so it also shows where a ticket system allows none."""
    return _document(_title(report), _job(report, chronicle, None, is_live=False), is_live=False)


def job_page(report: Report, chronicle: CostHistory | None, warning: str | None, has_siblings: bool) -> str:
    """`warning` says why the report may be out of date."""
    links = [tag("a", "All jobs", href="?")] * has_siblings
    links += [
        tag("a", "JSON", href=f"status?{urlencode({'job': report.run_id})}"),
        tag("a", "Metrics", href="metrics"),
    ]
    title = f"stale · {report.job}" if warning else _title(report)
    return _document(title, _job(report, chronicle, warning, is_live=True), is_live=True, links=links)


def overview_page(entries: Sequence[Entry], warning: str | None = None) -> str:
    jobs = card("jobs", "Jobs", "The worst first.", map(_entry, worst_first(entries)))
    if not entries:
        jobs = card(
            "jobs", "No job reports to this hub", "A job appears here once it has made its process group."
        )
    return _document(f"{len(entries)} jobs", [_warning(warning), jobs], is_live=True)


def policy(is_live: bool) -> str:
    """The Content-Security-Policy."""
    rules = ["default-src 'none'", "base-uri 'none'", "form-action 'none'", "img-src data:"]
    rules += [f"style-src {_digest('page.css')}"]
    return "; ".join(rules + [f"script-src {_digest('live.js')}", "connect-src 'self'"] * is_live)


def _job(report: Report, chronicle: CostHistory | None, warning: str | None, is_live: bool) -> Content:
    about = [
        report.run_id and f"run {report.run_id}",
        f"attempt {report.attempt}" if report.attempt else "",
        f"{report.ranks_reporting:,} of {report.world_size:,} ranks reporting",
        f"as of {in_words(report.generated_at)}",
    ]
    return [
        _warning(warning),
        verdict_card(report, is_stale=warning is not None),
        tag("div.notes", (tag("p", note) for note in report.notes)),
        heat_card(heat_map(report, chronicle, MAX_ROWS), is_live),
        tag("div.columns", finding_cards(report), collective_card(report, chronicle)),
        tag("footer", " · ".join(filter(None, [*about, f"collexport {__version__}"]))),
    ]


def _entry(entry: Entry) -> Html:
    return tag(
        f"a.job.{entry.state}" + ".stale" * entry.is_silent,
        tag("span", tag("span.pill", entry.label)),
        tag("span", tag("b", entry.job), tag("small", f"run {entry.run_id} · {entry.world_size:,} ranks")),
        tag("span", entry.headline),
        href=f"?{urlencode({'job': entry.run_id})}",
        data_key=entry.run_id,
    )


def _title(report: Report) -> str:
    return f"{report.state} · {report.job}"


def _warning(text: str | None) -> Html:
    return tag("p.warning", text, id="warning", data_key=bool(text))


def _document(title: str, content: Content, is_live: bool, links: Content = None) -> str:
    head = [
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{policy(is_live)}">'),
        Html('<link rel="icon" href="data:,">'),
        tag("title", f"{title} · collexport"),
        tag("style", _file("page.css")),
    ]
    top = tag("nav", tag("b", "collexport"), tag("span.pulse", "live" if is_live else None), links)
    live = tag("p.warning", id="lost", role="alert") if is_live else None
    body = tag(
        "body",
        live,
        tag("main", top, content, id="collexport"),
        tag("script", _file("live.js")) if is_live else None,
    )
    return joined([Html("<!doctype html>"), tag("html", tag("head", head), body, lang="en")])


@functools.cache
def _file(name: str) -> Html:
    return Html(resources.files(__package__).joinpath(name).read_text("utf-8"))


def _digest(name: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(_file(name).encode()).digest()).decode()}'"
