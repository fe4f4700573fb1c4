"""Chooses costly collectives to show as examples, and the few calls and GC pauses to draw for each."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from collexport.analysis.stragglers.graph.matching import Collective, RankCall
from collexport.protocol.events import MILLISECOND_NS, Pause
from collexport.report import Finding

MAX_SHOWN_CALLS = 16
MAX_SHOWN_PAUSES = 4
# Pauses that are shorter than this share of the longest did not make the rank late.
MIN_PAUSE_SHARE = 0.1
# A shorter delay than this is jitter.
MIN_COSTLY_NS = MILLISECOND_NS
# Which rank a finding will name is not known yet, so an example is kept for up to this many ranks.
MAX_KEPT = 32


def shown_calls(collective: Collective) -> list[RankCall]:
    """Returns the first call to arrive, which gives the scale, and the last ones."""
    late_rank = collective.late_rank
    calls = sorted(collective.calls.values(), key=lambda call: (call.rank == late_rank, call.start_ns))
    return sorted([calls[0], *calls[1:][1 - MAX_SHOWN_CALLS :]], key=lambda call: call.rank)


def shown_pauses(collective: Collective) -> list[Pause]:
    longest = heapq.nlargest(MAX_SHOWN_PAUSES, set(collective.pauses), key=_length_ns)
    return [pause for pause in longest if _length_ns(pause) >= MIN_PAUSE_SHARE * _length_ns(longest[0])]


class RankArrival(NamedTuple):
    rank: int
    start_ns: int
    end_ns: int | None


@dataclass(frozen=True)
class Arrivals:
    """When the ranks reached a collective. It is a copy, since the collective keeps all its calls alive."""

    name: str
    size: int
    seen: int  # the number of members whose arrival is known
    late_rank: int
    delay_ns: int
    last_ns: int
    calls: Sequence[RankArrival]
    pauses: Sequence[Pause]


class _Key(NamedTuple):
    late_rank: int
    is_gc: bool


class CostliestCollectives:
    """Keeps the costliest collective to which each rank came late, with and without a GC pause."""

    def __init__(self) -> None:
        self._kept: dict[_Key, Arrivals] = {}

    def add(self, analysed: Iterable[Collective], forget_before_ns: int) -> None:
        kept = {key: own for key, own in self._kept.items() if own.last_ns >= forget_before_ns}
        for collective in sorted(analysed, key=lambda collective: -collective.delay_ns):
            if collective.late_rank is None or collective.delay_ns < MIN_COSTLY_NS:
                break
            is_gc = 2 * sum(map(_length_ns, collective.pauses)) > collective.delay_ns
            key = _Key(collective.late_rank, is_gc)
            least_ns = kept[key].delay_ns if key in kept else MIN_COSTLY_NS
            if collective.delay_ns > least_ns and (delay_ns := _visible_delay_ns(collective, key)) > least_ns:
                kept[key] = _copy(collective, key, delay_ns)
        self._kept = dict(heapq.nlargest(MAX_KEPT, kept.items(), key=lambda item: item[1].delay_ns))

    def example_of(self, finding: Finding | None) -> Arrivals | None:
        """Returns a collective that shows the finding, or the costliest of all if there is no finding."""
        ranks, is_gc = (set(finding.ranks), finding.cause == "gc") if finding else (set(), None)
        keys = [key for key in self._kept if not ranks or key.late_rank in ranks]
        key = max(keys, key=lambda key: (key.is_gc == is_gc, self._kept[key].delay_ns), default=None)
        return None if key is None else self._kept[key]


def _visible_delay_ns(collective: Collective, key: _Key) -> int:
    """The other members may have been held up as well, and the picture would then show nobody late."""
    first_ns = min(call.start_ns for call in collective.calls.values())
    return min(collective.delay_ns, collective.calls[key.late_rank].start_ns - first_ns)


def _copy(collective: Collective, key: _Key, delay_ns: int) -> Arrivals:
    return Arrivals(
        name=f"{collective.operation.name} #{collective.sequence} on {collective.group_label}",
        size=len(collective.members),
        seen=len(collective.calls),
        late_rank=key.late_rank,
        delay_ns=delay_ns,
        last_ns=collective.last_arrival.start_ns,
        calls=[RankArrival(call.rank, call.start_ns, call.end_ns) for call in shown_calls(collective)],
        pauses=shown_pauses(collective),
    )


def _length_ns(pause: Pause) -> int:
    return pause.end_ns - pause.start_ns
