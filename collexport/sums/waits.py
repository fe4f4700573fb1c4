"""Sums up how long each rank has waited for others: from the beginning of a wait to the last arrival."""

import numpy as np

from collexport.protocol.events import BLOCKING, MILLISECOND_NS, NO_BACKWARD, START, WAIT, Operation
from collexport.sums import arrivals, collectives, tables
from collexport.sums.arrivals import LastArrivals
from collexport.sums.tables import Numbers

MAX_WAITS = 2**17
# A GPU begins its waits for a batch of messages, or for the groups of a graph, within this time.
TOGETHER_NS = MILLISECOND_NS
# These are the rows of a wait. The first two are as in a table of arrivals.
_COLLECTIVE, _BEGIN_NS, _RANK, _WEIGHT, _BACKWARD, _IS_SEEN = range(_ROWS := 6)
_NEW_GROUP = int(Operation.NEW_GROUP)


class WaitCounter:
    """A wait counts once the last arrival at its collective is known. Time in two waits counts once."""

    def __init__(self, world_size: int) -> None:
        self._stride = collectives.message_stride(world_size)
        self._uncounted = np.zeros((_ROWS, 0), np.int64)
        # DDP waits after the last call of a backward pass, and only the next call shows which that was.
        self._latest = self._uncounted

    def add(self, events: Numbers, numbers: Numbers) -> None:
        """`numbers` are the collectives of the events."""
        phases, ranks, passes = events[tables.PHASE], events[tables.RANK], events[tables.BACKWARD]
        is_seen = (phases == WAIT) | ((phases == START) & (events[tables.FLAGS] & BLOCKING != 0))
        weights = np.where(collectives.is_message(events), self._stride, 1)
        new = np.array([numbers, events[tables.TIME], ranks, weights, passes, is_seen])
        is_call = (phases <= WAIT) & (events[tables.OPERATION] != _NEW_GROUP)
        calls = tables.joined([self._latest, new[:, is_call]])
        calls = calls[:, calls[_RANK].argsort(kind="stable")]
        has_next, passes = np.roll(calls[_RANK], -1) == calls[_RANK], calls[_BACKWARD]
        has_next[-1:] = False
        ends_pass = has_next & (passes != NO_BACKWARD) & (passes != np.roll(passes, -1))
        is_wait = (ends_pass | (calls[_IS_SEEN] > 0)) & (calls[_COLLECTIVE] != collectives.UNMATCHED)
        self._uncounted = tables.joined([self._uncounted, calls[:, is_wait]])
        self._latest = calls[:, ~has_next & (calls[_IS_SEEN] == 0)]

    def take(self, known: LastArrivals, now_ns: int) -> tuple[Numbers, Numbers]:
        """Returns the ranks and the lengths of the waits that are now known."""
        waits = self._uncounted
        last, is_known = known.of(waits[_COLLECTIVE])
        ends_ns = np.full_like(waits[_BEGIN_NS], np.iinfo(np.int64).min)
        ends_ns[is_known] = last[arrivals.LAST_NS]
        # Of waits that began together, the known ones come first, so that they also shorten the others.
        order = np.lexsort([waits[_BEGIN_NS] + TOGETHER_NS * ~is_known, waits[_RANK]])
        for own in np.split(order, np.flatnonzero(np.diff(waits[_RANK, order])) + 1):
            counted_until_ns = np.maximum.accumulate(ends_ns[own[:-1]])
            waits[_BEGIN_NS, own[1:]] = np.maximum(waits[_BEGIN_NS, own[1:]], counted_until_ns)
        self._uncounted = arrivals.recent(waits[:, ~is_known], now_ns - arrivals.LONGEST_WAIT_NS, MAX_WAITS)
        counted = waits[:, is_known]
        return counted[_RANK], np.maximum(0, ends_ns[is_known] - counted[_BEGIN_NS]) * counted[_WEIGHT]
