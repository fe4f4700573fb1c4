"""Measures what each step has lost against the usual one, as the analysis passes its end."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from statistics import median_low
from typing import NamedTuple

from collexport.analysis.steps.analysis import StepAnalysis
from collexport.analysis.steps.history import COMPARED_STEPS
from collexport.analysis.stragglers.graph.expected_waits import ExpectedWaits
from collexport.protocol.events import StepEnd

# In this many first steps, caches fill, kernels get compiled and DDP rebuilds its buckets.
WARM_UP_STEPS = 5
# A step with more than this many times the usual calls has done other work too, such as an evaluation.
OTHER_WORK_RATIO = 2
MAX_CALL_TIMES = 8192


class Step(NamedTuple):
    first: int
    last: int  # more than `first` if the ends in between were not sent
    begin_ns: int
    end_ns: int
    usual_ns: int
    lost_ns: int  # without the time inside `expect_wait`
    is_counted: bool  # by a rank, and not from the rhythm of the calls
    is_ordinary: bool  # it is past the warm-up, does the usual work, and none of it was skipped

    @property
    def cost(self) -> tuple[bool, bool, int]:
        """Sorts the steps. One that is not ordinary is the costliest only if there is no other."""
        return self.is_counted, self.is_ordinary, self.lost_ns


class StepCosts:
    def __init__(self, steps: StepAnalysis, expected_waits: ExpectedWaits) -> None:
        self.usual_ns = self.usual_calls = 0
        self.previous: StepEnd | None = None  # the end of the latest step that was measured
        self._steps = steps
        self._expected_waits = expected_waits
        self._ends = steps.history.ends
        self._lengths_ns: deque[int] = deque(maxlen=COMPARED_STEPS)
        self._calls: deque[int] = deque(maxlen=COMPARED_STEPS)
        self._call_times_ns: list[int] = []  # of one rank, since `previous`

    def advance(self, call_times_ns: Iterable[int], seen_since_ns: int, until_ns: int) -> list[Step]:
        """Returns the steps that have ended by now. No time was skipped after `seen_since_ns`."""
        self._call_times_ns += call_times_ns
        spans = self._new_spans(seen_since_ns, until_ns)
        if spans:
            self.usual_ns, self.usual_calls = median_low(self._lengths_ns or [0]), median_low(self._calls)
        del self._call_times_ns[:-MAX_CALL_TIMES]
        found = []
        for before, end, calls in spans:
            steps, length_ns = end.number - before.number, end.time_ns - before.time_ns
            expected_ns = self._expected_waits.total_ns(before.time_ns, end.time_ns)
            lost_ns = length_ns - expected_ns - steps * self.usual_ns
            is_usual_work = calls <= OTHER_WORK_RATIO * max(1, self.usual_calls)
            is_ordinary = is_usual_work and end.number >= WARM_UP_STEPS and before.time_ns >= seen_since_ns
            span = (before.number + 1, end.number, before.time_ns, end.time_ns)
            found.append(Step(*span, self.usual_ns, lost_ns, self._is_counted, is_ordinary))
        return found

    @property
    def _is_counted(self) -> bool:
        return self._steps.counting_rank is not None

    def _new_spans(self, seen_since_ns: int, until_ns: int) -> list[tuple[StepEnd, StepEnd, int]]:
        """Returns each new step's two ends and its calls. Step 0 begins with the first event."""
        if self._steps.history.ends is not self._ends:  # the steps are now counted in another way
            self._ends, self.previous = self._steps.history.ends, None
            self._lengths_ns.clear()
            self._calls.clear()
        number, spans = self.previous.number if self.previous else -1, []
        new = list(takewhile(lambda end: end.number > number, reversed(self._ends)))
        for end in takewhile(lambda end: end.time_ns <= until_ns, reversed(new)):
            before, self.previous = self.previous, end
            del self._call_times_ns[: (calls := bisect_right(self._call_times_ns, end.time_ns))]
            if before is None and end.number == 0 and self._is_counted:
                before = StepEnd(-1, min(seen_since_ns, end.time_ns))
            if before is None or end.time_ns <= seen_since_ns:
                continue
            steps = end.number - before.number
            spans.append((before, end, calls // steps))
            self._calls.append(calls // steps)
            if end.number:
                self._lengths_ns.append((end.time_ns - before.time_ns) // steps)
        return spans
