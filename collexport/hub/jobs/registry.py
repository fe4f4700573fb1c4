"""Holds the hub's jobs, finds the run that a batch belongs to, and assigns the `training_job` labels."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from collexport.analysis.rank_names import rank_list
from collexport.export.metrics import JobView, VerdictView
from collexport.hub.api import limits
from collexport.hub.api.limits import Refused
from collexport.hub.api.liveness import LivenessRequests
from collexport.hub.jobs.cpu_meter import CpuMeter
from collexport.hub.jobs.job import STARTUP_WAIT_NS, Job
from collexport.hub.jobs.push_exporters import Tracing, WebhookNotifier
from collexport.hub.jobs.restarts import (
    FAILURE_SHOWN_SECONDS,
    InheritedFailure,
    PreviousAttempt,
    previous_on_shared_hub,
)
from collexport.hub.shards.pool import OwnShard, Shards
from collexport.hub.summing import load
from collexport.protocol.events import JOINING_LAUNCH, SECOND_NS, JobInfo, RankIdentity
from collexport.protocol.wire import Reply, Request
from collexport.recording.recorder import Archive
from collexport.report import Report

# The verdict on a job that has ended is settled when none of its ranks has done anything for this long.
SETTLED_NS = 10 * SECOND_NS
# A shared hub keeps a job for KEEP_NS after it has ended. It keeps a silent one for longer, because the job's
# alert resolves when the job is forgotten, and somebody must see it first.
KEEP_NS = 300 * SECOND_NS
KEEP_SILENT_NS = 3600 * SECOND_NS
# The jobs that take more than this part of the analysis's allowance share it, and each keeps this part.
LEAST_SHARE = 1 / 8

T = TypeVar("T")


def assign_label(job: Job, others: Sequence[Job], old_label: str | None, now_ns: int) -> None:
    """Choose the label that a run keeps for life. `old_label` is what it had before the hub restarted."""
    wanted = old_label or job.info.name
    for holder in others:
        if holder.label != wanted:
            continue
        # A run that began while the hub was down may have connected first.
        was_quicker = old_label and not holder.is_resumed and now_ns - holder.began_ns < STARTUP_WAIT_NS
        if not (holder.is_leaving or was_quicker or holder.info.launch.startswith(JOINING_LAUNCH)):
            job.label = _unique_label(job.report)
            return
        holder.label, holder.is_superseded = _unique_label(holder.report), holder.is_leaving
    job.label = wanted


def has_series(job: Job) -> bool:
    """Return whether the job is in the metrics. One that called `disable()` must not look silent."""
    if job.is_superseded and job.is_leaving:
        return job.report.state == "failed" and job.silence_seconds < FAILURE_SHOWN_SECONDS
    return not job.is_unmonitored


def _unique_label(report: Report) -> str:
    return f"{report.job}-{report.run_id}"


def _is_over(job: Job) -> bool:
    return job.has_ended or job.is_unmonitored


def _activity(job: Job) -> object:
    """Return a value that changes with each batch, each closed connection and each exit code."""
    exits = [(rank_exit.gone_ns, rank_exit.exit_code) for rank_exit in job.analyzer.exits]
    return job.last_seen_ns, [(tracked.closed_ns, tracked.exit) for tracked in job.ranks.values()], exits


@dataclass
class _Quiet:
    """Nothing has happened in a job that is over since this time."""

    activity: object
    since_ns: int
    is_settled: bool = False


class UnknownRank(Exception):
    """The rank sent its earlier batches to a hub that has since been restarted."""


class Jobs:
    """A job's own hub holds that one run. A shared hub holds many.

    Only the one thread of `executor` changes them. The server's thread just reads what they have published.
    """

    def __init__(
        self,
        shared: bool,
        archive: Archive | None = None,
        first_message: tuple[str, int] | None = None,
        webhook: str | None = None,
        public_url: str | None = None,
        cpu_meter: CpuMeter | None = None,
        shards: Shards | None = None,
    ) -> None:
        self.executor = ThreadPoolExecutor(1, "analysis")
        self.own_shard = OwnShard()
        self._shards = shards or self.own_shard
        self.all: list[Job] = []
        self.tracing = Tracing()
        self.notifier = WebhookNotifier(webhook, public_url)
        self.liveness = LivenessRequests()
        self.is_shared = shared
        self.scraped_ns: int | None = None  # when Prometheus last scraped the hub
        self.previous_attempt: Callable[[JobInfo], PreviousAttempt | None] = lambda info: None
        self.inherited_failures: list[InheritedFailure] = []
        self._public_url = public_url
        self._cpu_meter = cpu_meter  # a shared hub has none, since it takes no core from a job
        self._quiet: dict[Job, _Quiet] = {}
        self.archive = archive
        self._first_message = first_message  # the text and the logging level

    async def run(self, function: Callable[[], T]) -> T:
        """Call this on the thread of the analysis, after all that was asked of it earlier."""
        return await asyncio.get_running_loop().run_in_executor(self.executor, function)

    def receive(
        self,
        request: Request,
        now_ns: int,
        connection: object = None,
        label: str | None = None,
        continues: bool = False,
    ) -> Job:
        """Pass a batch to its job. `label` and `continues` come from the request's headers; see `wire`."""
        source = request.batch.source
        if continues and not self.with_member(source.rank, source.member):
            raise UnknownRank
        job = self._job_for(request.batch.job, source, now_ns, label)
        held = sum(each.buffer.held_events for each in self.all) + len(request.batch.columns[0])
        had_sums = job.summing.has_begun and len(job.ranks.members) > 0
        try:
            job.receive(request, now_ns, connection, has_room=held <= limits.HELD_EVENTS)
        except Refused:
            raise
        except Exception as error:
            job.restart_analysis(error)
        # The reply sends the agent to a shard, which must know the run.
        if job.summing.has_begun and not had_sums:
            self._instruct_shards(now_ns)
        return job

    def reply(self, job: Job, request: Request, now_ns: int) -> Reply:
        return job.replies.to(request, now_ns, self.notifier.is_idle)

    def with_member(self, rank: int, member: str) -> Job | None:
        runs = (job for job in self.all[::-1] if rank in job.ranks.members)
        return next((job for job in runs if job.ranks.members[rank].member == member), None)

    def note_closed(self, connection: object, now_ns: int) -> None:
        for job in self.all:
            job.note_closed(connection, now_ns)

    def note_refused(self, connection: object, reason: str) -> None:
        """Forget the connection: the agent will close it, and that does not mean that its ranks have died."""
        for job in self.all:
            for tracked in (members := job.ranks.on_connection(connection)):
                tracked.connection = None
            ranks = [tracked.source.rank for tracked in members]
            if ranks and 0 not in ranks:  # Rank 0 logs a refusal itself.
                job.log.add_once(
                    f"the hub has refused a batch from the node of {rank_list(ranks)}: {reason}",
                    topic="refusal",
                )

    def note_busy(self, now_ns: int) -> None:
        """The hub has refused a batch unread, so the connection that closes next may be any job's."""
        for job in self.all:
            job.ranks.note_cut_off(now_ns)

    def tick(self, now_ns: int) -> None:
        busy = sum(job.summing.load.events_per_second > LEAST_SHARE * load.ALLOWANCE for job in self.all)
        collected = self._shards.collect(now_ns)
        for job in self.all[:]:
            job.summing.load.allowance = load.ALLOWANCE * max(LEAST_SHARE, 1 / max(1, busy))
            if self._cpu_meter:
                self._cpu_meter.charge(job.analyzer.counters, now_ns)
            try:
                for shard, sums in collected:
                    if job.run_id in sums:
                        job.take_sums(shard, sums[job.run_id], now_ns)
                self._tick(job, now_ns)
            except Exception as error:  # An error in one job must not end the monitoring of the others.
                job.restart_analysis(error)
            if self.is_shared and now_ns - job.last_seen_ns > (KEEP_NS if _is_over(job) else KEEP_SILENT_NS):
                self._forget(job)
        self._instruct_shards(now_ns)

    def close(self) -> None:
        for job in self.all:
            job.close()
        self.notifier.flush()
        self.tracing.flush()
        for job in self.all:
            if job.recorder:
                job.recorder.join()

    def find(self, name: str | None) -> list[Job]:
        """Return the runs with this name, id or label: those that still run, or else the latest."""
        named = [
            job
            for job in self.all[:]
            if name in (None, job.info.name, job.run_id, job.label, job.info.scheduler_job_id)
        ]
        going = [job for job in named if not _is_over(job)]
        return [job for job in going if job.silence_seconds * SECOND_NS < KEEP_NS] or going or named[-1:]

    def views(self) -> list[VerdictView]:
        views = [
            VerdictView(
                _unique_label(failure.report), failure.report, failure.silence_seconds, self._public_url
            )
            for failure in self.inherited_failures
            if failure.silence_seconds < FAILURE_SHOWN_SECONDS
        ]
        return views + [
            JobView(
                job.label,
                published.report,
                job.silence_seconds,
                self._public_url,
                published.counts,
                job.worst,
                *self.tracing.counts(job),
                self.notifier.dropped(job),
                self._cpu_meter.read_ns() if self._cpu_meter else None,
            )
            for job, published in [(job, job.published) for job in self.all[:]]
            if has_series(job)
        ]

    def _instruct_shards(self, now_ns: int) -> None:
        orders = {job.run_id: job.orders(now_ns) for job in self.all if job.summing.has_begun}
        self._shards.instruct(orders, now_ns)

    def _tick(self, job: Job, now_ns: int) -> None:
        """A shared hub neither analyses nor records a settled job, until one of its ranks does something."""
        may_settle = self.is_shared and _is_over(job) and not job.untracked.has_backlog
        activity = _activity(job) if may_settle else None
        if activity is None or job not in self._quiet or self._quiet[job].activity != activity:
            self._quiet[job] = _Quiet(activity, now_ns)
        if (quiet := self._quiet[job]).is_settled:
            job.skip_tick(now_ns)
        else:
            self.tracing.offer(job, job.tick(now_ns), now_ns)
            if now_ns - quiet.since_ns > SETTLED_NS + job.interval_ns:
                quiet.is_settled = True
                job.close()
        self.notifier.offer(job, now_ns)

    def _forget(self, job: Job) -> None:
        self.all.remove(job)
        self._quiet.pop(job, None)
        self.tracing.forget(job)
        self.notifier.forget(job)
        job.close()

    def _make_room(self, now_ns: int) -> None:
        """Forget one job that has ended or has long been silent. Raises Refused if there is none."""
        spare = [job for job in self.all if job.has_ended or now_ns - job.last_seen_ns > KEEP_NS]
        if not spare:
            raise limits.JOBS.refusal()
        self._forget(min(spare, key=lambda job: (not job.has_ended, job.last_seen_ns)))

    def _job_for(self, info: JobInfo, source: RankIdentity, now_ns: int, label: str | None = None) -> Job:
        # On its own hub the token proves where a rank belongs, whatever name it has for the job.
        identity = (info.name, info.launch, info.world_size)
        runs = [
            job
            for job in self.all
            if not self.is_shared or (job.info.name, job.info.launch, job.info.world_size) == identity
        ]
        for job in runs:
            if job.ranks.contains(source):
                return job
        # A rank with another restart count must not fill a free place in the attempt that is ending.
        is_later = self.is_shared and runs and runs[-1].is_leaving and info.attempt != runs[-1].restarts
        if runs and runs[-1].has_room_for(source) and not is_later:
            return runs[-1]
        if runs and not self.is_shared:
            raise Refused(409, "this hub serves an earlier run")
        if len(self.all) >= limits.JOBS.most:
            self._make_room(now_ns)
        if runs:  # A new process has taken a rank's place.
            runs[-1].mark_all_gone(now_ns)
        previous = (
            previous_on_shared_hub(self.all, info, source) if self.is_shared else self.previous_attempt(info)
        )
        budget = self._cpu_meter.new_budget(info.world_size, now_ns) if self._cpu_meter else None
        job = Job(info, now_ns, self._shards, self.archive, label is not None, previous, budget)
        assign_label(job, self.all, label, now_ns)
        self.all.append(job)
        if self._first_message:
            job.log.add(*self._first_message)
        if job.recorder and not job.recorder.problem:
            job.log.add(f"this run is recorded in {job.recorder.path}", logging.INFO)
        return job
