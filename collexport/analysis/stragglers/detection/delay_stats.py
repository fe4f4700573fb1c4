"""Sums up a culprit's delays over a window."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import itemgetter

from collexport.analysis.stragglers.detection.delay_history import DelayBucket

# How many episodes make a repetition. A pause is direct evidence, so it needs fewer.
GC_REPEATS = 3
OTHER_REPEATS = 4
# So do delays whose sizes and gaps differ by no more than this factor.
REGULAR_RATIO = 1.3
# A pipeline's delay is steady if it adds up to this share of what it would with that size in every step.
STEADY_SHARE = 0.85
# Full collections and checkpoints can be long and rare, so their repetition may take this many windows.
REMEMBERED_WINDOWS = 3
# No episode counts for more than this many times the last of those, so a one-off counts for little.
OUTLIER_RATIO = 2
# The episodes by which we tell since when a fault has lasted hold at least this share of its loss.
MIN_NOTABLE_SHARE = 0.2
# A delay is over when it is overdue by this factor, but within these shares of the window.
TURN_SLACK = 1.5
MIN_PATIENCE, MAX_PATIENCE = 0.5, 0.85
# Until this share of the window has passed, we wait to see whether what has happened repeats.
YOUNG_SPAN = 1 / 4
# A fault began within the window if that fits its losses this much better than a steady one does.
ONSET_RATIO = 1.1


@dataclass(frozen=True)
class Window:
    end_ns: int
    length_ns: int
    since_ns: int  # later than a length ago while the job or the fault is young
    observed_ns: int
    min_lost_fraction: float
    is_whole: bool = False  # it holds all of a job that is over, so a fault that had stopped counts too

    @property
    def is_young(self) -> bool:
        return self.observed_ns < YOUNG_SPAN * self.length_ns

    def within(self, episodes: Iterable[DelayBucket]) -> list[DelayBucket]:
        return [episode for episode in episodes if episode.first_ns >= self.since_ns]

    def last(self, share: float) -> "Window":
        length_ns = int(share * self.length_ns)
        since_ns = max(self.since_ns, self.end_ns - length_ns)
        return replace(self, since_ns=since_ns, observed_ns=min(self.observed_ns, length_ns))


class DelayComponent:
    """The part of an account that is GC, or the part that is not."""

    def __init__(self, amounts: list[tuple[DelayBucket, int]], repeats: int, window: Window) -> None:
        inside = [(episode, amount) for episode, amount in amounts if episode.first_ns >= window.since_ns]
        self.raw_ns = sum(amount for _, amount in inside)
        self.delay_ns = _delay_ns(inside)
        flushes = [episode.flush for episode, _ in inside if episode.flush]
        self.pipeline_steps = steps = flushes[-1] - flushes[0] + 1 if flushes else 0
        self.is_steady = steps >= OTHER_REPEATS and self.raw_ns >= STEADY_SHARE * steps * self.delay_ns
        is_regular = _is_regular(inside)
        repeats = GC_REPEATS if is_regular else repeats
        for known in (inside, amounts):
            typical_ns = _typical_ns(known, repeats)
            self.capped = [(episode, min(amount, OUTLIER_RATIO * typical_ns)) for episode, amount in inside]
            self.repeated_ns = sum(amount for _, amount in self.capped)
            if 2 * self.repeated_ns >= self.raw_ns:
                break
        self.notable = _notable(known, typical_ns)
        self.lasted_ns = self.notable[-1].last_ns - self.notable[0].first_ns if self.notable else 0
        if is_regular:  # the last has its quiet time to come
            self.lasted_ns += min((b.first_ns - a.last_ns for a, b in pairwise(self.notable)), default=0)
        warm_up = sum(episode.is_warm_up for episode in self.notable)
        latest = self.notable[-OTHER_REPEATS:]
        keeps_its_beat = (
            len(latest) == OTHER_REPEATS and not latest[-1].is_warm_up and _is_evenly_spaced(latest)
        )
        self.outlives_warm_up = keeps_its_beat or len(self.notable) - warm_up + min(1, warm_up) >= repeats

        # A fault that has missed its turn has stopped, and need not wait until it has left the window.
        times = [episode.first_ns for episode in self.notable[-repeats:]]
        turn_ns = max((later - earlier for earlier, later in pairwise(times)), default=0)
        patience_ns = min(
            max(MIN_PATIENCE * window.length_ns, TURN_SLACK * turn_ns), MAX_PATIENCE * window.length_ns
        )
        self.current = bool(times) and (window.is_whole or window.end_ns - times[-1] <= patience_ns)


class DelayStats:
    def __init__(self, history: Sequence[DelayBucket], window: Window) -> None:
        self.history = history
        self.window = window
        self.episodes = window.within(history)
        self.gc = DelayComponent([(e, e.gc_ns) for e in history if e.gc_ns], GC_REPEATS, window)
        self.other = DelayComponent(
            [(e, e.other_ns) for e in history if e.other_ns],
            OTHER_REPEATS,
            window,
        )
        self.raw_ns = self.gc.raw_ns + self.other.raw_ns
        self.repeated_ns = self.gc.repeated_ns + self.other.repeated_ns

    def since_onset(self, settled_ns: int) -> "DelayStats":
        """Narrowed to the time since the fault began, which a whole window would dilute."""
        part = max(self.gc, self.other, key=lambda part: part.repeated_ns)
        notable = {id(episode) for episode in part.notable}
        best, window = ONSET_RATIO * part.repeated_ns**2 / self.window.observed_ns, self.window
        lost_ns = quiet_ns = count = 0
        last = later = None
        for episode, amount_ns in reversed(part.capped):
            lost_ns += amount_ns
            if id(episode) not in notable:
                continue
            quiet_ns += max(0, later.first_ns - episode.last_ns) if later else 0
            last, later, count = last or episode, episode, count + 1
            if count >= GC_REPEATS:
                # Each delay has a quiet time that goes with it, also the last.
                span_ns = max(settled_ns, last.last_ns + quiet_ns // (count - 1)) - episode.first_ns
                if 0 < span_ns < self.window.observed_ns and lost_ns**2 / span_ns > best:
                    best = lost_ns**2 / span_ns
                    window = replace(self.window, since_ns=episode.first_ns, observed_ns=span_ns)
        return self if window is self.window else DelayStats(self.history, window)

    def after(self, span_ns: int) -> "DelayStats":
        """From the first episode this far into its window; itself if that leaves under a third."""
        window = self.window
        end_ns = window.since_ns + window.observed_ns
        since_ns = next((e.first_ns for e in self.episodes if e.first_ns > window.since_ns + span_ns), end_ns)
        if 3 * (end_ns - since_ns) < window.observed_ns:
            return self
        return DelayStats(self.history, replace(window, since_ns=since_ns, observed_ns=end_ns - since_ns))


def pooled(histories: Iterable[Sequence[DelayBucket]], window: Window) -> DelayStats:
    """Several culprits as one, so that a rough start that they share is not taken for a repetition."""
    merged: list[DelayBucket] = []
    for episode in sorted((e for history in histories for e in history), key=lambda e: e.first_ns):
        if not merged or (episode.first_ns > merged[-1].last_ns and episode.step != merged[-1].step):
            merged.append(DelayBucket(episode.first_ns, episode.last_ns, episode.step, episode.is_warm_up))
        merged[-1].gc_ns += episode.gc_ns
        merged[-1].other_ns += episode.other_ns
    return DelayStats(merged, window)


def _delay_ns(amounts: list[tuple[DelayBucket, int]]) -> int:
    """The size of the delays, one per step, of which the sum mostly consists.

    One long batch slows all its microbatches, so those of a pipeline's step are one delay.
    """
    of_step = Counter[int]()
    for episode, ns in amounts:
        of_step[episode.flush] += ns
    weighted = sum(
        ns * (min(ns, e.worst_step_ns) + (of_step[e.flush] - ns if e.flush else 0)) for e, ns in amounts
    )
    return weighted // max(1, of_step.total())


def _is_regular(amounts: list[tuple[DelayBucket, int]]) -> bool:
    """Whether the three largest are alike and evenly spaced, which unrelated one-offs are not."""
    largest = heapq.nlargest(3, (pair for pair in amounts if not pair[0].is_warm_up), key=itemgetter(1))
    if not _are_alike(largest) and _share_a_line([episode for episode, _ in largest[:2]]):
        # Two at one line are no evaluation and checkpoint, so a third like them may be in the warm-up.
        largest = heapq.nlargest(3, amounts, key=itemgetter(1))
        return sum(episode.is_warm_up for episode, _ in largest) == 1 and _are_alike(largest)
    return _are_alike(largest)


def _are_alike(largest: list[tuple[DelayBucket, int]]) -> bool:
    if len(largest) < 3 or largest[0][1] > REGULAR_RATIO * largest[-1][1]:
        return False
    return _is_evenly_spaced([episode for episode, _ in largest])


def _share_a_line(episodes: list[DelayBucket]) -> bool:
    lines = {episode.line for episode in episodes}
    return len(episodes) > len(lines) and None not in lines


def _is_evenly_spaced(episodes: list[DelayBucket]) -> bool:
    gaps = [
        later - earlier for earlier, later in pairwise(sorted(e.worst_at_ns or e.last_ns for e in episodes))
    ]
    return max(gaps) <= REGULAR_RATIO * min(gaps)


def _notable(amounts: list[tuple[DelayBucket, int]], typical_ns: int) -> list[DelayBucket]:
    """The large ones; but a few of those do not hide a steady loss that costs much more."""
    capped = [(episode, min(amount, OUTLIER_RATIO * typical_ns)) for episode, amount in amounts]
    needed_ns, least_ns = MIN_NOTABLE_SHARE * sum(ns for _, ns in capped), typical_ns / OUTLIER_RATIO
    while sum(ns for _, ns in capped if ns >= least_ns) < needed_ns:
        least_ns /= OUTLIER_RATIO
    return [episode for episode, ns in capped if ns >= least_ns > 0]


def _typical_ns(amounts: list[tuple[DelayBucket, int]], repeats: int) -> int:
    """The largest amount that has come this often."""
    largest = heapq.nlargest(repeats, (amount for _, amount in amounts))
    return largest[-1] if len(largest) == repeats else 0
