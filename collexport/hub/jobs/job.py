"""Holds one run of a job: it receives the batches, feeds the analysis, and builds the replies."""

import logging
import secrets
from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import datetime

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.downsampling.budget import CpuBudget
from collexport.analysis.downsampling.controller import Downsampler
from collexport.analysis.inputs import BatchReceived, Note, ProcessExited, RankReconnected, Tick, UnsentBatch
from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.snapshot import Snapshot
from collexport.analysis.stragglers.graph.matching import Collective
from collexport.analysis.timeline.buffer import TimelineBuffer
from collexport.export import text
from collexport.export.worst_ranks import WorstRanks
from collexport.hub.jobs.batch_buffer import BatchBuffer
from collexport.hub.jobs.capture_advice import CaptureAdvice
from collexport.hub.jobs.log_relay import JobLog
from collexport.hub.jobs.ranks import (
    IN_TRANSIT_NS,
    NOT_REPORTING_NS,
    SILENT_NS,
    DetectedExit,
    RankTracker,
    TrackedRank,
)
from collexport.hub.jobs.reply_cache import ReplyCache
from collexport.hub.jobs.restarts import MAX_ENDINGS, PreviousAttempt, describe_ending
from collexport.hub.jobs.stopping import StopDecision
from collexport.protocol.events import SECOND_NS, ExitInfo, JobInfo, RankIdentity
from collexport.protocol.time_sampling import TimeSlices
from collexport.protocol.wire import FollowResponse, Reply, Request, WatchResponse
from collexport.recording.recorder import Archive, Recorder
from collexport.report import ENDED_STATES, Finding, Report, timestamp

MIN_INTERVAL_SECONDS = 0.5
MAX_REQUESTS_PER_SECOND = 400
# A verdict looks at every rank, so a job with more ranks than this gets one less often.
FEW_RANKS = 512
TICK_NS_PER_RANK = 250_000
# The batches of such a job go to the analysis in groups of this size.
BATCHES_AT_ONCE = 16
# The critical path waits for a silent rank for longer, since a GC pause silences the very rank that matters.
SILENT_RANK_WAIT_NS = 30 * SECOND_NS
# The first rank's events wait this long for the first batch of each other rank.
STARTUP_WAIT_NS = 10 * SECOND_NS
# The agents take the stacks of at most this many ranks from outside.
MAX_THREAD_DUMPS = 4
# A batch that is this old when it is sent has waited for the hub to come back.
STALE_NS = SECOND_NS
# While the search for stragglers is paused, ranks leave this many times as long between their samples.
PAUSED_SAMPLING = 4
_DROPPED_NOTE = (
    "The hub had no room for some late batches, and counts their events as dropped. "
    "A larger COLLEXPORT_QUEUE_SIZE does not help with that."
)


def batch_interval_ns(world_size: int) -> int:
    return int(max(MIN_INTERVAL_SECONDS, world_size / MAX_REQUESTS_PER_SECOND) * SECOND_NS)


