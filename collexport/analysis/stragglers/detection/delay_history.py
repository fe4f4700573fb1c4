"""The charges of the latest windows, folded into a bounded number of sums."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from collexport.analysis.stragglers.attribution.delays import AttributedDelay, Culprit
from collexport.analysis.stragglers.attribution.profile import Profile
from collexport.analysis.stragglers.graph.segment import Segment, Slowdown
from collexport.protocol.events import SECOND_NS, Batch

# Delays count as separate only if they come in different steps and this far apart, so that one
# checkpoint with many collectives is a single episode.
EPISODE_NS = SECOND_NS
MIN_EPISODES_IN_WINDOW = 10
# Caches fill and kernels get compiled in a job's first steps: for this share of a window.
WARM_UP_SPAN = 1 / 12
MAX_LINES = 16
MAX_CHANNELS = 64


@dataclass
class Collections:
    """The GC pauses that were charged."""

    counts: Counter[int] = field(default_factory=Counter)  # by generation
    pause_ns: Counter[int] = field(default_factory=Counter)  # by generation
    line_ns: Counter[str] = field(default_factory=Counter)  # by the line that set the pause off


@dataclass
class SlowChannel:
    """The slow transfers of one group, or between two ranks."""

    latest: Slowdown
    excess_ns: int = 0


@dataclass
class DelayBucket:
    """What one culprit cost the job in about a second, or in one step if that is longer."""

    first_ns: int
    last_ns: int
    step: int
    is_warm_up: bool
    flush: int = 0
    gc_ns: int = 0
    other_ns: int = 0
    stage_ns: int = 0
    sole_ns: int = 0
    # The largest delay in any one of its steps, when that was, and the delay in its latest step.
    worst_step_ns: int = 0
    worst_at_ns: int = 0
    last_step_ns: int = 0
    tied_ns: dict[int, int] = field(default_factory=dict)  # by the lowest of the ranks that shared it
    witness: int | None = None
    runner_up: int | None = None
    profiles: tuple[Profile, Profile] | None = None  # the culprit's, and the usual one

    @property
    def lost_ns(self) -> int:
        return self.gc_ns + self.other_ns

    @property
    def line(self) -> str | None:
        """Where the culprit was seen most while it was late."""
        places = self.profiles[0].places - self.profiles[1].places if self.profiles else Counter()
        return next((where for (_, where), _ in places.most_common(1)), None)

    # Most episodes are jitter and need neither of these.
    @cached_property
    def collections(self) -> Collections:
        return Collections()

    @cached_property
    def channels(self) -> dict[object, SlowChannel]:
        return {}


class DelayHistory:
    def __init__(self) -> None:
        self.episodes: defaultdict[Culprit, deque[DelayBucket]] = defaultdict(deque)
        self.transfers: deque[DelayBucket] = deque()
        self._coverage: deque[tuple[int, int, int]] = deque()  # when, judged time and unjudged time
        self._gaps: deque[tuple[int, int]] = deque()  # when, and the time that dropped events hid
        self._run_queue: defaultdict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self._native_run_queue: defaultdict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self._first_step_ns: int | None = None

    def book(self, charge: AttributedDelay, window_ns: int) -> None:
        """Charges come in the order of time."""
        episode = self._episode(self.episodes[charge.culprit], charge.stretch, window_ns)
        episode.gc_ns += charge.gc_ns
        episode.other_ns += charge.other_ns
        episode.stage_ns += charge.other_ns * charge.of_stage
        episode.sole_ns += charge.sole_ns
        episode.last_step_ns += charge.gc_ns + charge.other_ns
        if episode.last_step_ns > episode.worst_step_ns:
            episode.worst_step_ns, episode.worst_at_ns = episode.last_step_ns, charge.stretch.end_ns
        if charge.witness is not None and (episode.witness is None or 4 * charge.other_ns > episode.other_ns):
            episode.witness = charge.witness
        if 2 * (charge.gc_ns + charge.other_ns) >= episode.worst_step_ns:
            episode.runner_up = charge.runner_up
        if charge.tied_with is not None:
            before_ns = episode.tied_ns.get(charge.tied_with, 0)
            episode.tied_ns[charge.tied_with] = before_ns + charge.gc_ns + charge.other_ns
        if charge.profiles is not None:
            episode.profiles = episode.profiles or (Profile(), Profile())
            for total, profile in zip(episode.profiles, charge.profiles, strict=True):
                total.add(profile)
        for pause in charge.pauses:
            collections, pause_ns = episode.collections, pause.end_ns - pause.start_ns
            collections.counts[pause.generation] += 1
            collections.pause_ns[pause.generation] += pause_ns
            if pause.where and (pause.where in collections.line_ns or len(collections.line_ns) < MAX_LINES):
                collections.line_ns[pause.where] += pause_ns

    def book_slowdown(self, stretch: Segment, slowdown: Slowdown, window_ns: int) -> None:
        episode = self._episode(self.transfers, stretch, window_ns)
        episode.other_ns += slowdown.excess_ns
        key = frozenset(slowdown.members) if len(slowdown.members) <= 2 else slowdown.group_key
        if key in episode.channels or len(episode.channels) < MAX_CHANNELS:
            episode.channels.setdefault(key, SlowChannel(slowdown)).excess_ns += slowdown.excess_ns

    def note_path(self, last: Segment, judged_ns: int, unjudged_ns: int) -> None:
        self._coverage.append((last.end_ns, judged_ns, unjudged_ns))
        if self._first_step_ns is None and last.step:
            self._first_step_ns = last.end_ns

    def note_gap(self, end_ns: int, missed_ns: int) -> None:
        self._gaps.append((end_ns, missed_ns))

    def note_scheduling(self, batch: Batch, time_ns: int) -> None:
        samples = self._run_queue[batch.source.rank]
        if not samples or time_ns - samples[-1][0] >= EPISODE_NS:
            samples.append((time_ns, batch.run_queue_ns))
        if batch.native_run_queue_ns is None:
            self._native_run_queue.pop(batch.source.rank, None)
        else:
            samples = self._native_run_queue[batch.source.rank]
            samples.append((time_ns, batch.native_run_queue_ns + (samples[-1][1] if samples else 0)))

    def forget(self, before_ns: int, episodes_before_ns: int) -> None:
        for episodes in (*self.episodes.values(), self.transfers):
            while episodes and episodes[0].first_ns < episodes_before_ns:
                episodes.popleft()
        for notes in (self._coverage, self._gaps):
            while notes and notes[0][0] < before_ns:
                notes.popleft()
        for samples in (*self._run_queue.values(), *self._native_run_queue.values()):
            while len(samples) > 2 and samples[0][0] < before_ns:
                samples.popleft()

    def postpone(self, by_ns: int) -> None:
        """Close a gap in which nothing was booked, so that it does not pass for a time without losses."""
        for episodes in (*self.episodes.values(), self.transfers):
            for episode in episodes:
                episode.first_ns += by_ns
                episode.last_ns += by_ns
                episode.worst_at_ns += by_ns if episode.worst_at_ns else 0
        self._coverage = deque((when_ns + by_ns, own, rest) for when_ns, own, rest in self._coverage)
        self._gaps = deque((when_ns + by_ns, missed_ns) for when_ns, missed_ns in self._gaps)
        self._first_step_ns = self._first_step_ns and self._first_step_ns + by_ns

    def judged_share(self) -> float:
        """Of the work on the critical path, the share that could be compared with peers'."""
        judged_ns = sum(judged for _, judged, _ in self._coverage)
        return judged_ns / max(1, judged_ns + sum(unjudged for _, _, unjudged in self._coverage))

    def missed_ns(self, since_ns: int) -> int:
        return sum(missed_ns for when_ns, missed_ns in self._gaps if when_ns > since_ns)

    def starved_shares(self, since_ns: int, until_ns: float = inf, native: bool = False) -> dict[int, float]:
        """For each rank, the share of time for which it, or its native threads, waited for a core."""
        shares = {}
        for rank, samples in (self._native_run_queue if native else self._run_queue).items():
            first = samples[bisect_left(samples, (since_ns,)) % len(samples)]
            last = samples[count - 1] if (count := bisect_right(samples, (until_ns, inf))) else first
            shares[rank] = max(0, last[1] - first[1]) / max(1, last[0] - first[0])
        return shares

    def _episode(self, episodes: deque[DelayBucket], stretch: Segment, window_ns: int) -> DelayBucket:
        length_ns = min(EPISODE_NS, window_ns // MIN_EPISODES_IN_WINDOW)
        if not episodes or (
            stretch.step != episodes[-1].step and stretch.end_ns - episodes[-1].first_ns >= length_ns
        ):
            age_ns = stretch.end_ns - (self._first_step_ns or stretch.end_ns)
            is_warm_up = age_ns < WARM_UP_SPAN * window_ns
            episodes.append(DelayBucket(stretch.end_ns, 0, stretch.step, is_warm_up, stretch.flush))
        episode = episodes[-1]
        if (stretch.flush or stretch.step) != (episode.flush or episode.step):
            episode.last_step_ns = 0
        episode.last_ns = max(episode.last_ns, stretch.end_ns)
        episode.step, episode.flush = stretch.step, stretch.flush
        return episode
