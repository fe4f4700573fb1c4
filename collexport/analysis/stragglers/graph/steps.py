"""Infers a rank's training steps from the pattern of its calls, since we do not see the training loop."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_low

from collexport.analysis import bounded
from collexport.protocol.events import NO_BACKWARD, SECOND_NS

STEPS_IN_WINDOW = 5
MAX_SERIES = 256
# Calls that carry less of the traffic do not mark steps: for example, the gather before each checkpoint.
MIN_TRAFFIC_SHARE = 0.05
# A kind of call may mark the steps once it has come this often.
MIN_RECURRENCES = 3
# After this long without a backward pass, or five steps, the job has gone over to other work.
TRAINING_GAP_NS = 60 * SECOND_NS
# A collective that comes only after this many messages does not come with each microbatch.
MESSAGES_IN_STEP = 8


@dataclass(eq=False, slots=True)
class _Series:
    """Holds the latest times at which something recurred, such as calls of one kind and size."""

    traffic: int = 0
    messages_before: int = 0  # the rank's count of messages at the latest of those times
    times_ns: deque[int] = field(default_factory=lambda: deque(maxlen=STEPS_IN_WINDOW + 1))

    @property
    def span_ns(self) -> int:
        return self.times_ns[-1] - self.times_ns[0]

    @property
    def mean_gap_ns(self) -> float:
        return self.span_ns / (len(self.times_ns) - 1)

    @property
    def period_ns(self) -> int:
        """Returns the second longest gap: calls may come in bursts, but one long break is not a step."""
        gaps = sorted(later - earlier for earlier, later in pairwise(self.times_ns))
        return gaps[-2] if len(gaps) > 1 else 0


class _PipelineFlushes:
    """Counts a pipeline's steps by the collectives that end them, as each microbatch has a backward pass."""

    def __init__(self) -> None:
        self.messages = self.overdue_ns = 0
        self._latest = _Series()

    @property
    def period_ns(self) -> int:
        return median_low([later - earlier for earlier, later in pairwise(self._latest.times_ns)] or [0])

    def note(self, series: _Series, time_ns: int) -> bool:
        """Takes a collective, and returns whether it ends a step."""
        messages = self.messages - max(series.messages_before, self._latest.messages_before)
        if is_flush := messages >= MESSAGES_IN_STEP:
            self._latest.times_ns.append(time_ns)
            self.overdue_ns = time_ns + (STEPS_IN_WINDOW * self.period_ns or TRAINING_GAP_NS)
            self._latest.messages_before = self.messages
        series.messages_before = self.messages
        return is_flush


class StepCounter:
    """A step is a backward pass that makes calls, so an evaluation or a checkpoint has none.

    In a job without those, it is the time between two calls of the rarest kind that carries traffic.
    """

    def __init__(self) -> None:
        self.count = 0
        self.mark = 0  # a number for what marks the steps now; 0 while they are only guessed
        self._marked_by: object = None
        self._period_ns = 0
        self._flushes = _PipelineFlushes()
        self._series: OrderedDict[Hashable, _Series] = OrderedDict()
        self._marker: _Series | None = None  # the calls that mark steps in a job without backward passes
        self._latest_ns = 0
        self._passes = _Series()
        self._backward = NO_BACKWARD
        # The ends of some of the optimizer's steps, until the calls have come that far.
        self.optimizer_steps_ns: deque[int] = deque(maxlen=MAX_SERIES)
        self._steps_without_pass = 0

    @property
    def period_ns(self) -> int:
        return max(self._period_ns, self._flushes.period_ns)

    def note(self, kind_id: int, nbytes: int, is_message: bool, backward: int, time_ns: int) -> None:
        key = (kind_id, nbytes.bit_length())  # sizes may vary a little from step to step
        bounded.put(self._series, key, series := self._series.get(key) or _Series(), MAX_SERIES)
        series.traffic += nbytes + 1
        series.times_ns.append(time_ns)
        self._latest_ns = time_ns
        self._flushes.messages += is_message
        is_flush = not is_message and self._flushes.note(series, time_ns)
        while self.optimizer_steps_ns and self.optimizer_steps_ns[0] < time_ns:
            self.optimizer_steps_ns.popleft()
            self._steps_without_pass += 1
        if is_step := backward not in (NO_BACKWARD, self._backward):
            self._backward, self._steps_without_pass = backward, 0
            self._passes.times_ns.append(time_ns)
        elif not self._is_training():
            is_step = series is self._marker if self._marker else len(series.times_ns) > 1
            if self._marker is None and len(series.times_ns) == MIN_RECURRENCES:
                self.update_period()
        marked_by: object = self._passes if self._is_training() else self._marker
        if time_ns <= self._flushes.overdue_ns:
            is_step, marked_by = is_flush, self._flushes
        self.count += is_step
        if is_step and marked_by is not self._marked_by:
            self.mark, self._marked_by = self.mark + 1, marked_by

    def update_period(self) -> None:
        if self._is_training():
            self._period_ns = self._passes.period_ns
            return
        recurring = (series for series in self._series.values() if len(series.times_ns) >= MIN_RECURRENCES)
        current = [series for series in recurring if self._latest_ns - series.times_ns[-1] <= series.span_ns]
        floor = MIN_TRAFFIC_SHARE * sum(series.traffic for series in current)
        heavy = [series for series in current if series.traffic >= floor]
        if not heavy:
            return
        rarest = max(heavy, key=lambda series: series.mean_gap_ns)
        # Several kinds come once a step. Changing between them would count steps twice.
        marker = self._marker
        if marker is None or marker not in heavy or rarest.mean_gap_ns > 1.5 * marker.mean_gap_ns:
            self._marker = rarest
        self._period_ns = max(series.period_ns for series in heavy)

    def _is_training(self) -> bool:
        """ZeRO 3, for one, may make calls only in its first backward pass."""
        if not (times_ns := self._passes.times_ns) or self._steps_without_pass >= STEPS_IN_WINDOW:
            return False
        return self._latest_ns - times_ns[-1] < max(TRAINING_GAP_NS, self._passes.span_ns)
