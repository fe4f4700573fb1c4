"""Sums up an origin's delays over a window: how much repeats, since when, and whether it goes on."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from collexport.analysis import thresholds
from collexport.analysis.stragglers.detection.delay_history import DelayBucket
from collexport.analysis.thresholds import MIN_REPEATS, OUTLIER_RATIO


@dataclass(frozen=True)
class Window:
    """Describes the period that a verdict is about."""

    end_ns: int
    length_ns: int
    since_ns: int  # later than `end_ns - length_ns` while the job or the fault is young
    observed_ns: int
    min_lost_fraction: float
    is_whole_job: bool = False  # it holds all of a job that is over, so a fault that had stopped counts too

    def within(self, buckets: Iterable[DelayBucket]) -> list[DelayBucket]:
        return [bucket for bucket in buckets if bucket.first_ns >= self.since_ns]

    def last(self, share: float) -> "Window":
        length_ns = int(share * self.length_ns)
        since_ns = max(self.since_ns, self.end_ns - length_ns)
        return replace(self, since_ns=since_ns, observed_ns=min(self.observed_ns, length_ns))


class DelayComponent:
    """Describes either the GC delays of an origin, or its other delays.

    `raw_ns` is their sum in the window, and `repeated_ns` that sum with outliers capped. For most origins
    a verdict needs no more than those two, so the rest is computed on demand.
    """

    def __init__(self, history: Sequence[DelayBucket], is_gc: bool, window: Window) -> None:
        self.is_gc, self._window = is_gc, window
        self.remembered = [(b, ns) for b in history if (ns := b.gc_ns if is_gc else b.other_ns)]
        self.inside = inside = [pair for pair in self.remembered if pair[0].first_ns >= window.since_ns]
        self.raw_ns = sum(ns for _, ns in inside)
        # Delays that do not repeat within the window may be the latest of some rare ones.
        for known in (inside, self.remembered):
            self._known, largest = known, heapq.nlargest(MIN_REPEATS, (ns for _, ns in known))
            self._typical_ns = largest[-1] if len(largest) == MIN_REPEATS else 0
            self.repeated_ns = sum([min(ns, OUTLIER_RATIO * self._typical_ns) for _, ns in inside])
            if 2 * self.repeated_ns >= self.raw_ns:
                break

    @property
    def capped(self) -> list[tuple[DelayBucket, int]]:
        return [(bucket, min(ns, OUTLIER_RATIO * self._typical_ns)) for bucket, ns in self.inside]

    @cached_property
    def notable(self) -> list[tuple[DelayBucket, int]]:
        """Returns the buckets that are large enough to show when the fault was there."""
        return [(bucket, ns) for bucket, ns in self._known if OUTLIER_RATIO * ns >= self._typical_ns > 0]

    @cached_property
    def is_regular(self) -> bool:
        """Returns whether the latest delays are alike and evenly spaced, which unrelated ones are not."""
        latest = self.notable[-MIN_REPEATS:]
        sizes = [ns for bucket, amount in latest for ns in (amount, min(amount, bucket.worst_step_ns))]
        return _are_alike(sizes) and self.are_evenly_spaced(MIN_REPEATS, thresholds.REGULAR_RATIO)

    @property
    def is_steady(self) -> bool:
        """Returns whether the latest steps have all had about the same delay."""
        (first, _), *later = latest = self.notable[-MIN_REPEATS:]
        sizes = [min(ns, bucket.worst_step_ns) for bucket, ns in latest]
        every_step_ns = (later[-1][0].step - first.step) * sizes[0]
        return _are_alike(sizes) and _are_alike([every_step_ns, sum(ns for _, ns in later)])

    def are_evenly_spaced(self, count: int, ratio: float) -> bool:
        gaps = [b.worst_at_ns - a.worst_at_ns for (a, _), (b, _) in pairwise(self.notable[-count:])]
        return len(gaps) == count - 1 and max(gaps) <= ratio * min(gaps)

    def has_lasted(self, names_ranks: bool) -> bool:
        """A pause is direct evidence, and regular delays are no one-offs. Others need more proof."""
        buckets = [bucket for bucket, _ in self.notable]
        is_direct = self.is_gc or self.is_regular or self.are_evenly_spaced(MIN_REPEATS + 1, OUTLIER_RATIO)
        repeats = len(buckets) - (0 if is_direct else max(0, sum(b.is_warm_up for b in buckets) - 1))
        lasting_ns = thresholds.LASTING_SPAN * self._window.length_ns / (1 + self.is_gc)
        has_repeated = repeats >= MIN_REPEATS + (names_ranks and not is_direct)
        return has_repeated and buckets[-1].last_ns - buckets[0].first_ns >= lasting_ns

    @property
    def began_ns(self) -> int:
        """Follows the notable delays back, also before the window, for as long as none was overdue."""
        times = [bucket.worst_at_ns for bucket, _ in self.notable]
        began_ns, timeout_ns = times[0], thresholds.OVERDUE_RATIO * max(b - a for a, b in pairwise(times))
        for bucket, ns in reversed(self.remembered):
            if OUTLIER_RATIO * ns >= self._typical_ns and 0 < began_ns - bucket.worst_at_ns <= timeout_ns:
                began_ns = bucket.worst_at_ns
        return began_ns

    @property
    def is_ongoing(self) -> bool:
        """A fault that is overdue has stopped, and need not wait until it has left the window."""
        window, times = self._window, [bucket.first_ns for bucket, _ in self.notable[-MIN_REPEATS:]]
        gap_ns = max((later - earlier for earlier, later in pairwise(times)), default=0)
        timeout_ns = max(thresholds.QUIET_SPAN * window.length_ns, thresholds.OVERDUE_RATIO * gap_ns)
        return bool(times) and (window.is_whole_job or window.end_ns - times[-1] <= timeout_ns)


class DelayStats:
    def __init__(self, history: Sequence[DelayBucket], window: Window) -> None:
        self.history = history
        self.window = window
        self.buckets = window.within(history)
        self.gc, self.other = DelayComponent(history, True, window), DelayComponent(history, False, window)
        self.raw_ns = self.gc.raw_ns + self.other.raw_ns
        self.repeated_ns = self.gc.repeated_ns + self.other.repeated_ns

    def part(self, is_gc: bool) -> DelayComponent:
        return self.gc if is_gc else self.other

    def since_onset(self, finalized_ns: int) -> "DelayStats":
        """Returns the stats of the time since the fault began, which a whole window would dilute."""
        part = self.part(self.gc.repeated_ns >= self.other.repeated_ns)
        notable, windows = {id(bucket) for bucket, _ in part.notable}, []
        lost_ns = quiet_ns = count = 0
        last = later = None
        for bucket, amount_ns in reversed(part.capped):
            lost_ns += amount_ns
            if id(bucket) in notable:
                quiet_ns += max(0, later.worst_at_ns - bucket.last_ns) if later else 0
                last, later, count = last or bucket, bucket, count + 1
                if count >= MIN_REPEATS:  # each delay has a quiet time that goes with it, also the last
                    span_ns = max(finalized_ns, last.last_ns + quiet_ns // (count - 1)) - bucket.worst_at_ns
                    windows.append((lost_ns**2 / span_ns, bucket.first_ns, span_ns))
        if not windows:
            return self
        is_later = max(windows)[0] > thresholds.ONSET_RATIO * windows[-1][0]
        _, since_ns, span_ns = max(windows) if is_later else windows[-1]
        return DelayStats(self.history, replace(self.window, since_ns=since_ns, observed_ns=span_ns))

    def after(self, span_ns: int) -> "DelayStats":
        """Returns the stats without the window's first `span_ns`, unless that leaves under a third."""
        window, began_ns = self.window, self.buckets[0].worst_at_ns
        first = next((b for b in self.buckets if b.worst_at_ns > began_ns + span_ns), self.buckets[0])
        observed_ns = window.observed_ns - (first.worst_at_ns - began_ns)
        if 3 * observed_ns < window.observed_ns:
            return self
        return DelayStats(self.history, replace(window, since_ns=first.first_ns, observed_ns=observed_ns))

    def is_reportable(
        self, is_gc: bool, lost_ns: float, min_span: float, is_active: bool, names_ranks: bool = True
    ) -> bool:
        part, window = self.part(is_gc), self.window
        needed_ns = window.min_lost_fraction * max(window.observed_ns, min_span * window.length_ns)
        if is_active:
            return part.is_ongoing and lost_ns > thresholds.HYSTERESIS * needed_ns
        return part.is_ongoing and lost_ns > needed_ns and part.has_lasted(names_ranks)

    def is_plain(self, is_gc: bool, lost_ns: float) -> bool:
        """Returns whether the loss is regular and large, so that its steps are proof enough."""
        large_ns = thresholds.LARGE_RATIO * self.window.min_lost_fraction * self.window.observed_ns
        return lost_ns > large_ns and self.part(is_gc).is_regular and self.part(is_gc).is_ongoing


def _are_alike(sizes: Sequence[int]) -> bool:
    return bool(sizes) and max(sizes) <= thresholds.REGULAR_RATIO * min(sizes)


def pooled(histories: Iterable[Sequence[DelayBucket]], window: Window) -> DelayStats:
    """Treats several origins as one, so that a slow start that they share is not taken for a repetition."""
    merged: list[DelayBucket] = []
    for bucket in sorted((b for history in histories for b in history), key=lambda b: b.first_ns):
        if not merged or (bucket.first_ns > merged[-1].last_ns and bucket.step != merged[-1].step):
            merged.append(DelayBucket(bucket.first_ns, bucket.last_ns, bucket.step, bucket.is_warm_up))
            merged[-1].worst_at_ns = bucket.worst_at_ns
        merged[-1].gc_ns += bucket.gc_ns
        merged[-1].other_ns += bucket.other_ns
        merged[-1].worst_step_ns += bucket.worst_step_ns
    return DelayStats(merged, window)
