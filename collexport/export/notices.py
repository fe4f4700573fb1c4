"""Decides when a job's state must be announced although no finding does that. The alerts follow it too."""

from typing import NamedTuple

from collexport.export.text import duration
from collexport.report import ENDED_STATES, Report

# This is six times the longest pause between one rank's batches in a job of 4,096.
SILENT_SECONDS = 60
# A job is `unknown` for a window or so after a burst of dropped events, which is no reason to tell anybody.
UNKNOWN_SECONDS = 300
# A finding of these kinds says why a job has stopped moving, so the job's failure is no further news.
STOPPING_KINDS = ("hang", "mismatch", "rank_lost")
# In any other state, the rank that a `hang` names may still be working.
STUCK_STATES = ("hung", "failed")

REMEDIES = {
    "job_failed": "Read the job's log, and ask the scheduler whether it ran out of memory or time.",
    "job_silent": "Ask the scheduler whether the job runs, then check its nodes and their way to the hub.",
    "job_unknown": "The job may be fine. The report's summary says what collexport cannot see.",
}


class Notice(NamedTuple):
    kind: str
    summary: str

    @property
    def remedy(self) -> str:
        return REMEDIES[self.kind]


def notice_for(report: Report, silence_seconds: float, unknown_seconds: float) -> Notice | None:
    """`unknown_seconds` is how long the job has been `unknown` while the hub heard from it."""
    if report.state == "failed" and not any(finding.kind in STOPPING_KINDS for finding in report.findings):
        return Notice("job_failed", report.summary)
    if report.state in ENDED_STATES:
        return None
    if silence_seconds > SILENT_SECONDS:
        return Notice("job_silent", f"no rank has been heard for {duration(silence_seconds)}")
    if unknown_seconds >= UNKNOWN_SECONDS:
        return Notice("job_unknown", f"collexport cannot tell whether the job is healthy: {report.summary}")
    return None
