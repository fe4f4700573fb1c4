"""A run's ranks: who is heard, and who has gone.

One rank, as the hub hears it.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from collexport.hub.api import limits
from collexport.hub.jobs.local_ranks import LocalRank
from collexport.protocol.events import MILLISECOND_NS, SECOND_NS, Batch, Event, RankIdentity
from collexport.protocol.time_sampling import TAIL

MAX_UNPLACED_BATCHES = 16


@dataclass
class Member:
    source: RankIdentity
    heard_ns: int
    latest: Batch | None = None  # without its events
    # Batches that wait for the offset of their clock to be known, or for those after them. Each has
    # the number of events that we have cut from its front.
    unplaced: deque[tuple[Batch, int]] = field(default_factory=lambda: deque(maxlen=MAX_UNPLACED_BATCHES))
    local: LocalRank | None = None
    is_behind: bool = False  # its latest batch was old when it was sent, so its present is still to come
    connection: object = None  # None behind a proxy, where it has a lifeline instead
    closed_ns: int | None = None  # when either closed
    has_left: bool = False  # by its own word
    is_gone: bool = False  # as the analysis has been told
    _lost: int = 0  # events that it has sent and the analysis has not had; they count as dropped
    _second: int = 0
    _batches: int = 0  # in that second

    @property
    def is_watched(self) -> bool:
        """Whether we learn of its end from its process, and need not guess from its connection."""
        return self.local is not None and self.local.pidfd is not None

    @property
    def is_present(self) -> bool:
        return not (self.has_left or self.is_gone)

    @property
    def held_events(self) -> int:
        return sum(len(batch.columns[0]) for batch, _ in self.unplaced)

    def count_batch(self, now_ns: int) -> None:
        """Raises Refused if there are too many."""
        second = now_ns // SECOND_NS
        self._second, self._batches = second, self._batches + 1 if second == self._second else 1
        limits.BATCH_RATE.check(self._batches)

    def note(self, batch: Batch, keeps_all: bool) -> int:
        """The last events are kept anyway: they say where the rank is. Returns how many are not."""
        self.latest = replace(batch, position=batch.end_position, columns=[()])
        if cut := 0 if keeps_all else max(0, len(batch.columns[0]) - TAIL):
            batch = replace(batch, position=batch.position + cut, columns=[c[cut:] for c in batch.columns])
        self.unplaced.append((batch, cut))
        return cut

    def release(self) -> Iterator[Batch]:
        while self.unplaced:
            batch, cut = self.unplaced.popleft()
            if cut:
                self._lost += cut
                yield _without_events(batch, batch.position, batch.dropped + self._lost)
            yield replace(batch, dropped=batch.dropped + self._lost) if self._lost else batch

    def give_up(self, released: Batch) -> Batch:
        """What the analysis is told in the place of a batch that it could not take."""
        self._lost += (count := max(1, len(released.columns[0])))  # even an empty one leaves a gap
        return _without_events(released, released.end_position, released.dropped + count)

    def unsent(self, now_ns: int) -> Batch | None:
        if self.local is None:
            return None
        same_ring = self.latest is not None and self.latest.source.origin == self.local.source.origin
        latest = self.latest if same_ring else None
        return self.local.unsent(latest, latest.end_position if latest else self.local.source.origin, now_ns)


def _without_events(batch: Batch, position: int, dropped: int) -> Batch:
    """As if the rank's own queue had been full, after which the analysis trusts no count of that rank's."""
    kept = ("job", "source", "until_ns", "gc_collections", "gc_pause_ns", "run_queue_ns")
    kept_too = ("expects_wait", "is_connecting", "farewell")
    fields = {name: getattr(batch, name) for name in (*kept, *kept_too)}
    return Batch(**fields, position=position, dropped=dropped, columns=[()] * len(Event._fields))


# By how much a rank's next batch is overdue when it counts as silent, and as no longer reporting.
SILENT_NS = 3 * SECOND_NS // 2
NOT_REPORTING_NS = 5 * SECOND_NS
# An event is stamped a moment before it is queued, so a batch can miss the last of its time.
IN_TRANSIT_NS = 20 * MILLISECOND_NS
# All lifelines break both when the job is killed and when the proxy is. A proxy gets this long to return.
PROXY_RESTART_NS = 15 * SECOND_NS


class Gone(NamedTuple):
    member: Member
    time_ns: int
    exit_code: int | None


class Roster(dict[int, Member]):
    """By rank."""

    def __init__(self, interval_ns: int) -> None:
        """`interval_ns` is the time between two batches of a rank."""
        self._interval_ns = interval_ns
        self._cut_off_ns = 0

    @property
    def have_all_gone(self) -> bool:
        return not any(member.is_present and member.closed_ns is None for member in self.values())

    def enter(self, source: RankIdentity, now_ns: int) -> Member:
        return self.get(source.rank) or self.setdefault(source.rank, Member(source, now_ns))

    def knows(self, source: RankIdentity) -> bool:
        return source.rank in self and self[source.rank].source.member == source.member

    def on(self, connection: object) -> list[Member]:
        return [] if connection is None else [m for m in self.values() if m.connection == connection]

    def heard_within(self, limit_ns: int, now_ns: int) -> list[int]:
        since_ns = now_ns - limit_ns - self._interval_ns
        return [rank for rank, m in self.items() if m.is_present and m.latest and m.heard_ns >= since_ns]

    def reporting(self, now_ns: int) -> int:
        return sum(not self[rank].is_behind for rank in self.heard_within(NOT_REPORTING_NS, now_ns))

    def note_cut_off(self, now_ns: int) -> None:
        """Ranks cannot get through just now, so one that has closed its connection may well be alive."""
        self._cut_off_ns = now_ns

    def look_for_exits(self, now_ns: int, followed_ns: int) -> tuple[list[Gone], bool]:
        """Those that have newly gone, and False while a closed connection may be only a reconnection.

        `followed_ns` is when `collexport run` last came through.
        """
        gone, sure = [], True
        if self._may_have_lost_their_proxy(now_ns, followed_ns):
            self.note_cut_off(now_ns)
        for member in self.values():
            if member.is_gone:
                continue
            if member.local is not None and member.local.gone_ns is not None:
                gone.append(Gone(member, member.local.gone_ns, member.local.exit_code))
            elif member.closed_ns is not None and not (member.is_watched or member.has_left):
                if now_ns - max(member.closed_ns, self._cut_off_ns) > SILENT_NS + self._interval_ns:
                    gone.append(Gone(member, member.closed_ns, None))
                else:
                    sure = False
        return gone, sure

    def _may_have_lost_their_proxy(self, now_ns: int, followed_ns: int) -> bool:
        if not all(m.connection is None and m.closed_ns and m.is_present for m in self.values()):
            return False
        cut_ns = max((member.closed_ns or 0 for member in self.values()), default=0)
        return followed_ns < cut_ns + IN_TRANSIT_NS and now_ns - cut_ns < PROXY_RESTART_NS
