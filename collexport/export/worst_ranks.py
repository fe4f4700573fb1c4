"""Limits a large job's Prometheus series: the worst ranks have their own, and the rest share one set."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice

# Up to this size every rank has its own series. A scrape then takes a quarter of a second.
MAX_RANKS = 1024
MAX_LISTED = 256
OTHER = "other"

Series = tuple[str, tuple[object, ...]]  # a counter's name, and its labels other than the rank
Counts = Callable[[int], Iterable[tuple[Series, int]]]


class WorstRanks:
    """A rank stays listed until its place is needed, so that Prometheus does not see series come and go."""

    def __init__(self) -> None:
        self.listed: dict[int, None] = {}  # the most recently wanted last
        # These offsets keep the shared counters from jumping when a rank leaves or joins them.
        self._offsets: Counter[Series] = Counter()

    def want(self, worst_first: Iterable[int], counts: Counts) -> None:
        for rank in reversed(list(islice(dict.fromkeys(worst_first), MAX_LISTED))):
            if rank in self.listed:
                del self.listed[rank]
            else:
                self._offsets.update(dict(counts(rank)))
            self.listed[rank] = None
        for rank in list(self.listed)[:-MAX_LISTED]:
            del self.listed[rank]
            self._offsets.subtract(dict(counts(rank)))

    def rest(self, of_all: Iterable[tuple[Series, int]], counts: Counts) -> Iterable[tuple[Series, int]]:
        totals = Counter(dict(of_all))
        totals.update(self._offsets)
        for rank in self.listed:
            totals.subtract(dict(counts(rank)))
        return totals.items()
