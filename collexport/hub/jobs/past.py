"""What a run knows of the attempts before it."""

from collections.abc import Callable
from typing import NamedTuple

from collexport.report import Report

MAX_TOLD = 5


class Past(NamedTuple):
    attempt: int  # the latest of them
    story: Callable[[], list[str] | None]  # a line for each; None while the latest has no verdict


def ending_of(report: Report) -> str:
    how = {"failed": "failed", "stopped": "was stopped"}.get(report.state, "ended")
    why = f": {report.findings[0].summary}" if report.findings else ""
    return f"Attempt {report.attempt} (run {report.run_id}) {how}{why}."
