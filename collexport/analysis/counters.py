"""Holds each rank's totals, and the bytes and durations of each operation. The counts only grow."""

import operator
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from collexport.protocol.events import SECOND_NS, START, Batch, RankIdentity
from collexport.report import RankInfo
from collexport.sums import arrivals, collectives, counts, tables
from collexport.sums.arrivals import LastArrivals
from collexport.sums.counts import BUCKETS, DURATION_BOUNDS_SECONDS, OTHER_GROUP, CallCounter, TrafficSums
from collexport.sums.tables import EventBlock, Numbers
from collexport.sums.waits import WaitCounter

MAX_GROUP_LABELS = 32
# A rank's wait for a collective counts even if this many others have completed before we learn of it.
REMEMBERED_COLLECTIVES = 4096


@dataclass
class Durations:
    """A histogram with the bounds `DURATION_BOUNDS_SECONDS`."""

    duration_ns: int = 0
    buckets: list[int] = field(default_factory=lambda: [0] * BUCKETS)

    def add_duration(self, duration_ns: int, count: int = 1) -> None:
        self.duration_ns += count * duration_ns
        self.buckets[bisect_left(DURATION_BOUNDS_SECONDS, duration_ns / SECOND_NS)] += count


@dataclass
class Traffic(Durations):
    """The calls of one operation on groups with one label, over all ranks."""

    nbytes: int = 0


class GroupLabels:
    """Gives the label under which a group is counted. There are few, since each makes new series."""

    def __init__(self) -> None:
        self._labels = {"world", OTHER_GROUP}

    def __call__(self, wanted: str) -> str:
        if len(self._labels) < MAX_GROUP_LABELS:
            self._labels.add(wanted)
        return wanted if wanted in self._labels else OTHER_GROUP


class Counters:
    """The running totals of a job, from which the metrics and the report's list of ranks are made."""

    def __init__(self, world_size: int) -> None:
        self.sources: dict[int, RankIdentity] = {}  # of all ranks that have been heard
        self.totals = np.zeros((counts.COUNTED, world_size), np.int64)  # a column for each rank
        self.traffic: dict[tuple[int, str], Traffic] = {}  # by operation and group label
        self.device_timed: set[int] = set()
        self.capture_problems: dict[int, str] = {}
        self.versions: set[tuple[str, str | None]] = set()  # each with the model of the GPU
        self.label = GroupLabels()
        self._cpu_ns = np.zeros(world_size, np.int64)  # as last reported; each `enable()` begins at 0
        self._counter = CallCounter()
        self._waits = WaitCounter(world_size)
        self._incomplete, self._last_arrivals = arrivals.NONE, LastArrivals(REMEMBERED_COLLECTIVES)
        self._offsets_ns = np.zeros(world_size, np.int64)  # from each rank's clock to the common one
        self._positions: dict[int, int] = {}  # by rank, of its next event
        self._uncounted: list[EventBlock] = []
        self._latest: dict[int, Batch] = {}  # of the ranks in `_uncounted`

    def note_rank(self, batch: Batch) -> None:
        rank, device = batch.source.rank, batch.device
        self.sources[rank] = batch.source
        self.versions.add((batch.source.versions, device.name if device else None))
        (self.device_timed.add if device and not device.problem else self.device_timed.discard)(rank)
        if batch.capture_problem:
            self.capture_problems[rank] = batch.capture_problem
        else:
            self.capture_problems.pop(rank, None)

    def add(self, batch: Batch, offset_ns: int) -> None:
        """Takes a whole batch, for the next `count`. Of an abridged one, the agent has sent the sums."""
        rank = batch.source.rank
        position = max(batch.position, self._positions.get(rank, 0))
        if position < batch.end_position:
            columns = np.array(batch.columns, np.int64)[:, position - batch.position :]
            self._uncounted.append(EventBlock(rank, position, columns, batch.groups))
        self._positions[rank], self._latest[rank] = max(position, batch.end_position), batch
        self._offsets_ns[rank] = offset_ns

    def count(self, now_ns: int) -> None:
        """Counts many batches at once, since most of the cost is fixed."""
        if self._latest:
            blocks, latest, self._uncounted, self._latest = self._uncounted, self._latest, [], {}
            ranks = counts.rank_table({rank: vars(batch) for rank, batch in latest.items()})
            events = tables.events_of(blocks)
            self.add_sums(ranks, self._counter.count(blocks, events, ranks) if blocks else ())
            if blocks:
                self._count_waits(blocks, events, now_ns)

    def add_sums(self, ranks: Numbers, traffic: Iterable[TrafficSums]) -> None:
        """`ranks` must have at most one column for each rank."""
        whose, cpu_ns = ranks[counts.RANK], ranks[counts.CPU_NS]
        own = self.totals[:, whose]
        used_ns = own[counts.CPU_NS] + np.maximum(0, cpu_ns - self._cpu_ns[whose])
        own[counts.NEW] += ranks[counts.NEW]
        own[counts.TOTALS], own[counts.CPU_NS] = ranks[counts.TOTALS], used_ns
        self.totals[:, whose], self._cpu_ns[whose] = own, cpu_ns
        for operation, label, nbytes, duration_ns, buckets in traffic:
            key = operation, self.label(label)
            total = self.traffic.get(key) or self.traffic.setdefault(key, Traffic())
            total.nbytes, total.duration_ns = total.nbytes + nbytes, total.duration_ns + duration_ns
            total.buckets = list(map(operator.add, total.buckets, buckets))

    def rank_infos(self) -> tuple[RankInfo, ...]:
        calls, dropped = self.totals[counts.CALLS].tolist(), self.totals[counts.DROPPED].tolist()
        return tuple(
            RankInfo(
                rank=rank,
                node=source.node,
                host=source.host,
                pid=source.pid,
                collectives=calls[rank],
                dropped=dropped[rank],
                capture=source.capture,
                timing="device" if rank in self.device_timed else "host",
            )
            for rank in sorted(self.sources)
            for source in (self.sources[rank],)
        )

    def _count_waits(self, blocks: Sequence[EventBlock], events: Numbers, now_ns: int) -> None:
        events[tables.TIME] += self._offsets_ns[events[tables.RANK]]
        identity = collectives.identify(blocks, events, len(self._offsets_ns))
        self._waits.add(events, identity[0])
        is_start, since_ns = events[tables.PHASE] == START, now_ns - arrivals.LONGEST_WAIT_NS
        new = collectives.arrivals_of(events[:, is_start], identity[:, is_start])
        complete, rest = arrivals.split(arrivals.merged(tables.joined([self._incomplete, new])))
        self._incomplete = arrivals.recent(rest, since_ns)
        self._last_arrivals.add(complete, since_ns)
        np.add.at(self.totals[counts.WAITED_NS], *self._waits.take(self._last_arrivals, now_ns))
