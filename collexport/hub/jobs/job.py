"""Holds one run of a job: it receives the batches, feeds the analysis, and publishes the verdict."""

import logging
import secrets
from collections.abc import Collection
from dataclasses import replace
from datetime import datetime

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.inputs import Note, RankAnnounced, Tick
from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.snapshot import Snapshot
from collexport.analysis.stragglers.graph.matching import Collective
from collexport.analysis.timeline.buffer import TimelineBuffer
from collexport.export import text
from collexport.export.worst_ranks import WorstRanks
from collexport.hub.jobs.batch_buffer import BatchBuffer
from collexport.hub.jobs.capture_advice import CaptureAdvice
from collexport.hub.jobs.intake import Intake
from collexport.hub.jobs.log_relay import JobLog
from collexport.hub.jobs.published import Published
from collexport.hub.jobs.ranks import SILENT_NS, DetectedExit, RankTracker
from collexport.hub.jobs.replies import Replies
from collexport.hub.jobs.restarts import MAX_ENDINGS, PreviousAttempt, describe_ending
from collexport.hub.jobs.stopping import StopDecision
from collexport.hub.jobs.untracked import UntrackedRanks
from collexport.hub.shards.pool import Shards
from collexport.hub.summing.budget import CpuBudget
from collexport.hub.summing.controller import Summing
from collexport.protocol.events import SECOND_NS, ExitInfo, JobInfo, RankIdentity, empty_batch
from collexport.protocol.wire import (
    JOIN_SECONDS_PER_RANK,
    Assignment,
    FollowResponse,
    Request,
    WatchResponse,
    clock_id,
)
from collexport.recording.recorder import Archive, Recorder
from collexport.report import ENDED_STATES, Finding, Report, timestamp
from collexport.sums.messages import RunOrders, RunSums

# The time between two batches grows with the job, within these bounds.
MIN_INTERVAL_NS, MAX_INTERVAL_NS, INTERVAL_NS_PER_RANK = SECOND_NS // 2, 5 * SECOND_NS // 2, 300_000
# It grows further if a shard would otherwise get more posts a second than this.
MAX_POSTS_PER_SECOND = 1000
# A verdict looks at every tracked rank, and briefly at all. So with many, one is made less often.
FEW_RANKS, TICK_NS_PER_TRACKED_RANK, TICK_NS_PER_RANK = 512, 250_000, 10_000
# The first rank's events wait this long for the first batch of each other rank.
STARTUP_WAIT_NS = 10 * SECOND_NS


def batch_interval_ns(world_size: int) -> int:
    return min(MAX_INTERVAL_NS, max(MIN_INTERVAL_NS, world_size * INTERVAL_NS_PER_RANK))


