"""Numbers a job's attempts, and records how the earlier ones ended.

torchrun's restart count differs between nodes, since each agent counts only its own failures.
"""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from collexport.export.worst_ranks import MAX_LISTED
from collexport.protocol.events import JobInfo, RankIdentity
from collexport.report import Report, parse_report

if TYPE_CHECKING:
    from collexport.hub.jobs.job import Job
    from collexport.hub.jobs.registry import Jobs

MAX_ENDINGS = 5
# A failed run stays in the metrics for this long although a later one has its name, so that its alert fires.
FAILURE_SHOWN_SECONDS = 120


class PreviousAttempt(NamedTuple):
    attempt: int
    endings: Callable[[], list[str] | None]  # a sentence for each attempt; None until the last has a verdict
    first_label: str | None = None


class InheritedFailure(NamedTuple):
    """A failed run of an earlier hub on this port."""

    report: Report
    last_heard: float  # Unix time

    @property
    def silence_seconds(self) -> float:
        return max(0.0, time.time() - self.last_heard)


def describe_ending(report: Report) -> str:
    how = {"failed": "failed", "stopped": "was stopped"}.get(report.state, "ended")
    why = f": {report.findings[0].summary}" if report.findings else ""
    return f"Attempt {report.attempt} (run {report.run_id}) {how}{why}."


def encode_state(jobs: "Jobs", agent_pid: int | None) -> bytes:
    """Encode the state that a job's own hub passes to the hub that takes over its port."""
    job = next((job for job in jobs.all if job.report.state != "finished"), None)
    attempt = job and [job.info.name, agent_pid, job.restarts, job.info.attempt, job.endings()]
    failures = jobs.inherited_failures[-MAX_ENDINGS:]
    if job and job.report.state == "failed":
        failures.append(InheritedFailure(_for_metrics(job.report), time.time() - job.silence_seconds))
    encoded = [(report.to_dict(), last_heard) for report, last_heard in failures]
    return json.dumps({"attempt": attempt, "failures": encoded}).encode()


def previous_from_state(state: bytes, info: JobInfo, agent_pid: int | None) -> PreviousAttempt | None:
    """Decode the state from the port's previous hub. Returns None if that hub served another job."""
    with suppress(TypeError, ValueError):
        name, its_agent_pid, restarts, attempt, endings = json.loads(state)["attempt"]
        if name == info.name and ((agent_pid and agent_pid == its_agent_pid) or info.attempt > restarts):
            return PreviousAttempt(attempt, lambda: list(endings))
    return None


def failures_from_state(state: bytes) -> list[InheritedFailure]:
    with suppress(LookupError, TypeError, ValueError):
        return [InheritedFailure(parse_report(report), at) for report, at in json.loads(state)["failures"]]
    return []


def _for_metrics(report: Report) -> Report:
    """Leave out what grows with the job, since the state must fit into a socket's buffer."""
    findings = (
        replace(finding, ranks=finding.ranks[:MAX_LISTED], nodes=finding.nodes[:MAX_LISTED], evidence={})
        for finding in report.findings
    )
    return replace(report, findings=tuple(findings), ranks=(), notes=())


def previous_on_shared_hub(
    jobs: Sequence["Job"], info: JobInfo, source: RankIdentity
) -> PreviousAttempt | None:
    """Find the attempt before this one. A process that recreates its default group has not restarted."""
    named = (job for job in jobs if job.info.name == info.name)
    runs = [job for job in named if job.info.launch == info.launch or _has_the_agent_of(job, source)]
    if not runs or (last := runs[-1]).report.state == "finished" or last.is_unmonitored:
        return None
    if any((m.host, m.pid) == (source.host, source.pid) for m in last.ranks.members.values()):
        return None
    return PreviousAttempt(
        last.info.attempt, lambda: last.endings() if last.has_ended else None, last.first_label
    )


def _has_the_agent_of(job: "Job", source: RankIdentity) -> bool:
    """Compare torchrun's processes, since each attempt may have its own store and so its own `launch`."""
    agents = ((member.clock, member.agent_pid) for member in job.ranks.members.values())
    return source.agent_pid is not None and (source.clock, source.agent_pid) in agents
