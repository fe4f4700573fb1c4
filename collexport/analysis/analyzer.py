"""The analysis of one job: batches in, Report out."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from collexport.analysis.slow import pace
from collexport.analysis.stuck.incidents import Incidents
from collexport.events import SECOND_NS, Batch, JobInfo
from collexport.report import Report, timestamp

# Ranks do not leave at quite the same moment. For this long, that some have is no news.
LEAVING_NS = 5 * SECOND_NS


@dataclass(frozen=True)
class Presence:
    """What only the one who receives the batches can know. `now_ns` is on the common clock."""

    now_ns: int
    now: datetime
    reporting: Collection[int]
    silent: Collection[int] = ()  # those whose next batch is overdue
    exits_known: bool = True  # False while a rank may have gone that has not been noted yet


class Analyzer:
    def __init__(self, job: JobInfo, run_id: str) -> None:
        self.job = job
        self.run_id = run_id
        self.pace = pace.Pace(job)
        self.incidents = Incidents(job)
        self.wants_stacks = False
        self._slow: pace.Verdict | None = None

    def add(self, batch: Batch, offset_ns: int = 0, uncertainty_ns: int = 0) -> None:
        """Take a rank's next batch. Adding `offset_ns` to its times puts them on the common clock."""
        self.pace.add(batch, offset_ns, uncertainty_ns)
        self.incidents.add(batch, offset_ns)

    def report(self, presence: Presence) -> Report:
        now, window_ns = timestamp(presence.now), self.pace.window_ns
        stuck = self.incidents.verdict(presence.now_ns, now, window_ns, presence.silent, presence.exits_known)
        self.wants_stacks = stuck.wants_stacks

        # The report of a job that has ended keeps the last word on its pace.
        left_ns = min((departure.time_ns for departure in self.incidents.departures.values()), default=None)
        has_ended = stuck.state in ("finished", "failed", "stopped")
        if self._slow is None or not (has_ended or (left_ns and presence.now_ns - left_ns < LEAVING_NS)):
            self._slow = self.pace.verdict(now, len(presence.reporting))

        findings = stuck.findings + self._slow.findings
        state, summary = self._slow.state, self._slow.summary
        if stuck.state is not None and not (stuck.state == "healthy" and state == "degraded"):
            state, summary = stuck.state, stuck.summary
        if stuck.findings:
            summary = findings[0].summary
            state = state if has_ended or state == "hung" else "degraded"
        elif findings and has_ended:
            summary += f"; until then, {findings[0].summary}"
        ranks = self.pace.ranks
        return Report(
            job=self.job.name,
            run_id=self.run_id,
            attempt=self.job.attempt,
            generated_at=now,
            state=state,
            summary=summary,
            world_size=self.job.world_size,
            ranks_reporting=len(ranks if state == "finished" else presence.reporting),
            window_seconds=round(window_ns / SECOND_NS, 3),
            lost_fraction=max([self._slow.lost_fraction, *(finding.lost_fraction for finding in findings)]),
            findings=findings,
            ranks=tuple(ranks[rank].info() for rank in sorted(ranks)),
        )
