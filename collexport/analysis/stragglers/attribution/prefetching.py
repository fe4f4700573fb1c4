"""Finds the ranks whose prefetching loaders are at their limit.

A loader's workers go on reading while their rank waits in a collective. So among equally slow loaders, the
one that is a little behind is always the last, and yet curing it alone would gain nothing. A DataLoader shows
how busy its workers are. Of any other loader we know only when its rank finds the queue empty.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from statistics import median_high
from typing import NamedTuple

from collexport.analysis import thresholds
from collexport.analysis.thresholds import MIN_REPEATS, REGULAR_RATIO
from collexport.protocol.events import Batch

# How busy a rank's workers are is taken over this many batches.
BUSY_BATCHES = 30


class SlowLoaders(NamedTuple):
    ranks: frozenset[int] = frozenset()
    are_all_known: bool = False  # the other ranks hardly ever wait for theirs
    busy: Mapping[int, float] = {}  # the share of the time in which each rank's workers have work
    has_unseen_workers: bool = False  # a loader prefetches, and does not show how busy it is

    def most_gain(self, cured: Collection[int]) -> float:
        """Returns the share of time that can be saved before the other ranks' workers set the pace."""
        return 1 - median_high([share for rank, share in self.busy.items() if rank not in cured] or [0])


class LoaderLoad:
    def __init__(self) -> None:
        self._busy: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=BUSY_BATCHES))
        self._waits: defaultdict[int, deque[tuple[int, int, int]]] = defaultdict(deque)
        self._until_ns: dict[int, int] = {}
        self._proven_pace: dict[int, float] = {}  # chance can fill such a rank's queue for many minutes

    def add(self, batch: Batch, time_ns: int) -> None:
        """A wait is taken from one sample of each batch, so that all ranks are seen alike."""
        rank = batch.source.rank
        length_ns, self._until_ns[rank] = time_ns - self._until_ns.get(rank, time_ns), time_ns
        if batch.samples and batch.samples[-1].waits_for_queue:
            self._waits[rank].append((time_ns, length_ns, batch.end_position))
        if shares := [sample.busy_workers for sample in batch.samples if sample.busy_workers is not None]:
            self._busy[rank].append(sum(shares) / len(shares))
        elif batch.samples:
            self._busy.pop(rank, None)

    def release(self, rank: int) -> None:
        for by_rank in (self._busy, self._waits, self._until_ns):
            by_rank.pop(rank, None)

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
        least = thresholds.MIN_QUEUE_SHARE
        ranks = {rank for rank, share in shares.items() if share >= least and counts[rank] >= MIN_REPEATS}
        if len(ranks) < 2 or sum(map(waited_ns.__getitem__, ranks)) < REGULAR_RATIO * delay_ns(ranks):
            ranks = set()  # their waits come in turn, so each is a delay of its own
        self._proven_pace = {
            **{r: p for r, p in self._proven_pace.items() if max(p, pace) <= REGULAR_RATIO * min(p, pace)},
            **{rank: pace for rank in ranks if counts[rank] >= 2 * MIN_REPEATS},
        }
        ranks |= self._proven_pace.keys()
        busy = {rank: sum(own) / len(own) for rank, own in self._busy.items()}
        at_limit = {rank for rank, share in busy.items() if share >= thresholds.MAX_BUSY_SHARE}
        ranks |= at_limit if len(at_limit) > 1 and most >= MIN_REPEATS else set()
        are_all_known = all(2 * shares[rank] < least for rank in shares.keys() - ranks)
        return SlowLoaders(frozenset(ranks), are_all_known, busy, has_unseen_workers=not busy)
