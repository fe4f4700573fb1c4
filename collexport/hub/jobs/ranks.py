"""Tracks which ranks of a run are reporting, which are silent, and which have exited."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from collexport.hub.api import limits
from collexport.hub.jobs.local_ranks import LocalRank
from collexport.protocol.events import MILLISECOND_NS, SECOND_NS, Batch, Event, RankIdentity
from collexport.protocol.time_sampling import TAIL

MAX_BUFFERED_BATCHES = 16
# A rank counts as silent, and then as not reporting, when its next batch is overdue by this much.
SILENT_NS = 3 * SECOND_NS // 2
NOT_REPORTING_NS = 5 * SECOND_NS
# An event is stamped a moment before it is queued, so a batch can miss the events just before its end.
IN_TRANSIT_NS = 20 * MILLISECOND_NS


@dataclass
class TrackedRank:
    source: RankIdentity
    last_seen_ns: int
    latest: Batch | None = None  # without its events
    # These batches wait for their clock offset or for later batches. Each comes with the number of events
    # that were dropped from its front.
    buffered: deque[tuple[Batch, int]] = field(default_factory=lambda: deque(maxlen=MAX_BUFFERED_BATCHES))
    local: LocalRank | None = None
    is_behind: bool = False  # its latest batch was already old when it was sent, so more will follow
    connection: object = None  # None behind a proxy, where it has a liveness request instead
    client: object = None  # the address that its latest batch came from, which may be a proxy's
    closed_ns: int | None = None  # when the connection or the liveness request closed
    has_sigterm_notice: bool = False
    has_left: bool = False  # it has sent its ExitInfo
    is_gone: bool = False  # the analysis has had its ProcessExited
    _lost: int = 0  # events that it sent but that never reached the analysis; they count as dropped
    _second: int = 0
    _batches: int = 0  # how many arrived within `_second`

    @property
    def has_pidfd(self) -> bool:
        """The hub sees the rank's process exit, and need not infer that from a closed connection."""
        return self.local is not None and self.local.pidfd is not None

    @property
    def is_present(self) -> bool:
        return not (self.has_left or self.is_gone)

    @property
    def is_judged_by_connection(self) -> bool:
        """After a farewell, a closed connection tells nothing new, unless SIGTERM has closed it."""
        return not self.has_pidfd and (self.has_sigterm_notice or not self.has_left)

    @property
    def keeps_reporting(self) -> bool:
        """It has left, but its process still runs, and may yet hang or fail."""
        return not self.is_gone and self.latest is not None and self.latest.keeps_reporting

    @property
    def got_sigterm(self) -> bool | None:
        """A proxy may drop the notice, so behind one its absence proves nothing."""
        told = self.latest.got_sigterm if self.latest else None
        return self.has_sigterm_notice or told or (None if self.connection is None else told)

    @property
    def held_events(self) -> int:
        return sum(len(batch.columns[0]) for batch, _ in self.buffered)

    def count_batch(self, now_ns: int) -> None:
        """Raise Refused if the rank sends too many batches a second."""
        second = now_ns // SECOND_NS
        self._second, self._batches = second, self._batches + 1 if second == self._second else 1
        limits.BATCH_RATE.check(self._batches)

    def add_batch(self, batch: Batch, keeps_all: bool) -> int:
        """Buffer a batch, and return how many events were dropped. The last stay, to locate a hang."""
        self.latest = replace(batch, position=batch.end_position, columns=[()])
        if cut := 0 if keeps_all else max(0, len(batch.columns[0]) - TAIL):
            batch = replace(batch, position=batch.position + cut, columns=[c[cut:] for c in batch.columns])
        self.buffered.append((batch, cut))
        return cut

    def release(self) -> Iterator[Batch]:
        while self.buffered:
            batch, cut = self.buffered.popleft()
            if cut:
                self._lost += cut
                yield _without_events(batch, batch.position, batch.dropped + self._lost)
            yield replace(batch, dropped=batch.dropped + self._lost) if self._lost else batch

    def as_dropped(self, released: Batch) -> Batch:
        """Return the empty batch that replaces one on which the analysis has failed."""
        self._lost += (count := max(1, len(released.columns[0])))  # Even an empty batch leaves a gap.
        return _without_events(released, released.end_position, released.dropped + count)

    def unsent(self, now_ns: int) -> Batch | None:
        if self.local is None:
            return None
        same_ring = self.latest is not None and self.latest.source.origin == self.local.source.origin
        latest = self.latest if same_ring else None
        return self.local.unsent(latest, latest.end_position if latest else self.local.source.origin, now_ns)


