"""Follows one job until it ends, for `status --watch`."""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from rich.console import Console
from rich.live import Live

from collexport.cli.hub_client import PageData, Unauthorized
from collexport.cli.job_finder import FoundJob, JobFinder
from collexport.cli.output import INCONCLUSIVE, CommandError, exit_code, print_message
from collexport.export import text
from collexport.export.terminal import Screen
from collexport.report import ENDED_STATES, Report

POLL_SECONDS = 1.0
# A restart of the hub or a brief network outage takes less time than this.
GIVE_UP_SECONDS = 300


def run(finder: JobFinder, arguments: argparse.Namespace) -> int:
    frames, console = _frames(finder, arguments.job), Console()
    if console.is_terminal and not console.is_dumb_terminal and not arguments.json:
        last = _draw(frames, console)
    else:
        last = _log(frames, arguments.json)
    return exit_code(last.report, arguments) if last.report.state in ENDED_STATES else INCONCLUSIVE


def _frames(finder: JobFinder, job: str | None) -> Iterator[Screen]:
    """Yields a frame for each poll. The first poll must succeed; later failures repeat a frame as stale."""
    frame, seen = _frame(finder.find(job)), time.monotonic()
    yield frame
    while frame.report.state not in ENDED_STATES and time.monotonic() - seen < GIVE_UP_SECONDS:
        time.sleep(POLL_SECONDS)
        try:
            frame, seen = _frame(_find_again(finder, frame.report, job)), time.monotonic()
        except CommandError as error:
            is_refused = isinstance(error, Unauthorized)
            why = error if is_refused else "the hub does not answer, or no longer knows the job."
            warning = f"Stale for {text.duration(time.monotonic() - seen)}: {why}"
            frame = replace(frame, warning=warning)
            if frame.report.run_id and (last := finder.final_report(frame.report.run_id)):
                frame = replace(frame, report=last, warning=None)
        yield frame


def _frame(found: FoundJob) -> Screen:
    report = found.report
    if found.has_no_hub and report.state not in ENDED_STATES:
        return Screen(report, None, "Stale: the job's hub has gone.")
    page = found.hub.page_data(report.run_id) if found.hub and report.run_id else PageData()
    return Screen(report, page.heat, page.warning)


def _find_again(finder: JobFinder, before: Report, job: str | None) -> FoundJob:
    problem = CommandError("the job's hub has gone")
    try:
        found = finder.find(before.run_id or job)
        if not found.has_no_hub or found.report.state in ENDED_STATES:
            return found
    except CommandError as error:
        problem = error
    # A hub that is started again gives the run a new id. The name alone could be another job's.
    with suppress(CommandError):
        found = finder.find(before.job)
        if not found.has_no_hub and _processes(found.report) & _processes(before):
            return found
    raise problem


def _processes(report: Report) -> set[tuple[str, int]]:
    return {(info.host, info.pid) for info in report.ranks}


def _draw(frames: Iterator[Screen], console: Console) -> Screen:
    """Redraws the terminal for each frame. The last frame stays on the screen, even after Ctrl-C."""
    frame = next(frames)
    with Live(frame, console=console, auto_refresh=False) as live:
        live.refresh()
        for frame in frames:
            live.update(frame, refresh=True)
    return frame


def _log(frames: Iterator[Screen], as_json: bool) -> Screen:
    """Prints the report to a file or a pipe each time that the verdict changes."""
    before: object = None
    for frame in frames:
        report, warning = frame.report, frame.warning
        findings = [(finding.id, finding.ranks, finding.cause) for finding in report.findings]
        verdict = (report.run_id, report.state, findings, bool(warning))
        if verdict == before:
            continue
        before = verdict
        if warning:
            print_message(text.printable(warning))
            summary = f"the report is stale; last seen, {report.summary}"
            report = replace(report, state="unknown", summary=summary, notes=(*report.notes, warning))
        heading = text.printable(f"--- {report.generated_at}: {report.state}")
        print(json.dumps(report.to_dict()) if as_json else f"{heading}\n{text.full(report)}\n", flush=True)
    return frame
