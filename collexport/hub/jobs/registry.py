"""The jobs that a hub holds, and which of them a batch belongs to.

Which run has which `training_job`. A label stays the same for as long as its run lives.
"""

import logging
from collections.abc import Callable, Sequence

from collexport.analysis.downsampling.controller import ALLOWANCE
from collexport.export.metrics import JobView
from collexport.hub.api import limits
from collexport.hub.api.limits import Refused
from collexport.hub.api.liveness import Lifelines
from collexport.hub.jobs.job import ROLL_CALL_NS, Job
from collexport.hub.jobs.local_ranks import LocalRank
from collexport.hub.jobs.notifying import Notifying
from collexport.hub.jobs.past import Past
from collexport.hub.jobs.restarts import past_among
from collexport.hub.jobs.tracing import Tracing
from collexport.protocol.events import SECOND_NS, JobInfo, RankIdentity
from collexport.protocol.wire import Request
from collexport.recording.recorder import Archive

# A failed run stays in the metrics for this long although a later one has its name, so that its alert fires.
FAILURE_SHOWN_SECONDS = 120


def give_label(job: Job, others: Sequence[Job], earlier: str | None, now_ns: int) -> None:
    """`earlier` is the label that the run had before this hub was restarted."""
    wanted = earlier or job.info.name
    for holder in others:
        if holder.label != wanted:
            continue
        # One that began while the hub was down may have been quicker to connect.
        was_quicker = earlier and not holder.is_resumed and now_ns - holder.began_ns < ROLL_CALL_NS
        if not (holder.is_leaving or was_quicker):
            job.label = _own_label(job)
            return
        holder.label, holder.is_superseded = _own_label(holder), holder.is_leaving
    job.label = wanted


def has_series(job: Job) -> bool:
    """A job that has switched monitoring off has not fallen silent."""
    if job.is_superseded and job.is_leaving:
        return job.report.state == "failed" and job.silence_seconds < FAILURE_SHOWN_SECONDS
    return not job.is_unmonitored


def _own_label(job: Job) -> str:
    return f"{job.info.name}-{job.run_id}"


# How long a shared hub keeps a job that has ended, and one that has only fallen silent: its alert
# resolves when the job is forgotten, which must not be before somebody has looked.
KEEP_NS = 300 * SECOND_NS
KEEP_SILENT_NS = 3600 * SECOND_NS
# The jobs that make more events a second than this share the analysis's allowance.
LEAST_ALLOWANCE = ALLOWANCE / 8


class Forgotten(Exception):
    """The rank has sent batches to a hub before this one."""


