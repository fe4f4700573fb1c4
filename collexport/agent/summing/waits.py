"""Sums up how long each rank has waited for others to arrive."""

import numpy as np

from collexport.agent.summing import collectives
from collexport.protocol.events import BLOCKING, NO_BACKWARD, START, WAIT, Operation
from collexport.sums import arrivals, counts, tables
from collexport.sums.arrivals import LastArrivals
from collexport.sums.tables import Numbers

MAX_WAITS = 2**17
# These are the rows of a wait. The first two are as in a table of arrivals.
_COLLECTIVE, _BEGIN_NS, _RANK, _WEIGHT, _BACKWARD, _IS_SEEN = range(_ROWS := 6)
_NEW_GROUP = int(Operation.NEW_GROUP)


class WaitCounter:
    """A wait counts once the last arrival at its collective is known."""

    def __init__(self, world_size: int) -> None:
        self._stride = collectives.message_stride(world_size)
        self._uncounted = np.zeros((_ROWS, 0), np.int64)
        # DDP waits after the last call of a backward pass, and only the next call shows which that was.
        self._latest = self._uncounted

    def add(self, events: Numbers, numbers: Numbers) -> None:
        """`numbers` are the collectives of the events."""
        phases = events[tables.PHASE]
        is_seen = (phases == WAIT) | ((phases == START) & (events[tables.FLAGS] & BLOCKING != 0))
        weights = np.where(collectives.is_message(events), self._stride, 1)
        new = np.array(
            [numbers, events[tables.TIME], events[tables.RANK], weights, events[tables.BACKWARD], is_seen]
        )
        calls = tables.joined(
            [self._latest, new[:, (phases <= WAIT) & (events[tables.OPERATION] != _NEW_GROUP)]]
        )
        calls = calls[:, calls[_RANK].argsort(kind="stable")]
        has_next, passes = np.roll(calls[_RANK], -1) == calls[_RANK], calls[_BACKWARD]
        has_next[-1:] = False
        ends_pass = has_next & (passes != NO_BACKWARD) & (passes != np.roll(passes, -1))
        is_wait = (ends_pass | (calls[_IS_SEEN] > 0)) & (calls[_COLLECTIVE] != collectives.UNMATCHED)
        self._uncounted = tables.joined([self._uncounted, calls[:, is_wait]])
        self._latest = calls[:, ~has_next & (calls[_IS_SEEN] == 0)]

    def count(self, known: LastArrivals, ranks: Numbers, now_ns: int) -> None:
        """Adds the waits that are now known to their ranks' columns."""
        last, is_known = known.of(self._uncounted[_COLLECTIVE])
        waits = self._uncounted[:, is_known]
        waited_ns = np.maximum(0, last[arrivals.LAST_NS] - waits[_BEGIN_NS]) * waits[_WEIGHT]
        counts.add_to(ranks, counts.WAITED_NS, waits[_RANK], waited_ns)
        since_ns = now_ns - arrivals.LONGEST_WAIT_NS
        self._uncounted = arrivals.recent(self._uncounted[:, ~is_known], since_ns, MAX_WAITS)
