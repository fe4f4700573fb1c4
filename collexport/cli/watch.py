"""`status --watch`: follows one job until it ends."""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from rich.console import Console
from rich.live import Live

from collexport.cli import report_output
from collexport.cli.exit_codes import COULD_NOT_TELL, CommandError, say
from collexport.cli.hub_client import Extras, Locked
from collexport.cli.job_finder import Finder, Found
from collexport.export import terminal, text
from collexport.report import ENDED_STATES, Report

POLL_SECONDS = 1.0
# A hub that is restarted, or a network that has had a hiccup, is back sooner.
GIVE_UP_SECONDS = 300


@dataclass(frozen=True)
class Frame:
    report: Report
    extras: Extras


def run(finder: Finder, arguments: argparse.Namespace) -> int:
    frames, console = _frames(finder, arguments.job), Console()
    if console.is_terminal and not console.is_dumb_terminal and not arguments.json:
        last = _draw(frames, console)
    else:
        last = _log(frames, arguments.json)
    return (
        report_output.exit_code(last.report, arguments)
        if last.report.state in ENDED_STATES
        else COULD_NOT_TELL
    )


def _frames(finder: Finder, job: str | None) -> Iterator[Frame]:
    """If the first look fails, that is an error. After it, the last frame comes again as stale."""
    frame, seen = _frame(finder.find(job)), time.monotonic()
    yield frame
    while frame.report.state not in ENDED_STATES and time.monotonic() - seen < GIVE_UP_SECONDS:
        time.sleep(POLL_SECONDS)
        try:
            frame, seen = _frame(_find_again(finder, frame.report, job)), time.monotonic()
        except CommandError as error:
            why = (
                error if isinstance(error, Locked) else "the hub does not answer, or no longer knows the job."
            )
            warning = f"Stale for {text.duration(time.monotonic() - seen)}: {why}"
            frame = Frame(frame.report, replace(frame.extras, warning=warning))
            if frame.report.run_id and (last := finder.last_word(frame.report.run_id)):
                frame = Frame(last, replace(frame.extras, warning=None))
        yield frame


def _frame(found: Found) -> Frame:
    report = found.report
    if found.has_no_hub and report.state not in ENDED_STATES:
        return Frame(report, Extras(warning="Stale: the job's hub has gone."))
    return Frame(report, found.hub.extras(report.run_id) if found.hub and report.run_id else Extras())


def _find_again(finder: Finder, before: Report, job: str | None) -> Found:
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


def _draw(frames: Iterator[Frame], console: Console) -> Frame:
    """The last frame stays on the screen, whole, also after Ctrl-C."""

    def picture(frame: Frame) -> terminal.Screen:
        return terminal.Screen(frame.report, frame.extras.heat, frame.extras.warning)

    frame = next(frames)
    with Live(picture(frame), console=console, auto_refresh=False) as live:
        live.refresh()
        for frame in frames:
            live.update(picture(frame), refresh=True)
    return frame


def _log(frames: Iterator[Frame], as_json: bool) -> Frame:
    """For a file or a pipe: the report, each time that the verdict changes."""
    before: object = None
    for frame in frames:
        report, warning = frame.report, frame.extras.warning
        gist = (
            report.run_id,
            report.state,
            [(f.id, f.ranks, f.cause) for f in report.findings],
            bool(warning),
        )
        if gist == before:
            continue
        before = gist
        if warning:
            say(text.printable(warning))
            summary = f"the report is stale; last seen, {report.summary}"
            report = replace(report, state="unknown", summary=summary, notes=(*report.notes, warning))
        heading = text.printable(f"--- {report.generated_at}: {report.state}")
        print(json.dumps(report.to_dict()) if as_json else f"{heading}\n{text.full(report)}\n", flush=True)
    return frame
