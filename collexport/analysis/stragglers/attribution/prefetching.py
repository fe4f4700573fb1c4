"""Finds the ranks whose prefetching loaders are equally slow.

A loader's workers go on reading while their rank waits in a collective. So among equally slow loaders, the
one that is a little behind is always the last, and yet curing it alone would gain nothing. A faster loader
fills its queue. So ranks that keep finding their queues empty, in the same steps, are all at their limit.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from collexport.analysis.thresholds import MIN_REPEATS, REGULAR_RATIO
from collexport.protocol.events import Batch


class SlowLoaders(NamedTuple):
    ranks: frozenset[int] = frozenset()
    are_all_known: bool = False  # the other ranks hardly ever wait for theirs


class QueueWaits:
    """Uses one sample of each batch, so that it sees all ranks alike."""

    def __init__(self) -> None:
        self._waits: defaultdict[int, deque[tuple[int, int, int]]] = defaultdict(deque)
        self._until_ns: dict[int, int] = {}
        self._proven_pace: dict[int, float] = {}  # chance can fill such a rank's queue for many minutes

    def add(self, batch: Batch, time_ns: int) -> None:
        rank = batch.source.rank
        length_ns, self._until_ns[rank] = time_ns - self._until_ns.get(rank, time_ns), time_ns
        if batch.samples and batch.samples[-1].waits_for_queue:
            self._waits[rank].append((time_ns, length_ns, batch.end_position))

    def forget(self, before_ns: int) -> None:
        for waits in self._waits.values():
            while waits and waits[0][0] < before_ns:
                waits.popleft()

    def slow_loaders(
        self, since_ns: int, pace: float, delay_ns: Callable[[Collection[int]], int]
    ) -> SlowLoaders:
        """`delay_ns` gives the remembered delays of some ranks. With no wait since that time, all is well."""
        if not any(waits and waits[-1][0] > since_ns for waits in self._waits.values()):
            return SlowLoaders()
        waited_ns = {rank: sum(ns for _, ns, _ in waits) for rank, waits in self._waits.items()}
        # One long wait, as at the start of an epoch, says nothing of a loader's speed.
        counts = {rank: len({position for _, _, position in waits}) for rank, waits in self._waits.items()}
        most, most_ns = max(counts.values(), default=0), max(waited_ns.values(), default=0)
        shares = {r: min(n / most, waited_ns[r] / max(1, most_ns)) for r, n in counts.items() if n > 1}
        ranks = {rank for rank, share in shares.items() if 4 * share >= 1 and counts[rank] >= MIN_REPEATS}
        if len(ranks) < 2 or sum(map(waited_ns.__getitem__, ranks)) < REGULAR_RATIO * delay_ns(ranks):
            ranks = set()  # their waits come in turn, so each is a delay of its own
        self._proven_pace = {
            **{r: p for r, p in self._proven_pace.items() if max(p, pace) <= REGULAR_RATIO * min(p, pace)},
            **{rank: pace for rank in ranks if counts[rank] >= 2 * MIN_REPEATS},
        }
        ranks |= self._proven_pace.keys()
        return SlowLoaders(frozenset(ranks), all(8 * shares[rank] < 1 for rank in shares.keys() - ranks))
