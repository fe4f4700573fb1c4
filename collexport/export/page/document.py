"""Renders the pages from the Jinja2 templates.

Each page is a single file, whose Content-Security-Policy lets it load nothing and run no script but ours.
"""

import base64
import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from itertools import pairwise
from typing import TYPE_CHECKING

from collexport.analysis.finding_history import with_cleared
from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.node_records import NodeRecord
from collexport.analysis.rank_names import rank_list
from collexport.analysis.steps.messages import step_time
from collexport.export import node_table, text
from collexport.export.heat_map import LEVELS, heat_map
from collexport.export.job_list import Entry, worst_first
from collexport.export.page import charts, step_chart
from collexport.report import SLOW_KINDS, Report
from collexport.version import __version__

if TYPE_CHECKING:
    import jinja2

MAX_HEAT_MAP_ROWS = 32
# A remedy has code between backticks, and in bare calls such as gc.freeze().
_CODE = re.compile(r"`([^`]+)`|(\b[\w.]+\([^()\s]*\))")


def saved_page(report: Report, history: LostTimeHistory | None) -> str:
    """Render a page without a script, so that it also shows where a ticket system allows none."""
    return _render_job(report, history, is_live=False, warning=None, address=None)


def job_page(
    report: Report,
    history: LostTimeHistory | None,
    warning: str | None,
    has_other_jobs: bool,
    address: str | None,
) -> str:
    """Render a job's live page. `warning` says why the report may be out of date.

    A browser that has asked for `/` goes on at `address`, if there is one.
    """
    return _render_job(
        report, history, is_live=True, warning=warning, has_other_jobs=has_other_jobs, address=address
    )


def overview_page(
    entries: Sequence[Entry],
    links: Mapping[str, str],
    nodes: Sequence[NodeRecord],
    warning: str | None,
    address: str | None,
) -> str:
    """`links` has the address of each job's page, by its run id."""
    template = _environment().get_template("page.html")
    return template.render(
        entries=worst_first(entries), links=links, nodes=nodes, is_live=True, warning=warning, address=address
    )


def policy(is_live: bool) -> str:
    """Return the Content-Security-Policy, which admits the inline style and script by their hashes."""
    rules = ["default-src 'none'", "base-uri 'none'", "form-action 'none'", "img-src data:"]
    rules += [f"style-src {_digest('page.css')}"]
    return "; ".join(rules + [f"script-src {_digest('live.js')}", "connect-src 'self'"] * is_live)


def _render_job(report: Report, history: LostTimeHistory | None, **context: object) -> str:
    with_recent = with_cleared(report, history.findings.cleared() if history else ())
    template = _environment().get_template("job.html")
    return template.render(
        context,
        report=report,
        findings=with_recent.findings,
        heat=heat_map(report, history, MAX_HEAT_MAP_ROWS),
        over_time=history and step_chart.step_chart(with_recent, history),
        example=charts.collective_chart(with_recent, history),
    )


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2  # It is slow to import, and most commands render no page.

    environment = jinja2.Environment(
        # Line breaks and indentation are dropped, or `:empty` in the style sheet would match nothing.
        loader=jinja2.FunctionLoader(lambda name: re.sub(r"\n *", "", _read(name))),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # Control characters in names are spelled out. What has `__html__` is our own markup.
        finalize=lambda value: value if hasattr(value, "__html__") else text.printable(str(value)),
    )
    environment.globals.update(
        LEVELS=LEVELS,
        SLOW_KINDS=SLOW_KINDS,
        VERSION=__version__,
        charts=charts,
        step_chart=step_chart,
        node_table=node_table,
        text=text,
        policy=policy,
        read=_read,
    )
    environment.filters.update(
        duration=text.duration,
        step_time=step_time,
        in_words=text.in_words,
        rank_list=rank_list,
        split_code=_CODE.split,
        percent=lambda share, decimals=0: f"{share:.{decimals}%}",
        thousands="{:,}".format,
        datetime=lambda timestamp: timestamp.replace("T", " ").replace("Z", " UTC"),
        as_text=lambda value: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
        without_stacks=_without_stacks,
    )
    return environment


def _without_stacks(details: Sequence[str]) -> list[str]:
    """Leave out the stacks' lines, and the line after them that counts the stacks which the log lacks."""
    return [
        line
        for before, line in pairwise(["", *details])
        if not (line.startswith(("stack of ", "  ")) or (before.startswith("  ") and line.startswith("and ")))
    ]


@functools.cache
def _read(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text("utf-8")


def _digest(name: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(_read(name).encode()).digest()).decode()}'"
