"""The analysis of one job: batches in, Report out."""

from dataclasses import replace

from collexport.analysis import devices
from collexport.analysis.chronicle import Chronicle
from collexport.analysis.inputs import (
    Arrival,
    Dispute,
    Excerpt,
    Exit,
    News,
    Note,
    Presence,
    Return,
    Skip,
    Unsent,
)
from collexport.analysis.interfaces import Interfaces
from collexport.analysis.nodes import Nodes
from collexport.analysis.probe_errors import ProbeErrors
from collexport.analysis.slow import pace
from collexport.analysis.slow.matching import Collective
from collexport.analysis.stuck.incidents import Incidents
from collexport.events import SECOND_NS, Batch, Device, JobInfo
from collexport.report import ENDED_STATES, Report, timestamp

# Ranks do not leave at quite the same moment. For this long, that some have is no news.
LEAVING_NS = 5 * SECOND_NS


class Analyzer:
    def __init__(self, job: JobInfo, run_id: str) -> None:
        self.job = job
        self.run_id = run_id
        self.pace = pace.Pace(job)
        self.incidents = Incidents(job)
        self.nodes = Nodes()
        self.probe_errors = ProbeErrors()
        self._interfaces = Interfaces()
        self.wants_stacks = False
        self.notes: tuple[str, ...] = ()
        self.excerpting: str | None = None  # the note that says so
        self.chronicle: Chronicle | None = Chronicle()  # None where no page is wanted
        self._slow: pace.Verdict | None = None
        self._had_ended = False
        self._devices: dict[int, Device] = {}

    def take(self, news: News) -> None:
        match news:
            case Arrival(batch, offset_ns, uncertainty_ns):
                self._interfaces.add(batch := self._named(batch))
                self.pace.add(batch, offset_ns, uncertainty_ns)
                self.incidents.add(batch, offset_ns)
                self.probe_errors.add(batch)
                if batch.device is not None:
                    self._devices[batch.source.rank] = batch.device
            case Unsent(batch):
                self.incidents.add(self._named(batch), 0)
            case Exit(rank, gone_ns, exit_code):
                self.incidents.note_exit(rank, gone_ns, exit_code)
            case Return(rank):
                self.incidents.note_return(rank)
            case Note(text):
                self.notes += (text,)
            case Excerpt():
                self.pace.read(news)
                self.excerpting = _about(news, self.job.world_size)
            case Skip(until_ns, is_last):
                self.pace.skip(until_ns)
                self.excerpting = None if is_last else self.excerpting
            case Dispute():
                self.incidents.compare(news)

    def judge(self, presence: Presence) -> tuple[Report, list[Collective]]:
        """The report, and the collectives that have been judged since the previous one."""
        judged = [] if presence.whole_until_ns is None else self.pace.advance(presence.whole_until_ns)
        report = self._report(presence)
        if self.chronicle is not None and not self._had_ended:
            self.chronicle.note_pace(self.pace, judged, presence.now_ns)
            self.chronicle.note_state(report.state, presence)
        self._had_ended = report.state in ENDED_STATES
        return report, judged

    def _named(self, batch: Batch) -> Batch:
        source = self.nodes.named(batch.source)
        return batch if source is batch.source else replace(batch, source=source)

    def _report(self, presence: Presence) -> Report:
        now, window_ns = timestamp(presence.now), self.pace.window_ns
        stuck = self.incidents.verdict(presence.now_ns, now, window_ns, presence.silent, presence.exits_known)
        self.wants_stacks = stuck.wants_stacks

        # The report of a job that has ended keeps the last word on its pace.
        left_ns = min((departure.time_ns for departure in self.incidents.departures.values()), default=None)
        has_ended = stuck.state in ENDED_STATES
        if self._slow is None or not (has_ended or (left_ns and presence.now_ns - left_ns < LEAVING_NS)):
            self._slow = self.pace.verdict(now, presence.reporting)

        network = self._interfaces.findings(now)
        findings = tuple(devices.annotated(f, self._devices) for f in stuck.findings + self._slow.findings)
        findings += network
        state, summary = self._slow.state, self._slow.summary
        if stuck.state is not None and not (stuck.state == "healthy" and state == "degraded"):
            state, summary = stuck.state, stuck.summary
        if stuck.findings or (network and not has_ended):
            summary = findings[0].summary
            state = state if has_ended or state == "hung" else "degraded"
        elif findings and has_ended:
            summary += f"; until then, {findings[0].summary}"
        ranks, gaps = self.pace.ranks, devices.notes(self._devices) + self.probe_errors.notes()
        return Report(
            job=self.job.name,
            run_id=self.run_id,
            attempt=self.job.attempt,
            generated_at=now,
            state=state,
            summary=summary,
            world_size=self.job.world_size,
            ranks_reporting=len(ranks) if state == "finished" else presence.reporting,
            window_seconds=round(window_ns / SECOND_NS, 3),
            lost_fraction=max([self._slow.lost_fraction, *(finding.lost_fraction for finding in findings)]),
            findings=findings,
            ranks=tuple(ranks[rank].info for rank in sorted(ranks)),
            notes=(*self.notes, *filter(None, [self.excerpting]), *gaps),
        )


def _about(excerpt: Excerpt, world_size: int) -> str:
    how = []
    if len(excerpt.followed) < world_size:
        how.append(f"follows {len(excerpt.followed)} ranks and whichever hold those up")
    if excerpt.share < 1:
        how.append(f"takes slices that make up {max(0.01, excerpt.share):.0%} of the time")
    taken = "All are"
    if excerpt.sent_share < 1:
        taken = f"The ranks send those of the same {max(0.01, excerpt.sent_share):.0%} of the time, which are"
    return (
        f"This job makes {excerpt.events_per_second:,} events a second. {taken} counted, and checked for "
        f"hangs and mismatches. The search for stragglers {', and '.join(how) or 'may have to skip some'}."
    )
