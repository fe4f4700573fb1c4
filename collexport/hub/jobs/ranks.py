"""Tracks which ranks of a run are reporting, which are silent, and which have exited."""

from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from collexport.hub.api import limits
from collexport.protocol.events import (
    CAPTURED_FIELDS,
    EXPECT,
    GENERATIONS,
    MILLISECOND_NS,
    SECOND_NS,
    UNEXPECT,
    Batch,
    Event,
    RankIdentity,
)
from collexport.protocol.wire import Observation

MAX_BUFFERED_BATCHES = 16
# A batch for which there is no room keeps this many events, which show where the rank is.
TAIL = 64
# A rank counts as silent, and then as not reporting, when its next batch is overdue by this much.
SILENT_NS = 3 * SECOND_NS // 2
NOT_REPORTING_NS = 5 * SECOND_NS
# An event is stamped a moment before it is queued, so a batch can miss the events just before its end.
IN_TRANSIT_NS = 20 * MILLISECOND_NS
# After the first rank has gone, the verdict waits this long for a word from the other nodes.
OTHER_NODES_NS = 2 * SECOND_NS
IN_PROCESS = "the hub's own agent"  # stands for a connection
_OBSERVED_FIELDS = (
    *("position", "groups", "descriptions", "dropped", "farewell"),
    *("gpu_reading", "host_reading", "thread_dump"),
)


class DetectedExit(NamedTuple):
    time_ns: int
    exit_code: int | None
    got_sigterm: bool | None


@dataclass
class TrackedRank:
    source: RankIdentity
    last_seen_ns: int
    latest: Batch | None = None  # without its events
    # These batches wait for their clock offset or for later batches. Each comes with the number of events
    # that were dropped from its front.
    buffered: deque[tuple[Batch, int]] = field(default_factory=lambda: deque(maxlen=MAX_BUFFERED_BATCHES))
    agent: str = ""
    posts_batches: bool = (
        False  # its agent sends them to the hub, which is not so if it was heard through a shard
    )
    observed: tuple[Batch, int] | None = None  # what its agent has read since the last tick, and its offset
    observed_ns: int = 0
    is_computing: bool = False  # at that time
    exit: DetectedExit | None = None  # as its agent has seen it
    failed_ns: int | None = None  # when the hub learnt that it has failed or been stopped
    is_behind: bool = False  # its latest batch was already old when it was sent, so more will follow
    connection: object = None  # None behind a proxy, where its agent has a liveness request instead
    closed_ns: int | None = None  # when the connection or the liveness request closed
    has_sigterm_notice: bool = False
    has_left: bool = False  # it has sent its ExitInfo
    is_gone: bool = False  # the analysis has had its ProcessExited
    _lost: int = 0  # events that it sent but that never reached the analysis; they count as dropped
    _second: int = 0
    _batches: int = 0  # how many arrived within `_second`

    @property
    def is_local(self) -> bool:
        return self.connection == IN_PROCESS

    @property
    def heard_of_ns(self) -> int:
        return max(self.last_seen_ns, self.observed_ns)

    @property
    def is_present(self) -> bool:
        return not (self.has_left or self.is_gone)

    @property
    def is_judged_by_connection(self) -> bool:
        """After a farewell, a closed connection tells nothing new, unless SIGTERM has closed it."""
        return self.has_sigterm_notice or not self.has_left

    @property
    def keeps_reporting(self) -> bool:
        """It has left, but its process still runs, and may yet hang or fail."""
        return not self.is_gone and self.latest is not None and self.latest.keeps_reporting

    @property
    def got_sigterm(self) -> bool | None:
        """Only an agent that has seen the exit can say that no SIGTERM came."""
        return self.has_sigterm_notice or (self.latest and self.latest.got_sigterm) or None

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
        self.latest = replace(batch, position=batch.end_position, columns=[()], places=None)
        if cut := 0 if keeps_all or batch.is_abridged else max(0, len(batch.columns[0]) - TAIL):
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

    def observe(self, seen: Observation, unsent: Batch, offset_ns: int, now_ns: int) -> None:
        self.observed, self.observed_ns, self.is_computing = (unsent, offset_ns), now_ns, seen.is_computing
        self.has_sigterm_notice |= seen.got_sigterm
        if seen.gone_ns is not None:
            got_sigterm = self.has_sigterm_notice or (self.latest.got_sigterm if self.latest else None)
            self.exit = DetectedExit(seen.gone_ns + offset_ns, seen.exit_code, got_sigterm)
            self.is_behind = False
            self.failed_ns = self.failed_ns or (None if seen.exit_code == 0 else now_ns)

    def take_unsent(self) -> tuple[Batch, int] | None:
        """Return what the agent has read as the batch that would follow the latest, and its offset."""
        if self.observed is None:
            return None
        (read, offset_ns), self.observed = self.observed, None
        if self.latest is None or self.latest.source.origin != read.source.origin:
            return read, offset_ns
        if read.until_ns < self.latest.until_ns:
            return None
        phases, latest = read.columns[0], self.latest
        marks = [phase for phase in phases if phase in (EXPECT, UNEXPECT)]
        counts = [array("q", [count]) * len(phases) for count in latest.gc_collections[: len(GENERATIONS)]]
        fields = {name: getattr(read, name) for name in _OBSERVED_FIELDS}
        return replace(
            latest.without_events(read.until_ns),
            **fields,
            columns=[*read.columns[:CAPTURED_FIELDS], *counts],
            expects_wait=marks[-1] == EXPECT if marks else latest.expects_wait,
            is_connecting=latest.is_connecting and not len(phases),
        ), offset_ns


