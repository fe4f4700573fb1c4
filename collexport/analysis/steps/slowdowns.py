"""Finds out whether the steps take lastingly longer than they did in this run, for the same work."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from collexport.analysis import thresholds
from collexport.analysis.steps.history import UNMERGED_PERIODS
from collexport.analysis.steps.period import Period, Split, Sums, Work
from collexport.analysis.thresholds import MIN_REPEATS, STANDARD_ERRORS
from collexport.report import SHARES, Share

# Each third of a slowdown must be slow, and has at least two periods.
MIN_PERIODS = 6
# Smaller calls carry metrics or pickled objects, whose sizes say nothing of the work.
MIN_TENSOR_BYTES = 1024


@dataclass(frozen=True)
class Slowdown:
    first: Period
    before_ns: float  # the step time
    now_ns: float
    growth_ns: dict[Share, float]  # of each share, in a step
    share_error: float  # the most that the standard error of a sampled share can be
    starved_ns: float  # how much longer a step now waits for cores
    length_ns: int  # of the steps that show it

    @property
    def lost_fraction(self) -> float:
        return 1 - self.before_ns / self.now_ns


class StepTimes:
    """Compares ranges of a run's periods by their step times. Breaks count only while they are frequent."""

    def __init__(self, periods: Sequence[Period]) -> None:
        latest = [period.sums for period in periods[-UNMERGED_PERIODS // 2 :]]
        steps, steady = sum(each.steps for each in latest), sum(each.steady_steps for each in latest)
        with_breaks = steps - steady > thresholds.BREAK_SHARE * steps
        self._periods = [period for period in periods if with_breaks or period.sums.steady_steps]
        sums = [period.sums for period in self._periods]
        counted = [(s.steps, s.length_ns) if with_breaks else (s.steady_steps, s.steady_ns) for s in sums]
        self._steps = list(accumulate((steps for steps, _ in counted), initial=0))
        self._times_ns = list(accumulate((time_ns for _, time_ns in counted), initial=0))
        self._counts = list(accumulate((each.periods for each in sums), initial=0))
        self._noise = _noise([time_ns / steps for steps, time_ns in counted[-UNMERGED_PERIODS:]])
        self._with_breaks = with_breaks
        self._baselines: dict[range, range | None] = {}

    def best_ns(self) -> float | None:
        """Returns the step time of the best steady range that had the same work as the latest steps."""
        recent = next(self._recent_ranges(), range(len(self._periods)))
        if not recent:
            return None
        return min(self._step_ns(each) for each in (recent, self._baseline(recent) or recent))

    def slowdown(self, least: float, is_active: bool) -> Slowdown | None:
        """`least` is the smallest lost share to report. A noisy job needs a longer range to show it."""
        needed = -math.log(1 - min(0.9, least) * (thresholds.HYSTERESIS if is_active else 1))
        for recent in self._recent_ranges():
            if (before := self._baseline(recent)) is None:
                return None
            before_ns, now_ns, size = self._sustained_ns(before), self._step_ns(recent), len(recent)
            growth, error = math.log(now_ns / before_ns), math.hypot(*map(self._error, (before, recent)))
            thirds = [recent[size * n // 3 : size * (n + 1) // 3] for n in range(3)]
            growths = [math.log(self._step_ns(third) / before_ns) for third in thirds]
            if growth < needed or growths[-1] + self._error(thirds[-1]) < needed / 2:
                return None
            first = self._change_point(before, before_ns, now_ns)
            is_clear = growth >= max(needed + STANDARD_ERRORS * error, thresholds.SLOWDOWN_ERRORS * error)
            has_lasted = first <= recent.start and min(growths) >= thresholds.HYSTERESIS * needed
            if is_active or (is_clear and has_lasted):
                return self._describe(self._periods[first], before, recent)
        return None

    def _recent_ranges(self) -> Iterator[range]:
        periods, size = self._periods, MIN_PERIODS
        while size <= len(periods) and periods[-1].end_ns - periods[-size].begin_ns < thresholds.SLOWDOWN_NS:
            size += 1
        sizes = (size * 2**power for power in range(3))
        return (range(len(periods) - size, len(periods)) for size in sizes if size <= len(periods))

    def _baseline(self, recent: range) -> range | None:
        """A short range can be fast by chance, so ranges are ranked by what they take at most."""
        if recent in self._baselines:
            return self._baselines[recent]
        ranges, size = [], thresholds.MIN_BASELINE_PERIODS
        while size <= recent.start:
            ranges += [range(end - size, end) for end in range(recent.start, size - 1, -(size // 2))]
            size *= 2
        ranges = sorted(filter(self._is_steady, ranges), key=self._log_upper_bound)
        work, now_ns = self._work(recent), self._step_ns(recent)
        alike = (r for r in ranges if _is_alike(self._work(r), work, now_ns / self._sustained_ns(r)))
        return self._baselines.setdefault(recent, next(alike, None))

    def _is_steady(self, periods: range) -> bool:
        """Where breaks were frequent, the steps without them would show a pace that the job never had."""
        first, last = self._periods[periods.start], self._periods[periods.stop - 1]
        steps = last.first_step + last.sums.steps - first.first_step
        left_out = steps - (self._steps[periods.stop] - self._steps[periods.start])
        return left_out <= max(1, thresholds.BREAK_SHARE * steps)

    def _log_upper_bound(self, periods: range) -> float:
        return math.log(self._sustained_ns(periods)) + thresholds.SLOWDOWN_ERRORS * self._error(periods)

    def _change_point(self, before: range, before_ns: float, now_ns: float) -> int:
        """Returns the period from which on the steps are mostly above the first quarter of their growth."""
        growth_ns, indices = now_ns - before_ns, range(len(self._periods) - 1, before.stop - 1, -1)
        parts = ((self._step_ns(range(i, i + 1)) - before_ns) / growth_ns for i in indices)
        scores = accumulate(min(0.25, max(-0.25, part - 0.25)) for part in parts)
        return max(zip(scores, indices, strict=True))[1]

    def _describe(self, first: Period, before: range, recent: range) -> Slowdown:
        before_ns, now_ns = self._sustained_ns(before), self._step_ns(recent)
        then, now = map(self._split, (before, recent))
        growth_ns = {name: now.share(name) * now_ns - then.share(name) * before_ns for name in SHARES}
        starved_ns = now.share("cpu_starved") * now_ns - then.share("cpu_starved") * before_ns
        length_ns = self._times_ns[recent.stop] - self._times_ns[recent.start]
        error = 0.5 / math.sqrt(max(1, min(then.samples, now.samples)))
        return Slowdown(first, before_ns, now_ns, growth_ns, error, max(0.0, starved_ns), length_ns)

    def _step_ns(self, periods: range) -> float:
        time_ns = self._times_ns[periods.stop] - self._times_ns[periods.start]
        return time_ns / (self._steps[periods.stop] - self._steps[periods.start])

    def _sustained_ns(self, periods: range) -> float:
        """Returns the step time of the slower half, since a range may hold the end of another phase."""
        middle = len(periods) // 2
        return max(self._step_ns(periods[:middle]), self._step_ns(periods[middle:]))

    def _error(self, periods: range) -> float:
        """Returns the relative standard error of the range's step time."""
        return self._noise / math.sqrt(self._counts[periods.stop] - self._counts[periods.start])

    def _split(self, periods: range) -> Split:
        return Split.of(each.split for each in self._counted(periods))

    def _work(self, periods: range) -> Work:
        return Work.of(each.work for each in self._counted(periods))

    def _counted(self, periods: range) -> list[Sums]:
        """If breaks are left out of the step time, so are the periods with one here, unless all have."""
        sums = [self._periods[index].sums for index in periods]
        return [each for each in sums if self._with_breaks or each.steady_steps == each.steps] or sums


def _noise(step_times: Sequence[float]) -> float:
    """Returns the relative scatter between periods. The largest changes may be real, so they are capped."""
    changes = sorted(abs(math.log(later / earlier)) for earlier, later in pairwise(step_times))
    if not changes:
        return 0.0
    most = changes[(len(changes) - 1) * 9 // 10]
    return math.sqrt(sum(min(change, most) ** 2 for change in changes) / (2 * len(changes)))


def _is_alike(before: Work, now: Work, time_ratio: float) -> bool:
    """Returns False if the calls or the model's inputs have changed enough to explain the step time."""
    if not (before.rank_steps and now.rank_steps):
        return True
    amounts = [(before.calls.total() / before.rank_steps, now.calls.total() / now.rank_steps)]
    for kind, calls in (before.calls & now.calls).items():
        sizes = before.nbytes[kind] / before.calls[kind], now.nbytes[kind] / now.calls[kind]
        if 2 * calls >= min(before.rank_steps, now.rank_steps) and max(sizes) >= MIN_TENSOR_BYTES:
            amounts.append(sizes)
    for module, count in (before.inputs + now.inputs).most_common(1):
        if before.inputs[module] and now.inputs[module]:
            amounts.append((_mean_input(before, module), _mean_input(now, module)))
        elif count >= MIN_REPEATS:
            return False
    tolerance = thresholds.WORK_SHARE * max(abs(math.log(time_ratio)), thresholds.WORK_SHARE)
    return all(max(pair) <= math.exp(tolerance) * min(pair) for pair in amounts)


def _mean_input(work: Work, module: int) -> float:
    return work.elements[module] / work.inputs[module]
