"""Counts each rank's calls, and the bytes and durations of each operation. The counts only grow."""

import operator
from bisect import bisect_left
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from functools import cached_property

from collexport.analysis import bounded
from collexport.analysis.inputs import BatchSummary
from collexport.protocol import events
from collexport.protocol.events import SECOND_NS, Batch, Operation
from collexport.report import RankInfo

DURATION_BOUNDS_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
MAX_GROUP_LABELS = 32
OTHER_GROUP = "other"
# A rank's oldest open call is forgotten beyond this many, and its duration is not counted.
MAX_OPEN_CALLS = 1024
_NEW_GROUP = int(Operation.NEW_GROUP)


@dataclass
class Durations:
    """A histogram with the bounds `DURATION_BOUNDS_SECONDS`."""

    duration_ns: int = 0
    buckets: list[int] = field(default_factory=lambda: [0] * (len(DURATION_BOUNDS_SECONDS) + 1))

    def add_duration(self, duration_ns: int, count: int = 1) -> None:
        self.duration_ns += count * duration_ns
        self.buckets[bisect_left(DURATION_BOUNDS_SECONDS, duration_ns / SECOND_NS)] += count


@dataclass
class Traffic(Durations):
    """The calls of one operation on groups with one label, over all ranks."""

    nbytes: int = 0

    def add(self, nbytes: int, duration_ns: int, buckets: list[int]) -> None:
        self.nbytes += nbytes
        self.duration_ns += duration_ns
        self.buckets = list(map(operator.add, self.buckets, buckets))


@dataclass
class RankCounters:
    """What one rank has reported. Its latest batch has its dropped events and its GC counts."""

    latest: Batch
    calls: int = 0
    next_position: int = 0
    labels: OrderedDict[int, str] = field(default_factory=OrderedDict)  # by the group's index on the rank
    open_calls: OrderedDict[int, tuple[Traffic, int]] = field(default_factory=OrderedDict)  # with the start

    @cached_property
    def info(self) -> RankInfo:
        source, device = self.latest.source, self.latest.device
        return RankInfo(
            rank=source.rank,
            node=source.node,
            host=source.host,
            pid=source.pid,
            collectives=self.calls,
            dropped=self.latest.dropped,
            capture=source.capture,
            timing="device" if device and not device.problem else "host",
        )


class Counters:
    """The running totals of a job, from which the metrics and the report's list of ranks are made."""

    def __init__(self) -> None:
        self.ranks: dict[int, RankCounters] = {}
        self.traffic: dict[tuple[int, str], Traffic] = {}  # by operation and group label
        self.probe_cpu_ns = Counter[str]()  # by the ranks' clock, which stands for their node
        self._labels = {"world", OTHER_GROUP}

    def add(self, batch: Batch, offset_ns: int) -> None:
        if (rank := self.ranks.get(batch.source.rank)) is None:
            rank = self.ranks[batch.source.rank] = RankCounters(batch)
            self.probe_cpu_ns[batch.source.clock] += batch.cpu_ns
        self.probe_cpu_ns[batch.source.clock] += max(0, batch.cpu_ns - rank.latest.cpu_ns)
        rank.latest = batch
        vars(rank).pop("info", None)
        for group in batch.groups:
            bounded.put(rank.labels, group.index_on_rank, self.label(group.label))
        if isinstance(batch, BatchSummary):
            for operation, label, calls, *sums in batch.traffic:
                rank.calls += calls
                self.traffic_of(operation, self.label(label)).add(*sums)
        else:
            self._count_events(rank, batch, offset_ns)
        rank.next_position = max(rank.next_position, batch.end_position)

    def label(self, wanted: str) -> str:
        """Returns the label under which a group is counted. There are few, since each makes new series."""
        if len(self._labels) < MAX_GROUP_LABELS:
            self._labels.add(wanted)
        return wanted if wanted in self._labels else OTHER_GROUP

    def traffic_of(self, operation: int, label: str) -> Traffic:
        key = (operation, label)
        return self.traffic.get(key) or self.traffic.setdefault(key, Traffic())

    def _count_events(self, rank: RankCounters, batch: Batch, offset_ns: int) -> None:
        for event in batch.events(since=rank.next_position):
            if event.phase == events.START and event.operation != _NEW_GROUP and event.group in rank.labels:
                rank.calls += 1
                traffic = self.traffic_of(event.operation, rank.labels[event.group])
                traffic.nbytes += event.nbytes
                if not event.flags & (events.INEXACT | events.REPLAY):
                    rank.open_calls[event.call] = traffic, event.time_ns + offset_ns
                    if len(rank.open_calls) > MAX_OPEN_CALLS:
                        rank.open_calls.popitem(last=False)
            elif event.phase == events.END and event.call in rank.open_calls:
                traffic, start_ns = rank.open_calls.pop(event.call)
                if not event.flags & (events.UNTIMED | events.FAILED):
                    traffic.add_duration(max(0, event.time_ns + offset_ns - start_ns))
