"""Chooses the slow steps that get a span, and gathers what is known of where their time went."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import pairwise, takewhile
from statistics import median_low
from typing import NamedTuple

from collexport.analysis.example_collective import MIN_COSTLY_NS
from collexport.analysis.steps.analysis import StepAnalysis
from collexport.analysis.steps.period import Period, Sums, total
from collexport.analysis.stragglers.graph.matching import Collective
from collexport.analysis.thresholds import BREAK_RATIO

# The usual step is the median of this many.
COMPARED_STEPS = 64
# At most this many delays wait for the end of their period.
MAX_DELAYS = 4096


class SlowStep(NamedTuple):
    number: int | None
    begin_ns: int
    end_ns: int
    usual_ns: int
    period: Sums  # of this step and its neighbours, since time is not split step by step
    delays_ns: Counter[int]  # what each rank's late arrivals in this step have cost


def step_number(steps: StepAnalysis, time_ns: int) -> int | None:
    """The rhythm of the calls would give other numbers than the job's own, so it gives none."""
    return None if steps.counting_rank is None else steps.history.number_at(time_ns)


class SlowStepChoice:
    """Picks only the longest step of a period, which limits the rate to one a second."""

    def __init__(self) -> None:
        self._analysed_ns = self._done_ns = 0
        self._lengths_ns: deque[int] = deque(maxlen=COMPARED_STEPS)
        self._delays: deque[tuple[int, int, int]] = deque(maxlen=MAX_DELAYS)  # time, rank and length

    def choose(self, steps: StepAnalysis, analysed: Iterable[Collective], last: bool) -> list[SlowStep]:
        """A wait at a period's end counts in the next, so the analysis must have passed that one too."""
        for collective in analysed:
            time_ns = collective.last_arrival.start_ns
            self._analysed_ns = max(self._analysed_ns, time_ns)
            if collective.late_rank is not None and collective.delay_ns >= MIN_COSTLY_NS:
                self._delays.append((time_ns, collective.late_rank, collective.delay_ns))
        chosen: list[SlowStep] = []
        periods = [period for period in steps.history.since(self._done_ns) if period.end_ns > self._done_ns]
        for pair in (periods[index : index + 2] for index in range(len(periods))):
            if last or (len(pair) == 2 and pair[1].end_ns <= self._analysed_ns):
                self._done_ns = pair[0].end_ns
                chosen += self._slowest(steps, *pair)
        return chosen

    def _slowest(self, steps: StepAnalysis, period: Period, *later: Period) -> Iterator[SlowStep]:
        ends = takewhile(lambda end: end.time_ns >= period.begin_ns, reversed(steps.history.ends))
        timed = [
            (end.time_ns - before.time_ns, end.time_ns)
            for end, before in pairwise(ends)
            if end.time_ns <= period.end_ns and end.number == before.number + 1
        ]
        if not timed:
            return
        self._lengths_ns.extend(length_ns for length_ns, _ in reversed(timed))
        (length_ns, end_ns), usual_ns = max(timed), median_low(self._lengths_ns)
        if length_ns > BREAK_RATIO * usual_ns:
            begin_ns, delays_ns = end_ns - length_ns, Counter[int]()
            for time_ns, rank, delay_ns in self._delays:
                if begin_ns < time_ns <= end_ns:
                    delays_ns[rank] += delay_ns
            around = total([period, *later])
            yield SlowStep(step_number(steps, end_ns), begin_ns, end_ns, usual_ns, around, delays_ns)