class Job:
    def __init__(
        self,
        info: JobInfo,
        now_ns: int,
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
        self.interval_ns = batch_interval_ns(info.world_size)
        self.last_seen_ns = self.began_ns = self._ticked_ns = now_ns
        self.ranks = RankTracker(self.interval_ns)
        self.buffer = BatchBuffer(now_ns, awaits_ranks=is_resumed)
        self.log = JobLog()
        self._stop = StopDecision()
        self.worst = WorstRanks()
        self.timeline = TimelineBuffer()
        self.new_findings: list[Finding] = []  # those that appeared in the latest tick
        self.webhook_problem: str | None = None
        self.recorder = Recorder(archive, info, self.run_id) if archive else None
        self._budget = budget
        self._capture_advice = CaptureAdvice(now_ns)
        self._start_analysis(now_ns, has_run=is_resumed)
        self._reply_cache = ReplyCache()
        self._due: list[TrackedRank] = []
        self._stuck: Collection[int] = ()  # the ranks whose threads the agents are to dump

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
        return 0 < len(self.ranks) == len(self.analyzer.unmonitored)

    @property
    def silence_seconds(self) -> float:
        """No batch had arrived for this long when the report was made."""
        return round(max(0, self._ticked_ns - self.last_seen_ns) / SECOND_NS, 3)

    def has_room_for(self, source: RankIdentity) -> bool:
        return source.rank not in self.ranks and source.rank < self.info.world_size and not self.has_ended

    def source_of(self, rank: int) -> RankIdentity:
        return self.analyzer.identify(self.ranks[rank].source)

    def endings(self) -> list[str]:
        """Return a sentence on how this attempt ended, after those on the attempts before it."""
        return [*self.analyzer.notes, describe_ending(self.report)][-MAX_ENDINGS:]

    def receive(self, request: Request, now_ns: int, connection: object, has_room: bool) -> None:
        """Take a batch. `has_room` is whether the hub can buffer its events, should they have to wait."""
        batch, tracked = request.batch, self.ranks.get_or_add(request.batch.source, now_ns)
        tracked.count_batch(now_ns)
        self.buffer.note_round_trip(tracked, request, now_ns)
        if request.observation is not None:
            offset = self.buffer.offset(batch.source, now_ns) or (now_ns - request.sent_ns, 0)
            if tracked.closed_ns or tracked.connection is None:  # Else the rank still holds the earlier one.
                self._note_connected(tracked, connection)
            tracked.observe(request.observation, batch, offset[0], now_ns)
            return
        tracked.last_seen_ns = self.last_seen_ns = now_ns
        self._note_connected(tracked, connection)
        had_left, tracked.has_left = tracked.has_left, batch.farewell is not None
        is_stale = request.sent_ns - batch.until_ns > STALE_NS
        tracked.is_behind = is_stale and not (tracked.has_left or tracked.is_local)
        if batch.farewell and batch.farewell.outcome in ("failed", "stopped"):
            tracked.failed_ns = tracked.failed_ns or now_ns
        # A rank sends a batch again if the reply was lost.
        is_new = tracked.latest is None or batch.until_ns != tracked.latest.until_ns or batch.farewell
        dropped = is_new and self.buffer.hold(tracked, batch, has_room, now_ns)
        if dropped and _DROPPED_NOTE not in self.analyzer.notes:
            self.analyzer.ingest(Note(_DROPPED_NOTE))
        self._due.append(tracked)
        if len(self._due) >= (BATCHES_AT_ONCE if self.info.world_size > FEW_RANKS and has_room else 1):
            self._ingest_buffered(self._due, now_ns)
        self.log.confirm(request.logged)
        if batch.farewell and not had_left:
            self._note_farewell(batch.source.rank, batch.farewell, now_ns)

    def reply(self, request: Request, now_ns: int, etag: str = "", is_all_sent: bool = True) -> Reply:
        """Build the reply to a batch. `etag` names the rank table that the rank already has."""
        source, is_paused = request.batch.source, self.downsampler.is_paused
        report, ranks = self._reply_cache.for_rank(self.report, etag, now_ns)
        return Reply(
            hub_ns=now_ns,
            interval_seconds=self.interval_ns / SECOND_NS,
            wants_stack=self.snapshot.wants_stacks or self.buffer.awaits_ranks,
            wants_dense_samples=source.rank in self.snapshot.densely_sampled,
            report=report,
            messages=[]
            if request.observation
            else self.log.for_rank(source.rank, request.batch.farewell, now_ns),
            ranks=ranks,
            slices=self._slices_for(source, now_ns),
            sample_seconds=self.snapshot.steps.sample_seconds(source.rank)
            * (PAUSED_SAMPLING if is_paused else 1),
            wants_thread_dump=source.rank in self._stuck,
            is_settled=self.has_ended and is_all_sent,
        )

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
        return WatchResponse(
            self._stop.reason, (self.has_ended or self.is_unmonitored) and is_safe and is_printed
        )

    def note_closed(self, connection: object, now_ns: int) -> None:
        for tracked in self.ranks.on_connection(connection):
            tracked.closed_ns = now_ns

    def mark_all_gone(self, now_ns: int) -> None:
        """End the run, whether or not its ranks have reported their exits."""
        for tracked in self.ranks.values():
            if tracked.is_present:
                gone_ns = tracked.closed_ns or self.last_seen_ns
                self._note_gone(tracked, tracked.exit or DetectedExit(gone_ns, None, tracked.got_sigterm))

    def tick(self, now_ns: int) -> list[Collective]:
        """Analyse what has arrived and renew the report. Returns the newly finalized collectives."""
        self.new_findings = []
        if now_ns - self._ticked_ns < TICK_NS_PER_RANK * (self.info.world_size - FEW_RANKS):
            return []
        self._ticked_ns = now_ns
        self.buffer.awaits_ranks = self.buffer.awaits_ranks and not self._have_ranks_returned(now_ns)
        if self.buffer.awaits_ranks:
            return []
        self._ingest_buffered(self.ranks.values(), now_ns)
        if self._previous and (endings := self._previous.endings()):
            self._previous = None
            self.log.add(f"the job has been restarted. {endings[-1]}")
            self.analyzer.ingest(*map(Note, endings))
        self._publish(self._build_tick(now_ns))
        if self.recorder and self.recorder.problem:
            self.log.add_once(self.recorder.problem)
        if self.snapshot.downsampling_note:
            self.log.add_once(self.snapshot.downsampling_note, logging.INFO, topic="excerpts")
        if advice := self._capture_advice.check(self.snapshot.counters.ranks, now_ns):
            self.log.add_once(advice, topic="capture")
        self.new_findings = self.log.log_findings(self.report.findings)
        return list(self.snapshot.collectives)

    def skip_tick(self, now_ns: int) -> None:
        """Let time pass for a run of which nothing else can change."""
        self._ticked_ns, self.new_findings = now_ns, []
        report = replace(self.report, generated_at=timestamp(datetime.now()))
        self.snapshot: Snapshot = replace(self.snapshot, report=report)

    def close(self) -> None:
        if self.recorder:
            self.recorder.close(self.report)

    def restart_analysis(self, error: Exception) -> None:
        """Reset the report too, or the last one would stay for as long as the error recurs."""
        self._log_error("the hub's analysis, which starts afresh", error)
        self._start_analysis(self._ticked_ns, has_run=self.report.state != "starting")

    def _start_analysis(self, now_ns: int, has_run: bool) -> None:
        self.downsampler = Downsampler(self.interval_ns, now_ns, self._budget)
        record = self.recorder.write if self.recorder else lambda _: None
        self.analyzer = Analyzer(self.info, self.run_id, LostTimeHistory(), self.downsampler, record)
        self.analyzer.attach(self.timeline)
        if has_run:  # No job returns to `starting`.
            self.analyzer.state = "unknown"
        self._publish(Tick(now_ns, datetime.now(), reporting=0))

    def _publish(self, tick: Tick) -> None:
        self.snapshot = self.analyzer.tick(tick)
        if self.recorder:
            self.recorder.publish_summary(self.snapshot)
            self.recorder.publish(self.report)

    def _build_tick(self, now_ns: int) -> Tick:
        """Pass exits and unsent events to the analysis, and return the tick with each rank's liveness."""
        gone, exits_known = self.ranks.look_for_exits(now_ns, self.log.followed_ns)
        for rank, each in gone.items():
            self._note_gone(self.ranks[rank], each)
        silent = self.ranks.silent(now_ns)
        # The ranks that are left may be killed any moment, so what they have not sent yet counts too.
        for rank in self.ranks if self.analyzer.exits else silent:
            if self.ranks[rank].is_present and (unsent := self.ranks[rank].take_unsent()):
                self.analyzer.ingest(UnsentBatch(*unsent))
        self._stuck = self._choose_stuck(silent)
        still_running = (rank for rank, m in self.ranks.items() if m.keeps_reporting and m.closed_ns is None)
        self.log.logging_rank = min(self.ranks.seen_within(SILENT_NS, now_ns) or still_running, default=0)
        until_ns = self._watermark_ns(now_ns)
        reporting, computing = self.ranks.reporting(now_ns), self.ranks.computing(silent, now_ns)
        is_stopping = self._stop.reason is not None
        return Tick(now_ns, datetime.now(), reporting, until_ns, silent, exits_known, computing, is_stopping)

    def _note_farewell(self, rank: int, farewell: ExitInfo, now_ns: int) -> None:
        """An exiting rank waits only for the reply to its farewell, so that must have the closing summary."""
        if farewell.outcome != "disabled" and (self.log.may_log(rank, farewell) or self.ranks.have_all_gone):
            self._ingest_buffered(self._due, now_ns)
            if self._log_closing_summary():
                self.log.logging_rank = rank

    def _log_closing_summary(self) -> bool:
        summary = text.closing_summary(self.snapshot.steps)
        return summary is not None and self.log.add_once(summary, logging.INFO, topic="closing summary")

    def _note_connected(self, tracked: TrackedRank, connection: object) -> None:
        tracked.connection, tracked.closed_ns = connection, None
        if tracked.is_gone and not (tracked.exit or tracked.has_left):  # Only its connection had closed.
            tracked.is_gone = False
            self.analyzer.ingest(RankReconnected(tracked.source.rank))

    def _choose_stuck(self, silent: list[int]) -> list[int]:
        """A silent rank's stacks are taken ahead of a hang, since it gives none itself."""
        hangs = (f for f in self.report.findings if f.kind == "hang" and not f.evidence.get("working"))
        hung = [rank for hang in hangs for rank in hang.ranks or (0,)]
        is_expected = silent and any(m.latest and m.latest.expects_wait for m in self.ranks.values())
        nearly_hung = silent if self.snapshot.wants_stacks and not is_expected else []
        return [] if self.has_ended else list(dict.fromkeys([*nearly_hung, *hung]))[:MAX_THREAD_DUMPS]

    def _note_gone(self, tracked: TrackedRank, gone: DetectedExit) -> None:
        tracked.is_gone = True
        if unsent := tracked.take_unsent():
            self.analyzer.ingest(BatchReceived(*unsent))
        self.analyzer.ingest(ProcessExited(tracked.source.rank, *gone))

    def _ingest_buffered(self, ranks: Iterable[TrackedRank], now_ns: int) -> None:
        self._due = []
        arrivals = self.buffer.release(ranks, now_ns)
        for rank, error in self.analyzer.ingest_batches(arrivals).items():
            self._log_error(f"the hub, at a batch of rank {rank}, which counts as dropped", error)
            for arrival in arrivals[rank]:
                gap = replace(arrival, batch=self.ranks[rank].as_dropped(arrival.batch))
                self.analyzer.ingest(gap)

    def _log_error(self, where: str, error: Exception) -> None:
        self.log.add_once(f"internal error in {where}: {type(error).__name__}: {error}", topic="error")

    def _slices_for(self, source: RankIdentity, now_ns: int) -> TimeSlices | None:
        if (slices := self.downsampler.slices) and (offset := self.buffer.offset(source, now_ns)):
            return slices._replace(begin_ns=slices.begin_ns - offset[0])
        return None

    def _have_ranks_returned(self, now_ns: int) -> bool:
        """Return whether a restarted hub has two stacks from each rank, or has waited long enough.

        Until then, the first ranks to reconnect would seem to wait for the others, and a hang would be
        reported at once, without the two stacks that show its cause.
        """
        ranks = self.ranks.values()
        back = sum(m.has_left or sum(bool(batch.stack) for batch, _ in m.buffered) >= 2 for m in ranks)
        return back == self.info.world_size or now_ns - self.began_ns > NOT_REPORTING_NS + self.interval_ns

    def _watermark_ns(self, now_ns: int) -> int | None:
        ranks = self.analyzer.received_until_ns
        if len(ranks) < self.info.world_size and now_ns - self.began_ns < STARTUP_WAIT_NS:
            return None
        seen = self.ranks.seen_within(SILENT_RANK_WAIT_NS, now_ns)
        return min((ranks[r] for r in seen if r in ranks), default=self.last_seen_ns) - IN_TRANSIT_NS
