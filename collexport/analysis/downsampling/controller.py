"""Decides whether the straggler detector gets all of a job's events, or only a sample."""

import math
from typing import TYPE_CHECKING

from collexport.analysis.downsampling.budget import CpuBudget, JobSums
from collexport.analysis.inputs import AnalysisInput, BatchReceived, TimeSkipped
from collexport.analysis.stragglers.detector import Focus
from collexport.protocol.events import SECOND_NS
from collexport.protocol.time_sampling import TimeSlices

if TYPE_CHECKING:
    from collexport.analysis.downsampling.scheduler import SampleScheduler

# The analysis takes this many events a second with less than half of a core.
ALLOWANCE = 12_000
# The hub can receive and store this many times as many. Beyond that, ranks send only time slices.
STORED_RATIO = 100
# A job may be ahead of its allowance by this long, and by the time between two batches.
BURST_NS = 5 * SECOND_NS
# A large job is downsampled at once if one batch per rank would exceed the burst this many times.
SURE_FACTOR = 4
# The analysis gets all events again after this long at this share of the allowance.
CALM_NS = 60 * SECOND_NS
CALM_SHARE = 0.5
# While the search is paused, this much of the past is kept for an urgent one.
LOOK_BACK_NS = 4 * SECOND_NS
# With fewer events a second, downsampling costs as much as it saves.
MIN_RATE = 500