def _without_events(batch: Batch, position: int, dropped: int) -> Batch:
    """Mimic an overflow of the rank's queue, after which the analysis distrusts that rank's counts."""
    kept = ("job", "source", "until_ns", "gc_collections", "gc_pause_ns", "run_queue_ns", "cpu_ns")
    status = ("expects_wait", "is_connecting", "joining", "farewell", "keeps_reporting")
    fields = {name: getattr(batch, name) for name in (*kept, *status)}
    return Batch(**fields, position=position, dropped=dropped, columns=[()] * len(Event._fields))


class DetectedExit(NamedTuple):
    tracked: TrackedRank
    time_ns: int
    exit_code: int | None
    got_sigterm: bool | None


class RankTracker(dict[int, TrackedRank]):
    """Maps each rank's number to its state. `interval_ns` is the time between two batches of a rank."""

    def __init__(self, interval_ns: int) -> None:
        self._interval_ns = interval_ns
        self._cut_off_ns = 0

    @property
    def have_all_gone(self) -> bool:
        return not any(tracked.is_present and tracked.closed_ns is None for tracked in self.values())

    def get_or_add(self, source: RankIdentity, now_ns: int) -> TrackedRank:
        return self.get(source.rank) or self.setdefault(source.rank, TrackedRank(source, now_ns))

    def contains(self, source: RankIdentity) -> bool:
        return source.rank in self and self[source.rank].source.member == source.member

    def on_connection(self, connection: object) -> list[TrackedRank]:
        return [] if connection is None else [m for m in self.values() if m.connection == connection]

    def seen_within(self, limit_ns: int, now_ns: int) -> list[int]:
        since_ns = now_ns - limit_ns - self._interval_ns
        return [rank for rank, m in self.items() if m.is_present and m.latest and m.last_seen_ns >= since_ns]

    def silent(self, now_ns: int) -> list[int]:
        """A rank that has left gets longer, since it sends nothing while Python shuts down."""
        seen = set(self.seen_within(SILENT_NS, now_ns))
        since_ns = now_ns - NOT_REPORTING_NS - self._interval_ns
        return [
            rank
            for rank, m in self.items()
            if (rank not in seen if m.is_present else m.keeps_reporting and m.last_seen_ns < since_ns)
        ]

    def computing(self, silent: list[int], now_ns: int) -> list[int]:
        """Return those that are seen to compute. A thread that keeps the GIL silences a rank that works."""
        busy = {rank for rank, m in self.items() if m.is_present and m.local and m.local.has_computed(now_ns)}
        return sorted(busy.intersection(silent))

    def is_any_exiting(self, now_ns: int) -> bool:
        silent = set(self.silent(now_ns))
        return any(tracked.keeps_reporting and rank not in silent for rank, tracked in self.items())

    def reporting(self, now_ns: int) -> int:
        return sum(not self[rank].is_behind for rank in self.seen_within(NOT_REPORTING_NS, now_ns))

    def note_cut_off(self, now_ns: int) -> None:
        """Ranks cannot get through just now, so one that has closed its connection may well be alive."""
        self._cut_off_ns = now_ns

    def look_for_exits(self, now_ns: int, followed_ns: int) -> tuple[list[DetectedExit], bool]:
        """Return the new exits, and False while a closed connection may still be a reconnection.

        `followed_ns` is when `collexport run` last reached the hub, which shows that a proxy was up.
        """
        gone, exits_known = [], True
        heard_ns = max(followed_ns, self._proxy_heard_ns(now_ns))
        for tracked in self.values():
            if tracked.is_gone:
                continue
            if (local := tracked.local) and local.gone_ns is not None:
                ended = DetectedExit(tracked, local.gone_ns, local.exit_code, tracked.got_sigterm)
                # Its exit code or its notice of SIGTERM may still be unread.
                is_sure = local.exit_code is not None or now_ns - local.gone_ns > IN_TRANSIT_NS
            elif tracked.closed_ns and tracked.is_judged_by_connection:
                ended = DetectedExit(tracked, tracked.closed_ns, None, tracked.got_sigterm)
                if tracked.connection is None and heard_ns <= tracked.closed_ns + IN_TRANSIT_NS:
                    self.note_cut_off(now_ns)
                is_sure = now_ns - max(tracked.closed_ns, self._cut_off_ns) > SILENT_NS + self._interval_ns
            else:
                continue
            gone += [ended] * is_sure
            exits_known &= is_sure
        return gone, exits_known

    def _proxy_heard_ns(self, now_ns: int) -> int:
        """All liveness requests break whether the job or the proxy is killed. Only a later word tells which.

        A peer's last batch counts even if it has overtaken the break, since a death makes peers fail at once.
        """
        if any(tracked.has_sigterm_notice for tracked in self.values()):
            return now_ns
        proxied = (m for m in self.values() if m.connection is None)
        words_ns = (m.last_seen_ns + SILENT_NS * (m.has_left and not m.keeps_reporting) for m in proxied)
        return max(words_ns, default=0)
