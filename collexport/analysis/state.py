"""Decides a job's state. `healthy` is not what is left over: each doubt must have been ruled out."""

from collections.abc import Sequence
from dataclasses import dataclass

from collexport.analysis.thresholds import HYSTERESIS
from collexport.report import ENDED_STATES, Finding, State


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What the detectors know of a job. Each text is a reason why it may not be healthy, or is empty."""

    findings: Sequence[Finding]
    lost_fraction: float
    min_lost_fraction: float
    stopped: tuple[State, str] | None = None  # the failure detector's word on a job that is not training
    missing: str = ""  # data that should have come
    too_early: str = ""  # more steps will remove this one
    blind_spot: str = ""  # time that is, or could be, lost where no finding would show it
    expected_wait: str = ""  # the job stands still on purpose


def decide(evidence: Evidence, previous: State) -> tuple[State, str]:
    """Returns the state and the summary. Only a job that has had no other state may be starting."""
    state, summary = evidence.stopped or (None, "")
    if state in (*ENDED_STATES, "hung"):
        return state, summary
    if evidence.findings:
        return "degraded", evidence.findings[0].summary
    if state == "unknown" or (not state and evidence.missing):
        return "unknown", summary or evidence.missing
    if state or evidence.too_early:
        return "starting" if previous == "starting" else "unknown", summary or evidence.too_early
    if evidence.blind_spot:
        return "unknown", evidence.blind_spot
    was_well = previous in ("starting", "healthy")
    if evidence.lost_fraction >= evidence.min_lost_fraction * (1 if was_well else HYSTERESIS):
        lost = f"{evidence.lost_fraction:.0%}"
        return "unknown", f"late ranks have cost this job {lost} of its time, but none can be blamed so far"
    return "healthy", evidence.expected_wait or "no rank holds this job up"