class Jobs:
    """A job's own hub holds that one run. A shared hub holds many."""

    def __init__(
        self,
        shared: bool,
        archive: Archive | None = None,
        greeting: tuple[str, int] | None = None,
        webhook: str | None = None,
    ) -> None:
        self.all: list[Job] = []
        self.tracing = Tracing()
        self.notifying = Notifying(webhook)
        self.lifelines = Lifelines()
        self.is_shared = shared
        self.scraped_ns: int | None = None  # when Prometheus last did
        self.earlier: Callable[[JobInfo], Past | None] = lambda info: None  # by the word of the hub before
        self._archive = archive
        self._greeting = greeting  # for each job's log, with the logging level

    def receive(
        self,
        request: Request,
        now_ns: int,
        connection: object = None,
        label: str | None = None,
        continues: bool = False,
    ) -> Job:
        """`label` and `continues` are what the rank remembers, as in `wire`."""
        source = request.batch.source
        if continues and not self.with_member(source.rank, source.member):
            raise Forgotten
        job = self._job_for(request.batch.job, source, now_ns, label)
        held = sum(each.placing.held_events for each in self.all) + len(request.batch.columns[0])
        try:
            job.receive(request, now_ns, connection, has_room=held <= limits.HELD_EVENTS)
        except Refused:
            raise
        except Exception as error:
            job.restart_analysis(error)
        return job

    def adopt(self, local: LocalRank, now_ns: int) -> None:
        self._job_for(local.job, local.source, now_ns).adopt(local, now_ns)

    def with_member(self, rank: int, member: str) -> Job | None:
        runs = (job for job in reversed(self.all) if rank in job.members)
        return next((job for job in runs if job.members[rank].source.member == member), None)

    def note_closed(self, connection: object, now_ns: int) -> None:
        for job in self.all:
            job.note_closed(connection, now_ns)

    def note_refused(self, connection: object, reason: str) -> None:
        for job in self.all:
            job.note_refused(connection, reason)

    def note_busy(self, now_ns: int) -> None:
        """We have turned a batch away unread, and so do not know whose it was."""
        for job in self.all:
            job.members.note_cut_off(now_ns)

    def tick(self, now_ns: int) -> None:
        busy = sum(job.downsampler.events_per_second > LEAST_ALLOWANCE for job in self.all)
        for job in self.all[:]:
            job.downsampler.allowance = max(LEAST_ALLOWANCE, ALLOWANCE / max(1, busy))
            try:
                self.tracing.offer(job, job.tick(now_ns), now_ns)
                self.notifying.offer(job)
            except Exception as error:  # one job's trouble must not end the others' monitoring
                job.restart_analysis(error)
            is_over = job.has_ended or job.is_unmonitored
            if self.is_shared and now_ns - job.heard_ns > (KEEP_NS if is_over else KEEP_SILENT_NS):
                self._forget(job)

    def close(self) -> None:
        for job in self.all:
            job.close()
        self.notifying.flush()
        self.tracing.flush()
        for job in self.all:
            if job.recorder:
                job.recorder.join()

    def find(self, name: str | None) -> list[Job]:
        """The runs that `name` may mean, as a name, run id or label: those that go on, else the latest."""
        named = [job for job in self.all if name in (None, job.info.name, job.run_id, job.label)]
        going = [job for job in named if not (job.has_ended or job.is_unmonitored)]
        return [job for job in going if job.silence_seconds * SECOND_NS < KEEP_NS] or going or named[-1:]

    def views(self) -> list[JobView]:
        return [
            JobView(
                job.label,
                job.snapshot,
                job.worst,
                job.silence_seconds,
                *self.tracing.counts(job),
                job.restart_analysis,
            )
            for job in self.all
            if has_series(job)
        ]

    def _forget(self, job: Job) -> None:
        self.all.remove(job)
        self.tracing.forget(job)
        job.close()

    def _make_room(self, now_ns: int) -> None:
        """A job that runs matters more than one that is over or has long been silent."""
        spare = [job for job in self.all if job.has_ended or now_ns - job.heard_ns > KEEP_NS]
        if not spare:
            raise limits.JOBS.refusal()
        self._forget(min(spare, key=lambda job: (not job.has_ended, job.heard_ns)))

    def _job_for(self, info: JobInfo, source: RankIdentity, now_ns: int, label: str | None = None) -> Job:
        # On its own hub the token proves where a rank belongs, whatever name it has for the job.
        identity = (info.name, info.launch, info.world_size)
        runs = [
            job
            for job in self.all
            if not self.is_shared or (job.info.name, job.info.launch, job.info.world_size) == identity
        ]
        for job in runs:
            if job.members.knows(source):
                return job
        # A rank that the attempt before never heard is not of that attempt.
        is_later = self.is_shared and runs and runs[-1].is_leaving and info.attempt != runs[-1].restarts
        if runs and runs[-1].has_room_for(source) and not is_later:
            return runs[-1]
        if runs and not self.is_shared:
            raise Refused(409, "this hub serves an earlier run")
        if len(self.all) >= limits.JOBS.most:
            self._make_room(now_ns)
        if runs:  # a new process has taken a rank's place
            runs[-1].give_up_on_all(now_ns)
        past = past_among(self.all, info, source) if self.is_shared else self.earlier(info)
        job = Job(info, now_ns, self._archive, is_resumed=label is not None, past=past)
        give_label(job, self.all, label, now_ns)
        self.all.append(job)
        if self._greeting:
            job.log.say(*self._greeting)
        if job.recorder and not job.recorder.problem:
            job.log.say(f"this run is recorded in {job.recorder.path}", logging.INFO)
        return job
