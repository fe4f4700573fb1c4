"""Finds out how much of a late host's work its peers do too, hidden from their GPUs.

A host that is a little ahead does its work between two steps while its GPU still waits for the last rank. So
it stays ahead, and the same work leaves only the last rank's GPU idle. Curing that rank would gain nothing.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable

from collexport.analysis.thresholds import MIN_EXPOSED_SHARE
from collexport.protocol.events import Batch

# The samples' weights, by the place in the program and by whether the GPU was idle.
_Weights = Counter[tuple[Hashable, bool]]


class HiddenWork:
    def __init__(self) -> None:
        self._batches: defaultdict[int, deque[tuple[int, _Weights]]] = defaultdict(deque)

    def add(self, batch: Batch, time_ns: int) -> None:
        weights = _Weights()
        for sample in batch.samples if batch.device and not batch.device.problem else ():
            if sample.weight_ns:
                place = sample.activity or (sample.where, sample.file)
                weights[place, sample.state != "device"] += sample.weight_ns
        if weights:
            self._batches[batch.source.rank].append((time_ns, weights))

    def forget(self, before_ns: int) -> None:
        for batches in self._batches.values():
            while batches and batches[0][0] < before_ns:
                batches.popleft()

    def shares(self, ranks: Collection[int], peers: Collection[int], since_ns: int) -> tuple[float, float]:
        """Returns how much more these ranks' GPUs idle than the peers', and how much more their hosts work.

        Both are shares of the time. Only the places at which these ranks leave their GPUs idle are work.
        """
        own, others = self._shares(ranks, since_ns), self._shares(peers, since_ns)
        if not (own and others):
            return 0.0, 0.0
        work = 0.0
        for place in (place for place, is_idle in own if is_idle):
            share, usual = (
                each.get((place, True), 0) + each.get((place, False), 0) for each in (own, others)
            )
            if own[place, True] >= MIN_EXPOSED_SHARE * share:
                work += max(share - usual, -share)  # peers that spend far longer there are waiting there
        own_idle, usual_idle = (sum(each[key] for key in each if key[1]) for each in (own, others))
        return own_idle - usual_idle, work

    def _shares(self, ranks: Collection[int], since_ns: int) -> dict[tuple[Hashable, bool], float]:
        total = _Weights()
        for rank in self._batches.keys() & ranks:
            for time_ns, weights in self._batches[rank]:
                total.update(weights if time_ns > since_ns else ())
        total_ns = total.total()
        return {key: weight_ns / total_ns for key, weight_ns in total.items()}
