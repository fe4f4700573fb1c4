"""Tells the hub of a large job which events to fetch for the straggler detector."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from collexport.analysis.stragglers.graph.matching import Collective


class Focus(NamedTuple):
    """Describes which events the detector needs, when it cannot be given all."""

    suspects: Sequence[int]  # the worst first
    densely_sampled: Collection[int]  # the ranks whose threads are sampled often
    finalized_ns: int  # all that ended before this time has been analysed
    timeout_ns: int  # the critical path may take this long to be finalized
    slice_ns: int  # the detector needs this long without a gap
    findings: Collection[object]  # the keys of the active ones
    is_undecided: bool  # a verdict waits for the next events
    suspects_transfers: bool
    with_partners: Callable[[int], list[int]]  # a rank can be judged only with the rest of its pipeline
    late: Callable[[int], Counter[int]]  # see LateRanks.until
    counting_rank: int = 0  # its steps stand for the job's


class LateRanks:
    """Holds the collectives whose last arrival has not been fetched."""

    def __init__(self) -> None:
        self._collectives: list[Collective] = []

    def add(self, completed: Iterable[Collective]) -> None:
        self._collectives += (collective for collective in completed if collective.unseen_ns)

    def forget(self, until_ns: int) -> None:
        self._collectives = [each for each in self._collectives if each.last_arrival.start_ns > until_ns]

    def clear(self) -> None:
        self._collectives.clear()

    def until(self, until_ns: int) -> Counter[int]:
        """Returns how long the fetched ranks have waited for each other rank."""
        late_ns = Counter[int]()
        for collective in self._collectives:
            last = collective.last_arrival
            if last.start_ns <= until_ns and collective.unseen_ns > collective.uncertainty_ns:
                late_ns[last.rank] += collective.unseen_ns
        return late_ns