class Downsampler:
    """Keeps a job within its allowance of events a second, and switches downsampling on and off."""

    def __init__(self, interval_ns: int, now_ns: int, budget: CpuBudget | None = None) -> None:
        """`interval_ns` is the time between two batches of a rank."""
        self.budget = budget
        self.allowance: float = ALLOWANCE
        self.events_per_second = 0.0
        self.slices: TimeSlices | None = None  # what the ranks should send, on the common clock
        self._positions: dict[int, int] = {}  # by rank, of its next event
        self._period_ns = BURST_NS + interval_ns
        self._spent = 0.0  # events, less the allowance for the time since
        self._events = 0  # since `_counted_ns`
        self._counted_ns = self._busy_ns = self._now_ns = now_ns
        self._recent_events = 0.0  # each counts less as it ages by a slice
        self._active_ns = now_ns  # when the latest event came
        self._latest_ns = 0  # the end of the latest batch
        self._scheduler: SampleScheduler | None = None

    def add(self, received: BatchReceived) -> list[AnalysisInput]:
        """Returns the inputs that the analysis gets for this batch."""
        inputs: list[AnalysisInput] = []
        batch, count = received.batch, len(received.batch.columns[0])
        # Positions count the events between slices too, but leap with each `enable()`.
        position = max(batch.source.origin, self._positions.get(batch.source.rank, batch.position))
        self._events += (new := max(0, batch.end_position - position))
        self._recent_events += new
        self._active_ns = self._now_ns if new else self._active_ns
        self._positions[batch.source.rank] = batch.end_position
        if self._scheduler is None:
            self._spent += count
            is_too_costly = self.budget and self.budget.is_spent and self.events_per_second > MIN_RATE
            if is_too_costly or max(self._spent, count * batch.job.world_size / SURE_FACTOR) > self._burst:
                # This import loads NumPy, which most jobs never need.
                from collexport.analysis.downsampling.scheduler import SampleScheduler

                self._latest_ns = self._latest_ns or batch.until_ns + received.offset_ns
                self._scheduler = SampleScheduler(batch.job.world_size, self._latest_ns)
                if self.budget and is_too_costly:
                    self.budget.pause()
                    self._scheduler.cpu_budget = self.budget.share
                    self._scheduler.latest_slice_ns = self._latest_ns - self._period_ns, self._latest_ns
                self._spent, self._busy_ns = 0, self._now_ns
                inputs.append(TimeSkipped(self._latest_ns))
        self._latest_ns = max(self._latest_ns, batch.until_ns + received.offset_ns)
        return [*inputs, received if self._scheduler is None else self._scheduler.store.add(received)]

    def advance(
        self, now_ns: int, watermark_ns: int | None, focus: Focus
    ) -> tuple[list[AnalysisInput], int | None]:
        """Returns the inputs for the analysis, and the time up to which it then has all that it will get."""
        self._recent_events *= math.exp((self._now_ns - now_ns) / focus.slice_ns)
        earned = self.allowance * (now_ns - self._now_ns) / SECOND_NS
        self._spent, self._now_ns = max(0.0, self._spent - earned), now_ns
        self._measure_rate(now_ns)
        self.slices = self._slices_for(focus) if self._scheduler else None
        if self._scheduler is None or watermark_ns is None:
            return [], watermark_ns
        if now_ns - self._busy_ns > CALM_NS:
            self._scheduler = None
            return [TimeSkipped(self._latest_ns, is_last=True)], watermark_ns

        # What has been saved up is spent little by little, so that the hub keeps answering.
        left = max(0.0, self._burst - self._spent)
        self._scheduler.slices, self._scheduler.job_rate = self.slices, self.events_per_second
        inputs: list[AnalysisInput] = [*self._scheduler.store.mismatch_candidates(watermark_ns)]
        inputs += self._keep_budget(self._scheduler, watermark_ns, focus)
        if self.is_paused:
            return inputs, min(watermark_ns, self._scheduler.until_ns)
        if skip := self._scheduler.skip(watermark_ns, focus, is_spent=left < 2 * earned):
            inputs.append(skip)
        elif sampled := self._scheduler.sample(watermark_ns, focus, room=min(left, 2 * earned)):
            inputs.append(sampled)
            self._spent += sum(len(each.events) for each in sampled.runs)
        return inputs, min(watermark_ns, self._scheduler.until_ns)

    @property
    def is_paused(self) -> bool:
        return self._scheduler is not None and self.budget is not None and self.budget.is_paused

    def _keep_budget(
        self, scheduler: "SampleScheduler", watermark_ns: int, focus: Focus
    ) -> list[AnalysisInput]:
        if (budget := self.budget) is None:
            return []
        rate = self._recent_events * SECOND_NS / focus.slice_ns
        shares = {rank: own.share for rank, own in scheduler.store.waits.items()}
        sums = JobSums(rate, self._now_ns - self._active_ns, shares)
        was_paused = budget.is_paused
        budget.decide(focus, sums, scheduler.is_slice_whole(focus))
        if budget.is_paused:
            scheduler.cpu_budget = budget.share
            return [*scheduler.pause(watermark_ns - LOOK_BACK_NS, focus, budget.has_unexamined_change)]
        # An ordinary slice begins now, since the ranks have taken few samples in the pause.
        return [*scheduler.pause(watermark_ns, focus)] if was_paused and not budget.is_urgent else []

    @property
    def _burst(self) -> float:
        return self.allowance * self._period_ns / SECOND_NS

    def _slices_for(self, focus: Focus) -> TimeSlices | None:
        """The lengths are powers of two, so ranks that do not know of a change yet send mostly the same."""
        if (overload := self.events_per_second / (STORED_RATIO * self.allowance)) <= 1:
            return None
        length_ns = 2 ** math.ceil(math.log2(focus.slice_ns))
        return TimeSlices(0, length_ns, length_ns * 2 ** math.ceil(math.log2(overload)))

    def _measure_rate(self, now_ns: int) -> None:
        rate = self._events * SECOND_NS / max(self._period_ns, now_ns - self._counted_ns)
        self.events_per_second = max(self.events_per_second, rate)
        if now_ns - self._counted_ns >= self._period_ns:
            self.events_per_second, self._events, self._counted_ns = rate, 0, now_ns
        is_short = (
            self.budget and (self.is_paused or not self.budget.is_ample) and self.events_per_second > MIN_RATE
        )
        if is_short or self.events_per_second > CALM_SHARE * self.allowance:
            self._busy_ns = now_ns
