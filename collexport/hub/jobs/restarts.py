"""Numbers a job's attempts, and records how the earlier ones ended.

torchrun's restart count differs between nodes, since each agent counts only its own failures.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from collexport.protocol.events import JobInfo, RankIdentity
from collexport.report import Report

if TYPE_CHECKING:
    from collexport.hub.jobs.job import Job

MAX_ENDINGS = 5


class PreviousAttempt(NamedTuple):
    attempt: int
    endings: Callable[[], list[str] | None]  # a sentence for each attempt; None until the last has a verdict


def describe_ending(report: Report) -> str:
    how = {"failed": "failed", "stopped": "was stopped"}.get(report.state, "ended")
    why = f": {report.findings[0].summary}" if report.findings else ""
    return f"Attempt {report.attempt} (run {report.run_id}) {how}{why}."


def encode_state(jobs: Sequence["Job"], agent_pid: int | None) -> bytes:
    """Encode the state that a job's own hub passes to the hub that takes over its port."""
    job = next((job for job in jobs if job.report.state != "finished"), None)
    state = job and [job.info.name, agent_pid, job.restarts, job.info.attempt, job.endings()]
    return json.dumps(state).encode()


def previous_from_state(state: bytes, info: JobInfo, agent_pid: int | None) -> PreviousAttempt | None:
    """Decode the state from the port's previous hub. Returns None if that hub served another job."""
    with suppress(TypeError, ValueError):
        name, its_agent_pid, restarts, attempt, endings = json.loads(state)
        if name == info.name and ((agent_pid and agent_pid == its_agent_pid) or info.attempt > restarts):
            return PreviousAttempt(attempt, lambda: list(endings))
    return None


def previous_on_shared_hub(
    jobs: Sequence["Job"], info: JobInfo, source: RankIdentity
) -> PreviousAttempt | None:
    """Find the attempt before this one. A process that recreates its default group has not restarted."""
    named = (job for job in jobs if job.info.name == info.name)
    runs = [job for job in named if job.info.launch == info.launch or _has_the_agent_of(job, source)]
    if not runs or (last := runs[-1]).report.state == "finished" or last.is_unmonitored:
        return None
    if any((m.source.host, m.source.pid) == (source.host, source.pid) for m in last.ranks.values()):
        return None
    return PreviousAttempt(last.info.attempt, lambda: last.endings() if last.has_ended else None)


def _has_the_agent_of(job: "Job", source: RankIdentity) -> bool:
    """Compare torchrun's processes, since each attempt may have its own store and so its own `launch`."""
    agents = ((tracked.source.clock, tracked.source.agent_pid) for tracked in job.ranks.values())
    return source.agent_pid is not None and (source.clock, source.agent_pid) in agents
