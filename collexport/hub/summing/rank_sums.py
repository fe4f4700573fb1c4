"""Holds the latest sums of each rank of a job, in columns, so that no tick goes through the ranks."""

import numpy as np
from numpy.typing import NDArray

from collexport.sums import counts
from collexport.sums.tables import Mask, Numbers

NO_SHARD = -1


class RankSums:
    def __init__(self, world_size: int) -> None:
        self.latest = np.zeros((counts.ROWS, world_size), np.int64)
        self.is_member: Mask = np.zeros(world_size, np.bool_)
        self.shard: Numbers = np.full(world_size, NO_SHARD)
        self.posted_ns = np.zeros(world_size, np.int64)  # when its agent last posted sums
        # These are shares of the rank's recent time: in waits for other ranks, and in calls otherwise.
        self.shares: NDArray[np.float64] = np.zeros((2, world_size))

    @property
    def is_present(self) -> Mask:
        present: Mask = self.is_member & (self.latest[counts.HAS_LEFT] == 0)
        return present

    def admit(self, rank: int, shard: int, now_ns: int) -> None:
        """A rank counts as heard until its first sums are overdue."""
        self.is_member[rank], self.shard[rank] = True, shard
        self.latest[[counts.HEARD_NS, counts.MOVED_NS, counts.HAS_LEFT], rank] = now_ns, now_ns, 0

    def take(self, ranks: Numbers, shard: int, now_ns: int, recent_ns: int) -> tuple[Numbers, list[int]]:
        """Returns one column for each of these ranks, and the ranks that have dropped events since."""
        whose, lasts, places = np.unique(ranks[counts.RANK, ::-1], return_index=True, return_inverse=True)
        merged = ranks[:, ::-1][:, lasts]
        for row in range(counts.NEW.start, counts.NEW.stop):
            merged[row] = 0
            np.add.at(merged[row], places, ranks[row, ::-1])
        before = self.latest[:, whose]
        length_ns = np.maximum(0, merged[counts.HEARD_NS] - before[counts.HEARD_NS])
        new_ns = np.array([merged[counts.WAITED_NS], merged[counts.IN_CALLS_NS] - merged[counts.WAITED_NS]])
        self.shares[:, whose] = (self.shares[:, whose] * recent_ns + new_ns) / (recent_ns + length_ns)
        self.latest[:, whose], self.shard[whose], self.posted_ns[whose] = merged, shard, now_ns
        return merged, whose[merged[counts.DROPPED] > before[counts.DROPPED]].tolist()

    def heard_since(self, since_ns: int) -> Mask:
        heard: Mask = self.latest[counts.HEARD_NS] >= since_ns
        return heard


def as_ranges(ranks: Mask) -> list[list[int]]:
    """Returns the start and the stop of each run of ranks."""
    edges: list[list[int]] = (
        np.flatnonzero(np.diff(ranks, prepend=False, append=False)).reshape(-1, 2).tolist()
    )
    return edges
