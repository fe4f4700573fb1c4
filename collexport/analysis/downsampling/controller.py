"""Decides whether the analysis gets all of a job's events, or excerpts."""

import math
from typing import TYPE_CHECKING

from collexport.analysis.inputs import AnalysisInput, BatchReceived, TimeSkipped
from collexport.analysis.stragglers.detector import Focus
from collexport.protocol.events import SECOND_NS
from collexport.protocol.time_sampling import TimeSlices

if TYPE_CHECKING:
    from collexport.analysis.downsampling.scheduler import Excerpts

# The analysis takes so many events a second with less than half of a core.
ALLOWANCE = 12_000
# The hub can receive and store this many times as many. Beyond that, ranks send only slices.
STORED_RATIO = 100
# A job may be ahead of its allowance by this long, and by the time between two batches.
BURST_NS = 5 * SECOND_NS
# A large job shows what is coming before all its ranks have sent it: one batch does, by this margin.
SURE_FACTOR = 4
# The analysis gets all events again after this long at this share of the allowance.
CALM_NS = 60 * SECOND_NS
CALM_SHARE = 0.5


class Downsampler:
    def __init__(self, interval_ns: int, now_ns: int) -> None:
        """`interval_ns` is the time between two batches of a rank."""
        self.allowance: float = ALLOWANCE
        self.events_per_second = 0.0
        self.slices: TimeSlices | None = None  # on the hub's clock
        self._positions: dict[int, int] = {}  # by rank, of its next event
        self._period_ns = BURST_NS + interval_ns
        self._spent = 0.0  # events, less the allowance for the time since
        self._events = 0  # since `_counted_ns`
        self._counted_ns = self._busy_ns = self._now_ns = now_ns
        self._latest_ns = 0  # the end of the latest batch
        self._excerpts: Excerpts | None = None

    def take(self, arrival: BatchReceived) -> list[AnalysisInput]:
        """What to tell the analysis."""
        told: list[AnalysisInput] = []
        batch, count = arrival.batch, len(arrival.batch.columns[0])
        # Positions count the events between slices too, but leap with each `enable()`.
        position = max(batch.source.origin, self._positions.get(batch.source.rank, batch.position))
        self._events += max(0, batch.end_position - position)
        self._positions[batch.source.rank] = batch.end_position
        if self._excerpts is None:
            self._spent += count
            if max(self._spent, count * batch.job.world_size / SURE_FACTOR) > self._burst:
                from collexport.analysis.downsampling.scheduler import Excerpts  # most jobs never need NumPy

                self._latest_ns = self._latest_ns or batch.until_ns + arrival.offset_ns
                self._excerpts = Excerpts(batch.job.world_size, self._latest_ns)
                self._spent, self._busy_ns = 0, self._now_ns
                told.append(TimeSkipped(self._latest_ns))
        self._latest_ns = max(self._latest_ns, batch.until_ns + arrival.offset_ns)
        return [*told, arrival if self._excerpts is None else self._excerpts.store.add(arrival)]

    def advance(
        self, now_ns: int, whole_until_ns: int | None, focus: Focus
    ) -> tuple[list[AnalysisInput], int | None]:
        """What to tell the analysis, and up to when it is then whole."""
        earned = self.allowance * (now_ns - self._now_ns) / SECOND_NS
        self._spent, self._now_ns = max(0.0, self._spent - earned), now_ns
        self._measure_rate(now_ns)
        self.slices = self._slices_for(focus) if self._excerpts else None
        if self._excerpts is None or whole_until_ns is None:
            return [], whole_until_ns
        if now_ns - self._busy_ns > CALM_NS:
            self._excerpts = None
            return [TimeSkipped(self._latest_ns, is_last=True)], whole_until_ns

        # What has been saved up is spent little by little, so that the hub keeps answering.
        left = max(0.0, self._burst - self._spent)
        self._excerpts.slices, self._excerpts.job_rate = self.slices, self.events_per_second
        told: list[AnalysisInput] = [*self._excerpts.store.disputes(whole_until_ns)]
        if skip := self._excerpts.skip(whole_until_ns, focus, is_spent=left < 2 * earned):
            told.append(skip)
        elif excerpt := self._excerpts.cut(whole_until_ns, focus, room=min(left, 2 * earned)):
            told.append(excerpt)
            self._spent += sum(len(run.events) for run in excerpt.runs)
        return told, min(whole_until_ns, self._excerpts.until_ns)

    @property
    def _burst(self) -> float:
        return self.allowance * self._period_ns / SECOND_NS

    def _slices_for(self, focus: Focus) -> TimeSlices | None:
        """Powers of two, so that ranks which have not yet heard of a change still send mostly the same."""
        if (overload := self.events_per_second / (STORED_RATIO * self.allowance)) <= 1:
            return None
        length_ns = 2 ** math.ceil(math.log2(focus.slice_ns))
        return TimeSlices(0, length_ns, length_ns * 2 ** math.ceil(math.log2(overload)))

    def _measure_rate(self, now_ns: int) -> None:
        rate = self._events * SECOND_NS / max(self._period_ns, now_ns - self._counted_ns)
        self.events_per_second = max(self.events_per_second, rate)
        if now_ns - self._counted_ns >= self._period_ns:
            self.events_per_second, self._events, self._counted_ns = rate, 0, now_ns
        if self.events_per_second > CALM_SHARE * self.allowance:
            self._busy_ns = now_ns
