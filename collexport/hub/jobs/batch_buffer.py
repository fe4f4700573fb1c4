"""Holds a run's batches until they can be put on the hub's clock, and in their rank's present."""

from collections import defaultdict
from collections.abc import Iterable

from collexport.analysis.clock_sync import ClockOffset
from collexport.analysis.inputs import BatchReceived
from collexport.hub.jobs.ranks import MAX_UNPLACED_BATCHES, Member
from collexport.protocol.events import Batch, RankIdentity
from collexport.protocol.wire import Request, clock_id


class Placing:
    def __init__(self, now_ns: int, is_reassembling: bool) -> None:
        self.is_reassembling = is_reassembling  # the ranks are coming back to a restarted hub
        self.held_events = 0
        self._began_ns = now_ns
        self._clocks: defaultdict[str, ClockOffset] = defaultdict(ClockOffset)
        self._own_clock = clock_id()

    def has_our_clock(self, source: RankIdentity) -> bool:
        return source.clock == self._own_clock

    def offset(self, source: RankIdentity, now_ns: int) -> tuple[int, int] | None:
        """And its uncertainty."""
        return (0, 0) if self.has_our_clock(source) else self._clocks[source.clock].estimate(now_ns)

    def note_round_trip(self, member: Member, request: Request, now_ns: int) -> None:
        clock = self._clocks[member.source.clock]
        clock.request(request.sent_ns, now_ns)
        # Not the echo of a hub before us, which may have had another clock.
        if request.echo is not None and self._began_ns <= request.echo[0] <= now_ns:
            clock.reply(*request.echo)

    def hold(self, member: Member, batch: Batch, has_room: bool, now_ns: int) -> int:
        """One that can go on at once needs no room. Returns how many events are left out."""
        before = member.held_events
        cut = member.note(batch, keeps_all=has_room or self._offset_if_due(member, now_ns) is not None)
        self.held_events += member.held_events - before
        return cut

    def release(self, members: Iterable[Member], now_ns: int) -> dict[int, list[BatchReceived]]:
        """By rank."""
        arrivals = {}
        for member in members:
            if member.unplaced and (offset := self._offset_if_due(member, now_ns)) is not None:
                self.held_events -= member.held_events
                arrivals[member.source.rank] = [BatchReceived(batch, *offset) for batch in member.release()]
        return arrivals

    def _offset_if_due(self, member: Member, now_ns: int) -> tuple[int, int] | None:
        """A rank's past, told without its present, would look like a wait that never ended."""
        if (member.is_behind or self.is_reassembling) and len(member.unplaced) < MAX_UNPLACED_BATCHES:
            return None
        return self.offset(member.source, now_ns)
