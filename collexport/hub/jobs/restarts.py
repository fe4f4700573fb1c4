"""Numbers a job's attempts, and keeps in view how the earlier ones ended.

torchrun's own count will not do: it differs between nodes, since an agent counts only its own failures.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

from collexport.hub.jobs.job import Job
from collexport.hub.jobs.past import Past
from collexport.protocol.events import JobInfo, RankIdentity


def legacy_of(jobs: Sequence[Job], agent_pid: int | None) -> bytes:
    """What a job's own hub tells the one that takes its port."""
    job = next((job for job in jobs if job.report.state != "finished"), None)
    return json.dumps(
        job and [job.info.name, agent_pid, job.restarts, job.info.attempt, job.story()]
    ).encode()


def inherit(legacy: bytes, info: JobInfo, agent_pid: int | None) -> Past | None:
    """None if that hub was another job's."""
    with suppress(TypeError, ValueError):
        name, its_agent_pid, restarts, attempt, story = json.loads(legacy)
        if name == info.name and ((agent_pid and agent_pid == its_agent_pid) or info.attempt > restarts):
            return Past(attempt, lambda: list(story))
    return None


def past_among(jobs: Sequence[Job], info: JobInfo, source: RankIdentity) -> Past | None:
    """On a shared hub. A process that only makes its default group anew has not been restarted."""
    named = (job for job in jobs if job.info.name == info.name)
    runs = [job for job in named if job.info.launch == info.launch or _has_the_agent_of(job, source)]
    if not runs or (last := runs[-1]).report.state == "finished" or last.is_unmonitored:
        return None
    if any((m.source.host, m.source.pid) == (source.host, source.pid) for m in last.members.values()):
        return None
    return Past(last.info.attempt, lambda: last.story() if last.has_ended else None)


def _has_the_agent_of(job: Job, source: RankIdentity) -> bool:
    """Each attempt may have a store of its own, and so another name for its launch."""
    agents = ((member.source.clock, member.source.agent_pid) for member in job.members.values())
    return source.agent_pid is not None and (source.clock, source.agent_pid) in agents
