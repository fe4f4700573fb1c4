"""Measures how many events a job makes, and how many of them the analysis may still take."""

import math

from collexport.protocol.events import SECOND_NS, Batch

# The analysis takes this many events a second with less than half of a core.
ALLOWANCE = 12_000
# A job may be ahead of its allowance by this long, and by the time between two batches.
BURST_NS = 5 * SECOND_NS


class Load:
    def __init__(self, interval_ns: int, now_ns: int) -> None:
        """`interval_ns` is the time between two batches of a rank."""
        self.allowance: float = ALLOWANCE
        self.events_per_second = 0.0
        self.recent_per_second = 0.0  # this follows a change within seconds
        self.active_ns = now_ns  # when the latest event came
        self.period_ns = BURST_NS + interval_ns
        self.spent = 0.0  # the events that were analysed, less the allowance for the time since
        self._positions: dict[int, int] = {}  # by rank, of its next event
        self._events = self._recent_events = 0.0  # since `_counted_ns`, and each weighted by its age
        self._counted_ns = self._now_ns = now_ns

    @property
    def left(self) -> float:
        """The analysis may take this many more events at once."""
        return self.allowance * self.period_ns / SECOND_NS - self.spent

    def add_batch(self, batch: Batch) -> None:
        """Takes a whole batch, all of which is analysed. Positions leap with each `enable()`."""
        count, rank = len(batch.columns[0]), batch.source.rank
        self.add_events(new := max(0, min(count, batch.end_position - self._positions.get(rank, 0))))
        self._positions[rank], self.spent = batch.end_position, self.spent + new

    def add_events(self, count: int) -> None:
        self._events += count
        self._recent_events += count
        self.active_ns = self._now_ns if count else self.active_ns

    def advance(self, now_ns: int, recent_ns: int) -> None:
        elapsed_ns, self._now_ns = now_ns - self._now_ns, now_ns
        self.spent = max(0.0, self.spent - self.allowance * elapsed_ns / SECOND_NS)
        self._recent_events *= math.exp(-max(0, elapsed_ns) / recent_ns)
        self.recent_per_second = self._recent_events * SECOND_NS / recent_ns
        rate = self._events * SECOND_NS / max(self.period_ns, now_ns - self._counted_ns)
        self.events_per_second = max(self.events_per_second, rate)
        if now_ns - self._counted_ns >= self.period_ns:
            self.events_per_second, self._events, self._counted_ns = rate, 0, now_ns
