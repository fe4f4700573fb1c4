"""Merges the arrivals at collectives: how many have come, who came last, and whether they agree.

A node, a shard and the hub all merge in the same way, and pass on the collectives that still lack a member.
"""

import numpy as np

from collexport.protocol.events import NO_PEER, SECOND_NS
from collexport.sums import tables
from collexport.sums.tables import Numbers

# These are the rows of a table of arrivals. The last two are the extremes of the fingerprints' hashes.
COLLECTIVE, LAST_NS, LAST_RANK, COUNT, SIZE, LEAST_HASH, MOST_HASH = range(ROWS := 7)
# Of a collective that is complete, only the first rows are of interest.
LAST = slice(COUNT)
NONE = np.zeros((ROWS, 0), np.int64)
# A call whose fingerprint cannot be compared has these for its extremes.
NO_HASHES = 2**63 - 1, -(2**63)
# A collective that has lacked a member for this long is forgotten.
LONGEST_WAIT_NS = 120 * SECOND_NS
MAX_OPEN = 2**19


def merged(table: Numbers) -> Numbers:
    """Returns one column for each collective, in the order of their numbers."""
    if not table.shape[1]:
        return table
    table = table.take(table[COLLECTIVE].argsort(kind="stable"), axis=1)
    is_first = np.ones(table.shape[1], np.bool_)
    is_first[1:] = table[COLLECTIVE, 1:] != table[COLLECTIVE, :-1]
    firsts = np.flatnonzero(is_first)
    result: Numbers = table.take(firsts, axis=1)
    for row, how in (
        (LAST_NS, np.maximum),
        (COUNT, np.add),
        (LEAST_HASH, np.minimum),
        (MOST_HASH, np.maximum),
    ):
        result[row] = how.reduceat(table[row], firsts)
    is_last = table[LAST_NS] == result[LAST_NS].take(is_first.cumsum() - 1)
    result[LAST_RANK] = np.maximum.reduceat(np.where(is_last, table[LAST_RANK], NO_PEER), firsts)
    return result


def split(table: Numbers) -> tuple[Numbers, Numbers]:
    """Returns the complete collectives, and the others."""
    is_complete = table[COUNT] >= table[SIZE]
    return table[:, is_complete], table[:, ~is_complete]


def disagreeing(table: Numbers) -> Numbers:
    return table[:, table[LEAST_HASH] < table[MOST_HASH]]


def recent(table: Numbers, since_ns: int, most: int = MAX_OPEN) -> Numbers:
    """Returns the collectives whose last arrival is not older, or the `most` latest of those."""
    if table.shape[1] > most:
        since_ns = max(since_ns, int(np.partition(table[LAST_NS], -most)[-most]))
    return table[:, table[LAST_NS] >= since_ns]


class LastArrivals:
    """Holds who came last to each complete collective. Another thread may read while one adds."""

    def __init__(self, most_kept: int = 2**63) -> None:
        """`most_kept` does not count those that were added last."""
        self._table, self._most_kept = NONE[LAST], most_kept

    def add(self, complete: Numbers, forget_before_ns: int) -> None:
        if complete.shape[1]:
            table = tables.joined([recent(self._table, forget_before_ns, self._most_kept), complete[LAST]])
            self._table = table.take(table[COLLECTIVE].argsort(kind="stable"), axis=1)

    def of(self, collectives: Numbers) -> tuple[Numbers, tables.Mask]:
        """Returns the columns of those that are known, and whether each is."""
        table = self._table
        places, is_known = tables.find(table[COLLECTIVE], collectives)
        return table.take(places, axis=1), is_known
