"""Sums up an origin's delays over a window: how much repeats, since when, and whether it goes on."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from operator import itemgetter

from collexport.analysis.stragglers.detection.delay_history import DelayBucket

# This many buckets make a repetition. A pause is direct evidence, so it needs fewer.
GC_REPEATS = 3
OTHER_REPEATS = 4
# `GC_REPEATS` is also enough for delays whose sizes and gaps differ by no more than this factor.
REGULAR_RATIO = 1.3
# A pipeline's delay is steady if it adds up to this share of what it would with that size in every step.
STEADY_SHARE = 0.85
# Full collections and checkpoints can be long and rare, so their repetition may take this many windows.
REMEMBERED_WINDOWS = 3
# No bucket counts for more than this many times the largest that repeats, so a one-off counts for little.
OUTLIER_RATIO = 2
# The buckets that show how long a fault has lasted hold at least this share of its loss.
MIN_NOTABLE_SHARE = 0.2
# A delay is over when it is overdue by this factor, but within these shares of the window.
OVERDUE_RATIO = 1.5
MIN_TIMEOUT_SPAN, MAX_TIMEOUT_SPAN = 0.5, 0.85
# Until this share of the window has passed, we wait to see whether what has happened repeats.
YOUNG_SPAN = 1 / 4
# A fault began within the window if that fits its losses this much better than a steady one does.
ONSET_RATIO = 1.1


@dataclass(frozen=True)
class Window:
    """Describes the period that a verdict is about."""

    end_ns: int
    length_ns: int
    since_ns: int  # later than `end_ns - length_ns` while the job or the fault is young
    observed_ns: int
    min_lost_fraction: float
    is_whole_job: bool = False  # it holds all of a job that is over, so a fault that had stopped counts too

    @property
    def is_young(self) -> bool:
        return self.observed_ns < YOUNG_SPAN * self.length_ns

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

    def __init__(self, amounts: list[tuple[DelayBucket, int]], repeats: int, window: Window) -> None:
        self._window = window
        self._inside = inside = [pair for pair in amounts if pair[0].first_ns >= window.since_ns]
        self.raw_ns = sum(amount for _, amount in inside)
        self._is_regular = len(inside) >= GC_REPEATS and _is_regular(inside)
        self._repeats = GC_REPEATS if self._is_regular else repeats
        for known in (inside, amounts):
            self._known, self._typical_ns = known, _typical_ns(known, self._repeats)
            self._cap_ns = cap_ns = OUTLIER_RATIO * self._typical_ns
            self.repeated_ns = sum([ns if ns < cap_ns else cap_ns for _, ns in inside])
            if 2 * self.repeated_ns >= self.raw_ns:
                break

    @property
    def capped(self) -> list[tuple[DelayBucket, int]]:
        return [(bucket, min(amount, self._cap_ns)) for bucket, amount in self._inside]

    @cached_property
    def delay_ns(self) -> int:
        """Returns the size of one delay."""
        return _delay_ns(self._inside)

    @cached_property
    def notable(self) -> list[DelayBucket]:
        """Returns the buckets that are large enough to show when the fault was there."""
        return _notable(self._known, self._typical_ns)

    @property
    def pipeline_steps(self) -> int:
        flushes = [bucket.flush for bucket, _ in self._inside if bucket.flush]
        return flushes[-1] - flushes[0] + 1 if flushes else 0

    @property
    def is_steady(self) -> bool:
        steps = self.pipeline_steps
        return steps >= OTHER_REPEATS and self.raw_ns >= STEADY_SHARE * steps * self.delay_ns

    @property
    def lasted_ns(self) -> int:
        lasted_ns = self.notable[-1].last_ns - self.notable[0].first_ns if self.notable else 0
        if self._is_regular:  # the last delay, too, will be followed by a quiet time
            lasted_ns += min((b.first_ns - a.last_ns for a, b in pairwise(self.notable)), default=0)
        return lasted_ns

    @property
    def outlives_warm_up(self) -> bool:
        warm_up, latest = sum(bucket.is_warm_up for bucket in self.notable), self.notable[-OTHER_REPEATS:]
        is_periodic = len(latest) == OTHER_REPEATS and not latest[-1].is_warm_up and _is_evenly_spaced(latest)
        return is_periodic or len(self.notable) - warm_up + min(1, warm_up) >= self._repeats

    @property
    def is_ongoing(self) -> bool:
        """A fault that is overdue has stopped, and need not wait until it has left the window."""
        window, times = self._window, [bucket.first_ns for bucket in self.notable[-self._repeats :]]
        interval_ns = max((later - earlier for earlier, later in pairwise(times)), default=0)
        timeout_ns = max(MIN_TIMEOUT_SPAN * window.length_ns, OVERDUE_RATIO * interval_ns)
        timeout_ns = min(timeout_ns, MAX_TIMEOUT_SPAN * window.length_ns)
        return bool(times) and (window.is_whole_job or window.end_ns - times[-1] <= timeout_ns)


class DelayStats:
    def __init__(self, history: Sequence[DelayBucket], window: Window) -> None:
        self.history = history
        self.window = window
        self.buckets = window.within(history)
        self.gc = DelayComponent([(b, b.gc_ns) for b in history if b.gc_ns], GC_REPEATS, window)
        self.other = DelayComponent([(b, b.other_ns) for b in history if b.other_ns], OTHER_REPEATS, window)
        self.raw_ns = self.gc.raw_ns + self.other.raw_ns
        self.repeated_ns = self.gc.repeated_ns + self.other.repeated_ns

    def since_onset(self, finalized_ns: int) -> "DelayStats":
        """Returns the stats of the time since the fault began, which a whole window would dilute."""
        part = max(self.gc, self.other, key=lambda part: part.repeated_ns)
        notable = {id(bucket) for bucket in part.notable}
        best, window = ONSET_RATIO * part.repeated_ns**2 / self.window.observed_ns, self.window
        lost_ns = quiet_ns = count = 0
        last = later = None
        for bucket, amount_ns in reversed(part.capped):
            lost_ns += amount_ns
            if id(bucket) not in notable:
                continue
            quiet_ns += max(0, later.first_ns - bucket.last_ns) if later else 0
            last, later, count = last or bucket, bucket, count + 1
            if count >= GC_REPEATS:
                # Each delay has a quiet time that goes with it, also the last.
                span_ns = max(finalized_ns, last.last_ns + quiet_ns // (count - 1)) - bucket.first_ns
                if 0 < span_ns < self.window.observed_ns and lost_ns**2 / span_ns > best:
                    best = lost_ns**2 / span_ns
                    window = replace(self.window, since_ns=bucket.first_ns, observed_ns=span_ns)
        return self if window is self.window else DelayStats(self.history, window)

    def after(self, span_ns: int) -> "DelayStats":
        """Returns the stats without the window's first `span_ns`, unless that leaves under a third."""
        window = self.window
        end_ns = window.since_ns + window.observed_ns
        since_ns = next((b.first_ns for b in self.buckets if b.first_ns > window.since_ns + span_ns), end_ns)
        if 3 * (end_ns - since_ns) < window.observed_ns:
            return self
        return DelayStats(self.history, replace(window, since_ns=since_ns, observed_ns=end_ns - since_ns))