def _without_events(batch: Batch, position: int, dropped: int) -> Batch:
    """Mimic an overflow of the rank's queue, after which the analysis distrusts that rank's counts."""
    kept = ("job", "source", "until_ns", "gc_collections", "gc_pause_ns", "run_queue_ns", "cpu_ns")
    status = ("expects_wait", "is_connecting", "joining", "farewell", "keeps_reporting")
    fields = {name: getattr(batch, name) for name in (*kept, *status)}
    return Batch(**fields, position=position, dropped=dropped, columns=[()] * len(Event._fields))


class RankTracker(dict[int, TrackedRank]):
    """Holds the state of each tracked rank. `interval_ns` is the time between two batches of a rank."""

    def __init__(self, interval_ns: int) -> None:
        self.interval_ns = interval_ns
        self.members: dict[int, RankIdentity] = {}  # all that have been heard, as they were at first
        self.connections: set[object] = set()  # the open ones that have brought batches
        self._cut_off_ns = 0

    @property
    def have_all_gone(self) -> bool:
        is_any_there = (m.is_present and m.closed_ns is None and m.exit is None for m in list(self.values()))
        return len(self) >= len(self.members) and not any(is_any_there)

    @property
    def first_failure_ns(self) -> int | None:
        return min((tracked.failed_ns for tracked in self.values() if tracked.failed_ns), default=None)

    def get_or_add(self, source: RankIdentity, now_ns: int) -> TrackedRank:
        return self.get(source.rank) or self.setdefault(source.rank, TrackedRank(source, now_ns))

    def contains(self, source: RankIdentity) -> bool:
        return source.rank in self.members and self.members[source.rank].member == source.member

    def on_connection(self, connection: object) -> list[TrackedRank]:
        return (
            [m for m in self.values() if m.connection == connection] if connection in self.connections else []
        )

    def seen_within(self, limit_ns: int, now_ns: int) -> list[int]:
        since_ns = now_ns - limit_ns - self.interval_ns
        return [rank for rank, m in self.items() if m.is_present and m.latest and m.last_seen_ns >= since_ns]

    def silent(self, now_ns: int) -> list[int]:
        """A rank that has left gets longer, since it sends nothing while Python shuts down."""
        seen = set(self.seen_within(SILENT_NS, now_ns))
        since_ns = now_ns - NOT_REPORTING_NS - self.interval_ns
        return [
            rank
            for rank, m in self.items()
            if (rank not in seen if m.is_present else m.keeps_reporting and m.last_seen_ns < since_ns)
        ]

    def computing(self, silent: list[int], now_ns: int) -> list[int]:
        """Return those that are seen to compute. A thread that keeps the GIL silences a rank that works."""
        since_ns = now_ns - SILENT_NS - self.interval_ns
        return [
            rank for rank in sorted(silent) if self[rank].is_computing and self[rank].observed_ns > since_ns
        ]

    def is_any_exiting(self, now_ns: int) -> bool:
        silent = set(self.silent(now_ns))
        return any(tracked.keeps_reporting and rank not in silent for rank, tracked in self.items())

    def reporting_ranks(self, now_ns: int) -> list[int]:
        return [rank for rank in self.seen_within(NOT_REPORTING_NS, now_ns) if not self[rank].is_behind]

    def note_cut_off(self, now_ns: int) -> None:
        """Ranks cannot get through just now, so one that has closed its connection may well be alive."""
        self._cut_off_ns = now_ns

    def note_liveness(self, agent: str, closed_ns: int | None) -> None:
        for tracked in self.values():
            if tracked.agent == agent:
                tracked.closed_ns = closed_ns

    def look_for_exits(self, now_ns: int, followed_ns: int) -> tuple[dict[int, DetectedExit], bool]:
        """Return the new exits, and False while more may be under way, or a node may still reconnect.

        `followed_ns` is when `collexport run` last reached the hub, which shows that a proxy was up.
        """
        gone, exits_known = {}, not self._awaits_other_nodes(now_ns)
        heard_ns = max(followed_ns, self._proxy_heard_ns(now_ns))
        for rank, tracked in self.items():
            if tracked.is_gone:
                continue
            if tracked.exit is not None:
                gone[rank] = tracked.exit
            elif tracked.closed_ns and tracked.is_judged_by_connection:
                if tracked.connection is None and heard_ns <= tracked.closed_ns + IN_TRANSIT_NS:
                    self.note_cut_off(now_ns)
                if now_ns - max(tracked.closed_ns, self._cut_off_ns) > SILENT_NS + self.interval_ns:
                    gone[rank] = DetectedExit(tracked.closed_ns, None, tracked.got_sigterm)
                else:
                    exits_known = False
        return gone, exits_known

    def _awaits_other_nodes(self, now_ns: int) -> bool:
        """The ranks that fail because of a death can be heard before the agent that has seen it."""
        if (first_ns := self.first_failure_ns) is None or now_ns - first_ns > OTHER_NODES_NS:
            return False
        return any(m.is_present and not m.is_local and m.heard_of_ns < first_ns for m in self.values())

    def _proxy_heard_ns(self, now_ns: int) -> int:
        """All liveness requests break whether the job or the proxy is killed. Only a later word tells which.

        A peer's last batch counts even if it has overtaken the break, since a death makes peers fail at once.
        """
        if any(tracked.has_sigterm_notice for tracked in self.values()):
            return now_ns
        proxied = (m for m in self.values() if m.connection is None)
        words_ns = (m.last_seen_ns + SILENT_NS * (m.has_left and not m.keeps_reporting) for m in proxied)
        return max(words_ns, default=0)
