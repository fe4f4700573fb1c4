"""What the commands give back to the user: messages, progress, reports and exit codes."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from collexport.export import text
from collexport.reader_types import Progress
from collexport.report import Report

NO_FINDING, FINDING, INCONCLUSIVE, INTERRUPTED = 0, 1, 2, 130
PROGRESS_DELAY_SECONDS = 3.0
# A terminal gets one progress line that is rewritten. A log gets a new line each time, and so less often.
TERMINAL_SECONDS, LOG_SECONDS = 0.2, 10.0
BAR_WIDTH = 30
_ERASE_LINE = "\r\x1b[K"


class CommandError(Exception):
    """A command has failed. The message is one line that gives the problem and the remedy."""


def print_message(message: str) -> None:
    """Writes a message to the standard error, with its control characters made harmless."""
    lines = "\n".join(map(text.printable, message.split("\n")))
    _write_stderr(f"collexport: {lines}\n")


def print_report(report: Report, arguments: argparse.Namespace) -> int:
    """Prints the report as text or JSON, and returns the command's exit code."""
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else text.full(report))
    return exit_code(report, arguments)


def exit_code(report: Report, arguments: argparse.Namespace) -> int:
    if any(finding.kind in arguments.fail_on for finding in report.findings):
        return FINDING
    is_conclusive = report.findings or report.state in ("healthy", "finished", "stopped")
    return NO_FINDING if is_conclusive and report.state != "unknown" else INCONCLUSIVE


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Yields a callback that shows on the standard error how far a long task has come."""
    due, on_terminal = time.monotonic() + PROGRESS_DELAY_SECONDS, sys.stderr and sys.stderr.isatty()

    def progress(task: str, share: float) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + (TERMINAL_SECONDS if on_terminal else LOG_SECONDS)
            share = min(1.0, share)
            bar = ("#" * int(share * BAR_WIDTH)).ljust(BAR_WIDTH, ".")
            _write_stderr(
                f"{_ERASE_LINE}collexport: {task} [{bar}] {share:.0%}"
                if on_terminal
                else f"collexport: {task}, {share:.0%}\n"
            )

    try:
        yield progress
    finally:
        if on_terminal:
            _write_stderr(_ERASE_LINE)


def _write_stderr(content: str) -> None:
    # A launcher may have closed the standard error. `print` would then write to the standard output,
    # which may be on its way to `eval` or to a JSON parser.
    with suppress(OSError, AttributeError):
        sys.stderr.write(content)
        sys.stderr.flush()
