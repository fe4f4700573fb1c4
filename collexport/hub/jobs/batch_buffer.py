"""Buffers a rank's batches until its clock offset is known and it has caught up with any backlog."""

from collections import defaultdict
from collections.abc import Iterable

from collexport.analysis.inputs import BatchReceived
from collexport.hub.jobs.ranks import MAX_BUFFERED_BATCHES, TrackedRank
from collexport.protocol.clock_sync import ClockOffset
from collexport.protocol.events import Batch, RankIdentity
from collexport.protocol.wire import Request, clock_id


class BatchBuffer:
    def __init__(self, now_ns: int, awaits_ranks: bool) -> None:
        self.awaits_ranks = awaits_ranks  # the ranks are reconnecting to a restarted hub
        self.held_events = 0
        self._began_ns = now_ns
        self._clocks: defaultdict[str, ClockOffset] = defaultdict(ClockOffset)
        self._own_clock = clock_id()

    def has_our_clock(self, source: RankIdentity) -> bool:
        return source.clock == self._own_clock

    def offset(self, source: RankIdentity, now_ns: int) -> tuple[int, int] | None:
        """Return the offset of the rank's clock and its uncertainty, or None if they are not known yet."""
        return (0, 0) if self.has_our_clock(source) else self._clocks[source.clock].estimate(now_ns)

    def note_round_trip(self, source: RankIdentity, request: Request, now_ns: int) -> None:
        clock = self._clocks[source.clock]
        clock.request(request.sent_ns, now_ns)
        if request.offset is not None:
            clock.measured(*request.offset, now_ns)
        # An echo from before this hub started belongs to another hub, which may have had another clock.
        if request.echo is not None and self._began_ns <= request.echo[0] <= now_ns:
            clock.reply(*request.echo)

    def hold(self, tracked: TrackedRank, batch: Batch, has_room: bool, now_ns: int) -> int:
        """Buffer a batch, and return how many events were dropped. One that is due now needs no room."""
        before = tracked.held_events
        cut = tracked.add_batch(batch, keeps_all=has_room or self._offset_if_due(tracked, now_ns) is not None)
        self.held_events += tracked.held_events - before
        return cut

    def release(self, ranks: Iterable[TrackedRank], now_ns: int) -> dict[int, list[BatchReceived]]:
        """Take out the batches that are ready for the analysis, and return them by rank."""
        arrivals = {}
        for tracked in ranks:
            if tracked.buffered and (offset := self._offset_if_due(tracked, now_ns)) is not None:
                self.held_events -= tracked.held_events
                arrivals[tracked.source.rank] = [BatchReceived(batch, *offset) for batch in tracked.release()]
        return arrivals

    def _offset_if_due(self, tracked: TrackedRank, now_ns: int) -> tuple[int, int] | None:
        """Without the batches that follow it, an old batch would look like a wait that never ended."""
        if (tracked.is_behind or self.awaits_ranks) and len(tracked.buffered) < MAX_BUFFERED_BATCHES:
            return None
        return self.offset(tracked.source, now_ns)
