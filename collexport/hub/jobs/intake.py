"""Passes the batches and the exits of the tracked ranks to the analysis, and judges their liveness."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.inputs import (
    BatchReceived,
    Note,
    ProcessExited,
    RankReconnected,
    RankReleased,
    Tick,
    UnsentBatch,
)
from collexport.hub.jobs.batch_buffer import BatchBuffer
from collexport.hub.jobs.ranks import IN_TRANSIT_NS, NOT_REPORTING_NS, DetectedExit, RankTracker, TrackedRank
from collexport.protocol.events import SECOND_NS, empty_batch
from collexport.protocol.wire import Request
from collexport.sums.messages import SILENT_RANK_WAIT_NS

# A batch that is this old when it is sent has waited for the hub to come back.
STALE_NS = SECOND_NS
_DROPPED_NOTE = (
    "The hub had no room for some late batches, and counts their events as dropped. "
    "A larger COLLEXPORT_QUEUE_SIZE does not help with that."
)


class Intake:
    """`on_error` gets the place and the exception if the analysis cannot take a batch."""

    def __init__(
        self,
        analyzer: Analyzer,
        ranks: RankTracker,
        buffer: BatchBuffer,
        on_error: Callable[[str, Exception], None],
    ) -> None:
        self.is_summed = False  # the straggler detector takes only fetched events
        self._analyzer, self._ranks, self._buffer, self._on_error = analyzer, ranks, buffer, on_error

    def take(self, request: Request, now_ns: int, connection: object, has_room: bool) -> TrackedRank:
        """`has_room` is whether the hub can buffer the batch's events, should they have to wait."""
        batch, tracked = request.batch, self._ranks.get_or_add(request.batch.source, now_ns)
        if request.relayed is None:
            tracked.count_batch(now_ns)
        self._buffer.note_round_trip(batch.source, request, now_ns)
        if request.observation is not None:
            offset = self._buffer.offset(batch.source, now_ns) or (now_ns - request.sent_ns, 0)
            if tracked.closed_ns or tracked.connection is None:  # Else the rank still holds the earlier one.
                self.note_connected(tracked, connection)
            tracked.observe(request.observation, batch, offset[0], now_ns)
            return tracked
        age_ns = request.sent_ns - batch.until_ns
        tracked.last_seen_ns = now_ns - max(0, age_ns) * (request.relayed is not None)
        self.note_connected(tracked, connection)
        tracked.has_left, tracked.posts_batches = batch.farewell is not None, request.relayed != "end"
        tracked.is_behind = age_ns > STALE_NS and not (
            tracked.has_left or tracked.is_local or request.relayed
        )
        if batch.farewell and batch.farewell.outcome in ("failed", "stopped"):
            tracked.failed_ns = tracked.failed_ns or now_ns
        # A rank sends a batch again if the reply was lost.
        is_new = tracked.latest is None or batch.until_ns != tracked.latest.until_ns
        is_new = is_new or batch.is_abridged or batch.farewell is not None
        if is_new and self._buffer.hold(tracked, batch, has_room, now_ns):
            self._analyzer.ingest(*[Note(_DROPPED_NOTE)] * (_DROPPED_NOTE not in self._analyzer.notes))
        self.flush([tracked], now_ns)
        return tracked

    def assume(self, rank: int, heard_ns: int) -> TrackedRank:
        """Tracks a rank whose agent cannot be asked. Nothing is known of its calls."""
        batch = empty_batch(self._analyzer.job, self._ranks.members[rank], heard_ns)
        tracked = self._ranks.get_or_add(batch.source, heard_ns)
        tracked.latest = batch
        self._analyzer.ingest(UnsentBatch(batch))
        return tracked

    def release(self, rank: int) -> None:
        self._buffer.held_events -= self._ranks.pop(rank).held_events
        self._analyzer.ingest(RankReleased(rank))

    def note_connected(self, tracked: TrackedRank, connection: object) -> None:
        tracked.connection, tracked.closed_ns = connection, None
        self._ranks.connections.update([connection] * (connection is not None))
        if tracked.is_gone and not (tracked.exit or tracked.has_left):  # Only its connection had closed.
            tracked.is_gone = False
            self._analyzer.ingest(RankReconnected(tracked.source.rank))

    def note_gone(self, tracked: TrackedRank, gone: DetectedExit) -> None:
        tracked.is_gone = True
        if unsent := tracked.take_unsent():
            batch, offset_ns = unsent
            if self.is_summed:
                batch = replace(batch, places=range(count := len(batch.columns[0])), length=count)
            self._analyzer.ingest(BatchReceived(batch, offset_ns))
        self._analyzer.ingest(ProcessExited(tracked.source.rank, *gone))

    def flush(self, ranks: Iterable[TrackedRank], now_ns: int) -> None:
        """Passes on these ranks' batches that are due. One that cannot be taken costs the others nothing."""
        for rank, arrivals in self._buffer.release(ranks, now_ns).items():
            for arrival in arrivals:
                try:
                    self._analyzer.ingest(arrival)
                except Exception as error:
                    self._on_error(f"the hub, at a batch of rank {rank}, which counts as dropped", error)
                    self._analyzer.ingest(replace(arrival, batch=self._ranks[rank].as_dropped(arrival.batch)))

    def tick(self, now_ns: int, followed_ns: int) -> Tick:
        """Passes on exits and unsent events. `followed_ns` is when `collexport run` last reached the hub."""
        ranks = self._ranks
        gone, exits_known = ranks.look_for_exits(now_ns, followed_ns)
        for rank, each in gone.items():
            self.note_gone(ranks[rank], each)
        silent = ranks.silent(now_ns)
        # The ranks that are left may be killed any moment, so what they have not sent yet counts too.
        for rank in ranks if self._analyzer.exits else silent:
            if ranks[rank].is_present and (unsent := ranks[rank].take_unsent()):
                self._analyzer.ingest(UnsentBatch(*unsent))
        reporting, computing = len(ranks.reporting_ranks(now_ns)), ranks.computing(silent, now_ns)
        return Tick(now_ns, datetime.now(), reporting, None, silent, exits_known, computing)

    def watermark_ns(self, now_ns: int, default_ns: int) -> int:
        received, seen = (
            self._analyzer.received_until_ns,
            self._ranks.seen_within(SILENT_RANK_WAIT_NS, now_ns),
        )
        return min((received[rank] for rank in seen if rank in received), default=default_ns) - IN_TRANSIT_NS

    def have_ranks_returned(self, waited_ns: int) -> bool:
        """Returns whether a restarted hub has two stacks from each rank, or has waited long enough.

        Until then, the first ranks to reconnect would seem to wait for the others, and a hang would be
        reported at once, without the two stacks that show its cause.
        """
        ranks = self._ranks.values()
        back = sum(m.has_left or sum(bool(batch.stack) for batch, _ in m.buffered) >= 2 for m in ranks)
        return back == self._analyzer.job.world_size or waited_ns > NOT_REPORTING_NS + self._ranks.interval_ns
