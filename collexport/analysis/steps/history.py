"""Keeps a run's steps: the latest one by one, and all of them in a bounded number of periods."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable
from operator import attrgetter
from statistics import median_low

from collexport.analysis.counters import Durations
from collexport.analysis.steps.period import Period
from collexport.analysis.thresholds import BREAK_RATIO, BUCKET_NS
from collexport.protocol.events import StepEnd

MAX_PERIODS = 240
# This many of the latest periods are never merged.
UNMERGED_PERIODS = 120
MAX_ENDS = 4096
# A step is compared with those of its period, and with this many before, to see whether it is a break.
COMPARED_STEPS = 9
_BEGIN, _TIME = attrgetter("begin_ns"), attrgetter("time_ns")


class StepHistory:
    """A step lasts from the end of the one before it, so a run's first step has no duration."""

    def __init__(self) -> None:
        self.durations = Durations()  # of all steps; these only grow
        self.restart()

    def restart(self) -> None:
        """Forgets the steps so far, since the following ones are counted in another way."""
        self.ends: deque[StepEnd] = deque(maxlen=MAX_ENDS)
        self.periods: list[Period] = []
        self._copies: dict[tuple[int, int, int], Period] = {}  # most periods no longer change
        self._open: Period | None = None
        self._open_steps: list[tuple[int, int, bool]] = []  # count, length, and whether workers started
        self._latest_ns: deque[int] = deque(maxlen=COMPARED_STEPS)
        self._worker_starts: deque[int] = deque(maxlen=MAX_ENDS)

    @property
    def count(self) -> int:
        return self.ends[-1].number + 1 if self.ends else 0

    def copy(self) -> "StepHistory":
        """Returns the steps with their times and their split, in a history that stays as it is."""
        earlier, other = self._copies, StepHistory()
        keys = ((p.begin_ns, p.sums.length_ns, p.sums.split.total_ns) for p in self.periods)
        self._copies = {
            key: earlier.get(key) or p.outline() for key, p in zip(keys, self.periods, strict=True)
        }
        other.periods, other.ends = list(self._copies.values()), self.ends.copy()
        other._open = self._open and Period(self._open.begin_ns, self._open.first_step)
        return other

    def add_worker_starts(self, times_ns: Iterable[int]) -> None:
        self._worker_starts.extend(times_ns)

    def add(self, end: StepEnd) -> None:
        """Takes the end of a step. If numbers are missing before it, those steps share the time."""
        if self.ends and (end.number <= self.ends[-1].number or end.time_ns <= self.ends[-1].time_ns):
            return
        started_workers = False
        while self._worker_starts and self._worker_starts[0] <= end.time_ns:
            started_workers = bool(self._worker_starts.popleft())
        if self._open is None:
            self._open = Period(end.time_ns, end.number + 1)
        else:
            steps, length_ns = end.number - self.ends[-1].number, end.time_ns - self.ends[-1].time_ns
            self._open_steps.append((steps, length_ns, started_workers))
            self.durations.add_duration(length_ns // steps, steps)
            if end.time_ns - self._open.begin_ns >= BUCKET_NS:
                self.close_period()
        self.ends.append(end)

    def close_period(self) -> None:
        """Ends the open period with its latest step, however short it is."""
        if (period := self._open) is None or not self._open_steps:
            return
        own_ns = [length_ns // steps for steps, length_ns, _ in self._open_steps]
        sums, usual_ns = period.sums, median_low([*self._latest_ns, *own_ns])
        self._latest_ns.extend(own_ns)
        for steps, length_ns, started_workers in self._open_steps:
            sums.steps, sums.length_ns = sums.steps + steps, sums.length_ns + length_ns
            sums.worker_start_ns += max(0, length_ns - steps * usual_ns) * started_workers
            if length_ns <= BREAK_RATIO * usual_ns * steps:
                sums.steady_steps, sums.steady_ns = sums.steady_steps + steps, sums.steady_ns + length_ns
        sums.periods = 1
        self.periods.append(period)
        self._open, self._open_steps = Period(period.end_ns, period.first_step + sums.steps), []
        if len(self.periods) > MAX_PERIODS:
            self._merge_shortest()

    def period_at(self, time_ns: int) -> Period | None:
        """Returns the period that holds this time, which may be the open one."""
        if self._open is not None and time_ns > self._open.begin_ns:
            return self._open
        index = bisect_left(self.periods, time_ns, key=_BEGIN)
        return self.periods[index - 1] if index else None

    def since(self, time_ns: int) -> list[Period]:
        """Returns the closed periods that end after this time."""
        return self.periods[max(0, bisect_right(self.periods, time_ns, key=_BEGIN) - 1) :]

    def number_at(self, time_ns: int) -> int | None:
        """Returns the step that was running at this time. Long ago, it is an estimate."""
        if not self.ends:
            return None
        index = bisect_left(self.ends, time_ns, key=_TIME)
        if index:
            return self.ends[index - 1].number + 1
        if (period := self.period_at(time_ns)) is None:
            return self.periods[0].first_step - 1 if self.periods else self.ends[0].number
        return (
            period.first_step + (time_ns - period.begin_ns - 1) * period.sums.steps // period.sums.length_ns
        )

    def _merge_shortest(self) -> None:
        old = self.periods[:-UNMERGED_PERIODS]
        index = min(range(len(old) - 1), key=lambda i: old[i].sums.periods + old[i + 1].sums.periods)
        merged = old[index].sums
        merged.add(self.periods.pop(index + 1).sums)
        merged.places.clear()  # only recent ones are shown, and the lines of a whole run have no bound
