"""Converts the sums of a whole run, from which its page draws the heat map and the steps, for storage."""

import heapq
from array import array
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

from pydantic import Field

from collexport.analysis.lost_time_history import ALL_RANKS, COLUMNS, LostTimeHistory
from collexport.analysis.steps.history import StepHistory
from collexport.analysis.steps.period import Period, Split, Sums
from collexport.protocol.events import MILLISECOND_NS, StepEnd
from collexport.report import SHARES, Share, State

# Only the ranks that have cost most are kept. The others count as not followed.
MAX_RANKS = 256

Positive = Annotated[int, Field(gt=0, lt=2**63)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Milliseconds = Annotated[float, Field(ge=0, lt=2**63)]
Rank = Annotated[int, Field(ge=0, lt=2**20)]


@dataclass(frozen=True)
class StoredPeriod:
    begin_ns: int
    first_step: int
    steps: Positive
    length_ns: Positive
    steady_steps: Count
    steady_ns: Count
    split_ns: dict[Share, Count]


@dataclass(frozen=True, kw_only=True)
class StoredHistory:
    begin_ns: int
    column_ns: Positive
    analysed_ns: int
    now_ns: int
    now: datetime | None
    states: list[State]
    lost_ms: dict[Rank, Annotated[list[Milliseconds], Field(min_length=COLUMNS, max_length=COLUMNS)]]
    followed: Annotated[
        list[list[Rank] | None], Field(min_length=COLUMNS, max_length=COLUMNS)
    ]  # None for all
    periods: list[StoredPeriod]

    def __post_init__(self) -> None:
        if not 0 <= self.now_ns - self.begin_ns < COLUMNS * self.column_ns:
            raise ValueError("its columns do not hold its time")


def stored(history: LostTimeHistory, world_size: int) -> StoredHistory | None:
    if history.begin_ns is None:
        return None
    kept = heapq.nlargest(MAX_RANKS, history.lost_ns, key=lambda rank: sum(history.lost_ns[rank]))
    left_out, everyone = sum(1 << rank for rank in history.lost_ns.keys() - kept), (1 << world_size) - 1
    return StoredHistory(
        begin_ns=history.begin_ns,
        column_ns=history.column_ns,
        analysed_ns=history.analysed_ns,
        now_ns=history.now_ns,
        now=history.now,
        states=history.states,
        lost_ms={rank: [round(ns / MILLISECOND_NS, 3) for ns in history.lost_ns[rank]] for rank in kept},
        followed=[
            None if bits == ALL_RANKS or bits & ~left_out == everyone else _ranks_of(bits & ~left_out)
            for bits in history.followed
        ],
        periods=list(map(_stored_period, history.steps.periods)),
    )


def restore(source: StoredHistory, history: LostTimeHistory) -> None:
    """Keeps only the example collectives of `history`, which need events."""
    history.begin_ns, history.column_ns, history.states = source.begin_ns, source.column_ns, source.states
    history.analysed_ns, history.now_ns, history.now = source.analysed_ns, source.now_ns, source.now
    history.lost_ns = {
        r: array("f", (ms * MILLISECOND_NS for ms in row)) for r, row in source.lost_ms.items()
    }
    history.followed = [
        ALL_RANKS if own is None else sum(1 << r for r in set(own)) for own in source.followed
    ]
    history.steps = steps = StepHistory()
    for each in source.periods:
        sums = Sums(each.steps, each.length_ns, 1, each.steady_steps, each.steady_ns)
        sums.split = Split(Counter(each.split_ns))
        steps.periods.append(period := Period(each.begin_ns, each.first_step, sums))
    if steps.periods:
        steps.ends.append(StepEnd(period.first_step + period.sums.steps - 1, period.end_ns))


def _stored_period(period: Period) -> StoredPeriod:
    sums = period.sums
    split_ns = {name: time_ns for name in SHARES if (time_ns := round(sums.split.time_ns(name))) > 0}
    times = sums.steps, sums.length_ns, sums.steady_steps, sums.steady_ns
    return StoredPeriod(period.begin_ns, period.first_step, *times, split_ns)


def _ranks_of(bits: int) -> list[int]:
    ranks = []
    while bits:
        ranks.append(rank := bits.bit_length() - 1)
        bits ^= 1 << rank
    return ranks[::-1]