class Job:
    """Only the thread of the analysis may call its methods. Readers take `published`."""

    def __init__(
        self,
        info: JobInfo,
        now_ns: int,
        shards: Shards,
        archive: Archive | None = None,
        is_resumed: bool = False,
        previous: PreviousAttempt | None = None,
        budget: CpuBudget | None = None,
    ) -> None:
        self.restarts = info.attempt  # as counted by the launcher of its first rank
        self.info = info = (
            replace(info, attempt=max(info.attempt, previous.attempt + 1)) if previous else info
        )
        self._previous = previous
        self.run_id = secrets.token_hex(4)
        self.label = info.name
        self._inherited_label = previous.first_label if previous else None
        self.is_superseded = False  # a later run has taken its label
        self.is_resumed = is_resumed  # it was already running when this hub started
        self.last_seen_ns = self.began_ns = self._ticked_ns = now_ns
        self.ranks = RankTracker(batch_interval_ns(info.world_size))
        self.buffer = BatchBuffer(now_ns, awaits_ranks=is_resumed)
        self.summing = Summing(info.world_size, self.interval_ns, shards, budget, now_ns)
        self.untracked = UntrackedRanks(self.summing, self.ranks)
        self.log = JobLog()
        self.replies = Replies(self)
        self.worst = WorstRanks()
        self.timeline = TimelineBuffer()
        self.new_findings: list[Finding] = []  # those that appeared in the latest tick
        self.webhook_problem: str | None = None
        self.recorder = Recorder(archive, info, self.run_id) if archive else None
        self._shards, self._clock = shards, clock_id()
        self._stop = StopDecision()
        self._capture_advice = CaptureAdvice(now_ns)
        self._published: Published | None = None
        self._start_analysis(now_ns, has_run=is_resumed)

    @property
    def published(self) -> Published:
        assert self._published is not None
        return self._published

    @property
    def interval_ns(self) -> int:
        return self.ranks.interval_ns

    @property
    def report(self) -> Report:
        return self.snapshot.report

    @property
    def first_label(self) -> str:
        """This is the label of the job's first attempt, so a link that has it outlives restarts."""
        return self._inherited_label or self.label

    @property
    def has_ended(self) -> bool:
        return self.report.state in ENDED_STATES

    @property
    def is_leaving(self) -> bool:
        """The job has ended, or all its ranks have gone and only the verdict is still to come."""
        return self.has_ended or self.ranks.have_all_gone

    @property
    def is_unmonitored(self) -> bool:
        """All ranks of the job have called `disable()`."""
        return 0 < len(self.ranks.members) == len(self.analyzer.unmonitored)

    @property
    def silence_seconds(self) -> float:
        """No batch had arrived for this long when the report was made."""
        return round(max(0, self._ticked_ns - self.last_seen_ns) / SECOND_NS, 3)

    def has_room_for(self, source: RankIdentity) -> bool:
        return (
            source.rank not in self.ranks.members
            and source.rank < self.info.world_size
            and not self.has_ended
        )

    def source_of(self, rank: int) -> RankIdentity:
        return self.analyzer.identify(self.ranks.members[rank])

    def endings(self) -> list[str]:
        """Return a sentence on how this attempt ended, after those on the attempts before it."""
        return [*self.analyzer.notes, describe_ending(self.report)][-MAX_ENDINGS:]

    def assignment(self, rank: int) -> Assignment:
        url = self._shards.urls[self.summing.shard_of(rank, self.run_id)]
        return Assignment(self.run_id, url, self._shards.token, self._clock)

    def receive(self, request: Request, now_ns: int, connection: object, has_room: bool) -> None:
        """Take a batch. `has_room` is whether the hub can buffer its events, should they have to wait."""
        batch, rank, summing = request.batch, request.batch.source.rank, self.summing
        is_whole = not (batch.is_abridged or request.observation)
        is_new = rank not in self.ranks.members
        self.ranks.members.setdefault(rank, batch.source)
        self.last_seen_ns = self.last_seen_ns if request.observation else now_ns
        if is_whole:
            summing.sums.admit(rank, summing.shard_of(rank, self.run_id), now_ns)
            if not summing.is_on:
                summing.note_whole(batch, self.analyzer, now_ns)
        is_gone = request.observation and request.observation.gone_ns
        has_ended = request.relayed == "end" or batch.farewell or is_gone
        is_tracked = summing.wants(rank) or rank in self.ranks or has_ended
        if summing.is_on and (is_whole or request.relayed == "status" or not is_tracked):
            # Its agent sends a whole batch again, abridged or as sums.
            if is_new or request.relayed == "status":
                status = batch if request.relayed == "status" else batch.without_events(batch.until_ns)
                self.analyzer.ingest(RankAnnounced(status, (request.offset or (0,))[0]))
            return
        had_left = rank in self.ranks and self.ranks[rank].has_left
        tracked = self.intake.take(request, now_ns, connection, has_room)
        if request.observation is None:
            self.log.confirm(request.logged)
            if batch.farewell and not had_left and request.relayed is None:
                self._note_farewell(rank, batch.farewell)
        if not (summing.wants(rank) or has_ended or tracked.exit or tracked.has_sigterm_notice):
            self.intake.release(rank)

    def take_sums(self, shard: int, sums: RunSums, now_ns: int) -> None:
        self.intake.flush(self.ranks.values() if sums.fetched else (), now_ns)
        self.summing.take(shard, sums, self.analyzer, now_ns)
        self.untracked.add(shard, sums)
        self.last_seen_ns = max(self.last_seen_ns, min(now_ns, self.summing.heard_ns))
        slowest_ns = sums.agents * SECOND_NS // MAX_POSTS_PER_SECOND
        self.ranks.interval_ns = self.summing.interval_ns = max(self.interval_ns, slowest_ns)

    def orders(self, now_ns: int) -> RunOrders:
        self.replies.publish_common(now_ns)
        return self.summing.orders({rank for rank, own in self.ranks.items() if own.posts_batches}, now_ns)

    def follow_response(self, logged: str, is_all_sent: bool, now_ns: int) -> FollowResponse:
        self.log.confirm(logged)
        if self.has_ended:
            self._log_closing_summary()
        messages = self.log.for_follower(self.report.state, self.is_leaving, now_ns)
        is_settled = (self.has_ended or self.is_unmonitored) and is_all_sent and self.log.is_empty
        return FollowResponse(self.report.to_dict(), messages, is_settled)

    def watch_response(self, stop_on: Collection[str], is_all_sent: bool, now_ns: int) -> WatchResponse:
        is_safe = is_all_sent and (self.recorder is None or self.recorder.is_up_to_date)
        self._stop.consider(self.report, stop_on, is_safe, now_ns)
        is_printed = not self.log.has_update_for_follower(self.report.state, now_ns)
        is_over = self.has_ended or self.is_unmonitored
        return WatchResponse(self._stop.reason, is_over and is_safe and is_printed)

    def note_unreachable_shard(self, rank: int, problem: str) -> None:
        """A shard that has served this rank before may only have died a moment ago."""
        if 0 <= rank < self.info.world_size and not self.summing.sums.posted_ns[rank]:
            self.log.add_once(
                f"the node of rank {rank} cannot reach its shard of the hub ({problem}). The job is not "
                "affected, but has no verdict. Let the job's nodes reach all ports of the Ray nodes.",
                topic="shard",
            )

    def note_closed(self, connection: object, now_ns: int) -> None:
        for tracked in self.ranks.on_connection(connection):
            tracked.closed_ns = now_ns
        self.ranks.connections.discard(connection)

    def mark_all_gone(self, now_ns: int) -> None:
        """End the run, whether or not its ranks have reported their exits."""
        for request in self.untracked.requests(self.intake, most=None):
            self.receive(request, now_ns, None, True)
        for rank in self.ranks.members:
            tracked = self.ranks.get(rank) or self.intake.assume(rank, self.last_seen_ns)
            if tracked.is_present:
                gone_ns = tracked.closed_ns or self.last_seen_ns
                detected = tracked.exit or DetectedExit(gone_ns, None, tracked.got_sigterm)
                self.intake.note_gone(tracked, detected)

    def tick(self, now_ns: int) -> list[Collective]:
        """Analyse what has arrived and renew the report. Returns the newly finalized collectives."""
        self.new_findings, waited_ns = [], now_ns - self.began_ns
        self.buffer.awaits_ranks = self.buffer.awaits_ranks and not self.intake.have_ranks_returned(waited_ns)
        if self.buffer.awaits_ranks:
            return []
        for request in self.untracked.requests(self.intake):
            self.receive(request, now_ns, None, True)
        self.intake.flush(self.ranks.values(), now_ns)
        until_ns = self._advance(now_ns)
        tracked = max(len(self.ranks), self.analyzer.examined_ranks) - FEW_RANKS
        ranks = self.info.world_size - FEW_RANKS
        if now_ns - self._ticked_ns < max(TICK_NS_PER_TRACKED_RANK * tracked, TICK_NS_PER_RANK * ranks):
            return []
        self._ticked_ns = now_ns
        if self._previous and (endings := self._previous.endings()):
            self._previous = None
            self.log.add(f"the job has been restarted. {endings[-1]}")
            self.analyzer.ingest(*map(Note, endings))
        self._publish(self._build_tick(now_ns, until_ns))
        if self.recorder and self.recorder.problem:
            self.log.add_once(self.recorder.problem)
        if self.snapshot.downsampling_note:
            self.log.add_once(self.snapshot.downsampling_note, logging.INFO, topic="excerpts")
        if advice := self._capture_advice.check(self.analyzer.counters, now_ns):
            self.log.add_once(advice, topic="capture")
        self.new_findings = self.log.log_findings(self.report.findings)
        return list(self.snapshot.collectives)

    def skip_tick(self, now_ns: int) -> None:
        """Let time pass for a run of which nothing else can change."""
        self._ticked_ns, self.new_findings = now_ns, []
        report = replace(self.report, generated_at=timestamp(datetime.now()))
        self.snapshot: Snapshot = replace(self.snapshot, report=report)
        self._published = replace(self.published, report=report)

    def close(self) -> None:
        if self.recorder:
            self.recorder.close(self.report)

    def restart_analysis(self, error: Exception) -> None:
        """Reset the report too, or the last one would stay for as long as the error recurs."""
        self._log_error("the hub's analysis, which starts afresh", error)
        self._start_analysis(self._ticked_ns, has_run=self.report.state != "starting")

    def _start_analysis(self, now_ns: int, has_run: bool) -> None:
        record = self.recorder.write if self.recorder else lambda _: None
        self.analyzer = Analyzer(self.info, self.run_id, LostTimeHistory(), record)
        self.analyzer.attach(self.timeline)
        if self.recorder:
            self.analyzer.keep(self.recorder.history)
        self.intake = Intake(self.analyzer, self.ranks, self.buffer, self._log_error)
        for source in self.ranks.members.values() if self.summing.is_on else ():
            self.analyzer.ingest(RankAnnounced(empty_batch(self.info, source, now_ns)))
        if has_run:  # No job returns to `starting`.
            self.analyzer.state = "unknown"
        self._publish(Tick(now_ns, datetime.now(), reporting=0))

    def _publish(self, tick: Tick) -> None:
        self.snapshot = self.analyzer.tick(tick)
        self._published = Published.of(self.snapshot, self.timeline.view(), self._published)
        if self.recorder:
            self.recorder.publish_summary(self.snapshot)
            self.recorder.publish(self.report)

    def _advance(self, now_ns: int) -> int | None:
        """Return the time before which nothing more will come, once the ranks have had time to join."""
        size, summing = self.info.world_size, self.summing
        heard = summing.ranks_with_sums if summing.is_on else len(self.analyzer.received_until_ns)
        longest_wait_ns = STARTUP_WAIT_NS + JOIN_SECONDS_PER_RANK * size * SECOND_NS
        has_begun = heard >= size or now_ns - self.began_ns >= longest_wait_ns
        until_ns = summing.advance(self.analyzer, has_begun or self.report.state != "starting", now_ns)
        self.intake.is_summed = summing.is_on
        if summing.is_on:
            return until_ns
        return self.intake.watermark_ns(now_ns, self.last_seen_ns) if has_begun else None

    def _build_tick(self, now_ns: int, until_ns: int | None) -> Tick:
        if not self.summing.tracks_all:
            self.untracked.choose_tracked(self.intake, self.snapshot.wants_stacks, now_ns)
        tick = self.intake.tick(now_ns, self.log.followed_ns)
        self.replies.choose_thread_dumps(tick.silent)
        still_running = (rank for rank, m in self.ranks.items() if m.keeps_reporting and m.closed_ns is None)
        writers = self.ranks.seen_within(SILENT_NS, now_ns) or still_running
        self.log.logging_rank = min((rank for rank in writers if self.ranks[rank].posts_batches), default=0)
        tick = replace(tick, whole_until_ns=until_ns, is_stopping=self._stop.reason is not None)
        return self.untracked.complete(tick) if self.summing.is_on else tick

    def _note_farewell(self, rank: int, farewell: ExitInfo) -> None:
        """An exiting rank waits only for the reply to its farewell, so that must have the closing summary."""
        may_log = self.log.may_log(rank, farewell) or self.ranks.have_all_gone
        if farewell.outcome != "disabled" and may_log and self._log_closing_summary():
            self.log.logging_rank = rank

    def _log_closing_summary(self) -> bool:
        summary = text.closing_summary(self.snapshot.steps)
        return summary is not None and self.log.add_once(summary, logging.INFO, topic="closing summary")

    def _log_error(self, where: str, error: Exception) -> None:
        self.log.add_once(f"internal error in {where}: {type(error).__name__}: {error}", topic="error")
