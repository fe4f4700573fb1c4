"""Lays out the page's charts of the steps: their time and its split, now and over the whole run."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from statistics import median_low
from typing import NamedTuple

from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.steps.messages import step_time
from collexport.analysis.steps.period import Period, Split
from collexport.export.heat_map import time_at
from collexport.export.page.charts import Bar
from collexport.export.text import MIN_SHOWN_SHARE, in_words
from collexport.protocol.events import SECOND_NS
from collexport.report import Report, Share

MAX_COLUMNS = 60
AXIS_INTERVALS = 4
# A column is cut off if it is this many times as high as the latest, and as any phase. Start-up gives such.
MAX_HEIGHT_RATIO = 2
# A phase has more columns than this, or else is half of a short run.
PHASE_COLUMNS = 4
# The scale ends at one of these, times a power of ten.
ROUND_NUMBERS = (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10)


class Column(NamedTuple):
    """Holds some periods. `begin`, `end` and `height` are shares of the chart's size."""

    begin: float
    end: float
    height: float  # of the steady step time
    with_breaks: float  # the height of the mean step time
    is_cut_off: bool
    tooltip: str
    split: list[Bar]  # from the bottom up; empty if it is not known


class StepChart(NamedTuple):
    columns: list[Column]
    top_seconds: float
    axis: list[tuple[str, int]]  # a time, and the step that was running
    onsets: list[tuple[float, int]]  # of each slowdown: its place, and its first step


def split_bars(shares: Iterable[tuple[Share, float]]) -> list[Bar]:
    """The shares that are large enough to show fill the whole length."""
    shown = {name: share for name, share in shares if share > MIN_SHOWN_SHARE}
    edges = pairwise(edge / (sum(shown.values()) or 1) for edge in accumulate(shown.values(), initial=0.0))
    return [
        Bar(name, *own, f"{shown[name]:.0%} {in_words(name)}") for name, own in zip(shown, edges, strict=True)
    ]


def step_chart(report: Report, history: LostTimeHistory) -> StepChart | None:
    """Return None unless there are two periods to compare."""
    if len(periods := history.steps.periods) < 2:
        return None
    begin_ns, end_ns = periods[0].begin_ns, periods[-1].end_ns

    def place(time_ns: int) -> float:
        return (time_ns - begin_ns) / (end_ns - begin_ns)

    def column(own: Sequence[Period], seconds: float | None) -> Column:
        split, mean = Split.of(period.sums.split for period in own), _mean_seconds(own)
        return Column(
            begin=place(own[0].begin_ns),
            end=place(own[-1].end_ns),
            height=min(1.0, (seconds or 0) / top_seconds),
            with_breaks=min(1.0, mean / top_seconds),
            is_cut_off=mean > top_seconds,
            tooltip=f"{time_at(history, own[0].begin_ns, begin_ns)}, {_describe(own, seconds)}",
            split=split_bars(split.shares().items()) if split.total_ns else [],
        )

    groups = list(_groups(periods))
    steady = list(map(_steady_seconds, groups))
    top_seconds = _top_seconds([seconds for seconds in steady if seconds], list(map(_mean_seconds, groups)))
    ticks_ns = [
        begin_ns + 1 + (end_ns - begin_ns - 1) * i // AXIS_INTERVALS for i in range(AXIS_INTERVALS + 1)
    ]
    slow_steps = [finding.evidence["step"] for finding in report.findings if finding.kind == "slowdown"]
    return StepChart(
        columns=list(map(column, groups, steady)),
        top_seconds=top_seconds,
        axis=[(time_at(history, ns, begin_ns), history.steps.number_at(ns) or 0) for ns in ticks_ns],
        onsets=[(place(ns), step) for step in slow_steps for ns in _begin_ns(periods, step)],
    )


def _groups(periods: Sequence[Period]) -> Iterator[list[Period]]:
    """A column's length doubles as the run goes on, so that the columns stay the same between reloads."""
    begin_ns, length_ns = periods[0].begin_ns, periods[-1].end_ns - periods[0].begin_ns
    column_ns = SECOND_NS << (length_ns // (MAX_COLUMNS * SECOND_NS)).bit_length()
    return (
        list(own) for _, own in groupby(periods, lambda period: (period.begin_ns - begin_ns) // column_ns)
    )


def _steady_seconds(periods: Sequence[Period]) -> float | None:
    steps = sum(period.sums.steady_steps for period in periods)
    return sum(period.sums.steady_ns for period in periods) / steps / SECOND_NS if steps else None


def _mean_seconds(periods: Sequence[Period]) -> float:
    steps = sum(period.sums.steps for period in periods)
    return (periods[-1].end_ns - periods[0].begin_ns) / steps / SECOND_NS


def _top_seconds(steady: Sequence[float], means: Sequence[float]) -> float:
    """Breaks raise the scale only if most columns have them."""
    heights = steady or means
    of_phase = sorted(heights, reverse=True)[min(PHASE_COLUMNS, len(heights) // 2)]
    limit = MAX_HEIGHT_RATIO * max(of_phase, heights[-1])
    highest = max(median_low(means), *(height for height in heights if height <= limit))
    unit = 10.0 ** math.floor(math.log10(highest))
    return next((number * unit for number in ROUND_NUMBERS if number * unit >= highest), highest)


def _describe(periods: Sequence[Period], steady_seconds: float | None) -> str:
    first, count = periods[0].first_step, sum(period.sums.steps for period in periods)
    steps = f"steps {first:,} to {first + count - 1:,}" if count > 1 else f"step {first:,}"
    mean = step_time(_mean_seconds(periods))
    if steady_seconds and step_time(steady_seconds) != mean:
        return f"{steps}: {step_time(steady_seconds)}, or {mean} with the far longer ones"
    return f"{steps}: {mean}"


def _begin_ns(periods: Sequence[Period], step: int) -> Iterator[int]:
    """Yield about when this step began, if the periods hold it."""
    for period in periods:
        if 0 <= step - period.first_step < period.sums.steps:
            yield period.begin_ns + int((step - period.first_step) * period.sums.step_ns)