def pooled(histories: Iterable[Sequence[DelayBucket]], window: Window) -> DelayStats:
    """Treats several origins as one, so that a slow start that they share is not taken for a repetition."""
    merged: list[DelayBucket] = []
    for bucket in sorted((b for history in histories for b in history), key=lambda b: b.first_ns):
        if not merged or (bucket.first_ns > merged[-1].last_ns and bucket.step != merged[-1].step):
            merged.append(DelayBucket(bucket.first_ns, bucket.last_ns, bucket.step, bucket.is_warm_up))
        merged[-1].gc_ns += bucket.gc_ns
        merged[-1].other_ns += bucket.other_ns
    return DelayStats(merged, window)


def _delay_ns(amounts: list[tuple[DelayBucket, int]]) -> int:
    """Returns the size of the delays, one per step, of which the sum mostly consists.

    One long batch slows all its microbatches, so those of a pipeline's step are one delay.
    """
    of_step = Counter[int]()
    for bucket, ns in amounts:
        of_step[bucket.flush] += ns
    weighted = sum(
        ns * (min(ns, b.worst_step_ns) + (of_step[b.flush] - ns if b.flush else 0)) for b, ns in amounts
    )
    return weighted // max(1, of_step.total())


def _is_regular(amounts: list[tuple[DelayBucket, int]]) -> bool:
    """Returns whether the three largest are alike and evenly spaced, which unrelated one-offs are not."""
    largest = heapq.nlargest(3, (pair for pair in amounts if not pair[0].is_warm_up), key=itemgetter(1))
    if not _are_alike(largest) and _share_a_line([bucket for bucket, _ in largest[:2]]):
        # Two at the same line are not unrelated one-offs, so a third like them may lie in the warm-up.
        largest = heapq.nlargest(3, amounts, key=itemgetter(1))
        return sum(bucket.is_warm_up for bucket, _ in largest) == 1 and _are_alike(largest)
    return _are_alike(largest)


def _are_alike(largest: list[tuple[DelayBucket, int]]) -> bool:
    if len(largest) < 3 or largest[0][1] > REGULAR_RATIO * largest[-1][1]:
        return False
    return _is_evenly_spaced([bucket for bucket, _ in largest])


def _share_a_line(buckets: list[DelayBucket]) -> bool:
    lines = {bucket.line for bucket in buckets}
    return len(buckets) > len(lines) and None not in lines


def _is_evenly_spaced(buckets: list[DelayBucket]) -> bool:
    times_ns = sorted(bucket.worst_at_ns or bucket.last_ns for bucket in buckets)
    gaps = [later - earlier for earlier, later in pairwise(times_ns)]
    return max(gaps) <= REGULAR_RATIO * min(gaps)


def _notable(amounts: list[tuple[DelayBucket, int]], typical_ns: int) -> list[DelayBucket]:
    """Returns the large buckets, and smaller ones too if a steady loss costs much more than those."""
    capped = [(bucket, min(amount, OUTLIER_RATIO * typical_ns)) for bucket, amount in amounts]
    needed_ns, least_ns = MIN_NOTABLE_SHARE * sum(ns for _, ns in capped), typical_ns / OUTLIER_RATIO
    while sum(ns for _, ns in capped if ns >= least_ns) < needed_ns:
        least_ns /= OUTLIER_RATIO
    return [bucket for bucket, ns in capped if ns >= least_ns > 0]


def _typical_ns(amounts: list[tuple[DelayBucket, int]], repeats: int) -> int:
    """Returns the largest amount that has come this often."""
    return sorted([amount for _, amount in amounts])[-repeats] if len(amounts) >= repeats else 0
