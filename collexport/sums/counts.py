"""Counts calls, bytes and durations. The hub does so for a small job, and the agents for any other."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from collexport.protocol.events import END, FAILED, INEXACT, REPLAY, SECOND_NS, START, UNTIMED, Operation
from collexport.sums import tables
from collexport.sums.tables import EventBlock, Numbers

DURATION_BOUNDS_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
BUCKETS = len(DURATION_BOUNDS_SECONDS) + 1
OTHER_GROUP = "other"
MAX_LABELS = 256

# These are the rows of a table of ranks. The first few say what is new since the rank's previous column.
RANK, CALLS, EVENTS, IN_CALLS_NS, WAITED_NS = range(5)
NEW = slice(CALLS, WAITED_NS + 1)
# These are running totals.
DROPPED, CPU_NS = range(5, 7)
GC_COLLECTIONS, GC_PAUSE_NS = slice(7, 10), slice(10, 13)
TOTALS = slice(DROPPED, COUNTED := 13)
# Only agents fill in the rest. The times say when the rank last sent a batch, had an event, was seen to work,
# and made a call whose fingerprint is lost. Ranks that stand still at the same place have the same PLACE.
HEARD_NS, MOVED_NS, WORKED_NS, UNCHECKED_NS, PLACE, IS_WAITING, HAS_LEFT = range(COUNTED, ROWS := COUNTED + 7)
TIMES = slice(HEARD_NS, PLACE)

_BOUNDS_NS = np.array([int(seconds * SECOND_NS) for seconds in DURATION_BOUNDS_SECONDS])
_OPERATIONS, _NEW_GROUP = len(Operation), int(Operation.NEW_GROUP)
_KEY, _START_NS, _KIND = range(3)  # the rows of the open calls


class TrafficSums(NamedTuple):
    """The calls of one operation on groups with one label."""

    operation: int
    label: str
    nbytes: int
    duration_ns: int
    buckets: list[int]


def added_up(traffic: Iterable[TrafficSums]) -> list[TrafficSums]:
    """Returns one entry for each operation and label."""
    alike = defaultdict(list)
    for operation, label, nbytes, duration_ns, buckets in traffic:
        alike[operation, label].append((nbytes, duration_ns, *buckets))
    totals = {kind: [sum(column) for column in zip(*rows, strict=True)] for kind, rows in alike.items()}
    return [TrafficSums(*kind, nbytes, ns, buckets) for kind, (nbytes, ns, *buckets) in totals.items()]


def rank_table(batches: Mapping[int, Mapping[str, Any]]) -> Numbers:
    """Takes the fields of each rank's latest batch. Returns the ranks in order, with their running totals."""
    table = np.zeros((ROWS, len(batches)), np.int64)
    for place, (rank, own) in enumerate(sorted(batches.items())):
        totals = own["dropped"], own["cpu_ns"], *own["gc_collections"][:3], *own["gc_pause_ns"][:3]
        table[RANK, place], table[TOTALS, place] = rank, totals
    return table


def add_to(ranks: Numbers, row: int, whose: Numbers, amounts: Numbers | int) -> None:
    np.add.at(ranks[row], ranks[RANK].searchsorted(whose), amounts)


class CallCounter:
    """Remembers the calls that are still open, since a call may end in a later batch."""

    def __init__(self) -> None:
        self._open = np.zeros((3, 0), np.int64)
        self._labels = {OTHER_GROUP: 0}
        self._most_ranks = 0

    def count(self, blocks: Sequence[EventBlock], events: Numbers, ranks: Numbers) -> list[TrafficSums]:
        """`events` are those of the blocks. Adds each rank's part to its column in `ranks`."""
        known = {(b.rank, group[0]): [self._number(group[2])] for b in blocks for group in b.groups}
        (labels,) = tables.look_up(events, tables.GROUP, known, -1)
        phases, flags, operations = events[tables.PHASE], events[tables.FLAGS], events[tables.OPERATION]
        is_start = (phases == START) & (labels >= 0) & (operations != _NEW_GROUP)
        calls = np.array(
            [tables.on_rank(events, tables.CALL), events[tables.TIME], labels * _OPERATIONS + operations]
        )
        begun = tables.joined([self._open, calls[:, is_start & (flags & (INEXACT | REPLAY) == 0)]])
        order, ends = begun[_KEY].argsort(), np.flatnonzero(phases == END)
        places, is_found = tables.find(begun[_KEY, order], calls[_KEY, ends])
        places, ends = order[places], ends[is_found]
        self._most_ranks = max(self._most_ranks, ranks.shape[1])
        self._open = np.delete(begun, places, axis=1)[:, -tables.MAX_OPEN_CALLS * self._most_ranks :]

        is_timed = flags[ends] & (UNTIMED | FAILED) == 0
        ended, ends = begun[:, places[is_timed]], ends[is_timed]
        durations_ns = np.maximum(0, calls[_START_NS, ends] - ended[_START_NS])
        add_to(ranks, CALLS, events[tables.RANK, is_start], 1)
        add_to(ranks, IN_CALLS_NS, events[tables.RANK, ends], durations_ns)
        kinds, nbytes, names = calls[_KIND, is_start], events[tables.NBYTES, is_start], list(self._labels)
        traffic = []
        for kind in sorted({*kinds.tolist(), *ended[_KIND].tolist()}):
            label, operation = divmod(kind, _OPERATIONS)
            own_ns = durations_ns[ended[_KIND] == kind]
            buckets = np.bincount(_BOUNDS_NS.searchsorted(own_ns), minlength=BUCKETS).tolist()
            sums = int(nbytes[kinds == kind].sum()), int(own_ns.sum())
            traffic.append(TrafficSums(operation, names[label], *sums, buckets))
        return traffic

    def _number(self, label: str) -> int:
        if len(self._labels) < MAX_LABELS:
            self._labels.setdefault(label, len(self._labels))
        return self._labels.get(label, 0)
