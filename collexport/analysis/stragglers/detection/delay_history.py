"""Keeps the attributed delays of the latest windows, summed into buckets so that memory stays bounded."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from collexport.analysis.stragglers.attribution.delays import AttributedDelay, DelayOrigin
from collexport.analysis.stragglers.graph.segment import Segment
from collexport.analysis.stragglers.graph.thread_samples import Profile
from collexport.analysis.stragglers.graph.transfer_times import Slowdown
from collexport.protocol.events import SECOND_NS, Batch

# Delays count as separate only if they come in different steps and this far apart, so that one
# checkpoint with many collectives is a single bucket.
BUCKET_NS = SECOND_NS
MIN_BUCKETS_IN_WINDOW = 10
# Caches fill and GPU kernels get compiled in a job's first steps, which last this share of a window.
WARM_UP_SPAN = 1 / 12
MAX_LINES = 16
MAX_CHANNELS = 64


@dataclass
class PauseTotals:
    """Sums up the GC pauses behind a bucket's delays."""

    counts: Counter[int] = field(default_factory=Counter)  # by generation
    pause_ns: Counter[int] = field(default_factory=Counter)  # by generation
    line_ns: Counter[str] = field(default_factory=Counter)  # by the line that set the pause off


@dataclass
class SlowChannel:
    """Sums up the slow transfers of one group, or between two ranks."""

    latest: Slowdown
    excess_ns: int = 0


@dataclass
class DelayBucket:
    """Holds what one origin cost the job in about a second, or in one step if that is longer."""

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
    baseline_rank: int | None = None
    runner_up: int | None = None
    profiles: tuple[Profile, Profile] | None = None  # the origin's, and the usual one

    @property
    def lost_ns(self) -> int:
        return self.gc_ns + self.other_ns

    @property
    def line(self) -> str | None:
        """Returns the line at which the origin was seen most while it was late."""
        places = self.profiles[0].places - self.profiles[1].places if self.profiles else Counter()
        return next((where for (_, where), _ in places.most_common(1)), None)

    # Most buckets are jitter and need neither of these.
    @cached_property
    def pause_totals(self) -> PauseTotals:
        return PauseTotals()

    @cached_property
    def channels(self) -> dict[object, SlowChannel]:
        return {}


def profiles(buckets: Iterable[DelayBucket]) -> tuple[Profile, Profile]:
    """Returns the sum of the origin's profiles, and that of the usual ones."""
    own, usual = Profile(), Profile()
    for bucket in buckets:
        if bucket.profiles is not None:
            own.add(bucket.profiles[0])
            usual.add(bucket.profiles[1])
    return own, usual


class DelayHistory:
    def __init__(self) -> None:
        self.buckets: defaultdict[DelayOrigin, deque[DelayBucket]] = defaultdict(deque)
        self.transfers: deque[DelayBucket] = deque()
        self._coverage: deque[tuple[int, int, int]] = deque()  # when, compared time and uncompared time
        self._gaps: deque[tuple[int, int]] = deque()  # when, and the time that dropped events hid
        self._run_queue: defaultdict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self._native_run_queue: defaultdict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self._first_step_ns: int | None = None

    def add(self, delay: AttributedDelay, window_ns: int) -> None:
        """Adds a delay to its origin's latest bucket. Delays must come in the order of time."""
        bucket = self._bucket_for(self.buckets[delay.origin], delay.segment, window_ns)
        bucket.gc_ns += delay.gc_ns
        bucket.other_ns += delay.other_ns
        bucket.stage_ns += delay.other_ns * delay.of_stage
        bucket.sole_ns += delay.sole_ns
        bucket.last_step_ns += delay.gc_ns + delay.other_ns
        if bucket.last_step_ns > bucket.worst_step_ns:
            bucket.worst_step_ns, bucket.worst_at_ns = bucket.last_step_ns, delay.segment.end_ns
        is_major = 4 * delay.other_ns > bucket.other_ns
        if delay.baseline_rank is not None and (bucket.baseline_rank is None or is_major):
            bucket.baseline_rank = delay.baseline_rank
        if 2 * (delay.gc_ns + delay.other_ns) >= bucket.worst_step_ns:
            bucket.runner_up = delay.runner_up
        if delay.tied_with is not None:
            before_ns = bucket.tied_ns.get(delay.tied_with, 0)
            bucket.tied_ns[delay.tied_with] = before_ns + delay.gc_ns + delay.other_ns
        if delay.profiles is not None:
            bucket.profiles = bucket.profiles or (Profile(), Profile())
            for total, profile in zip(bucket.profiles, delay.profiles, strict=True):
                total.add(profile)
        for pause in delay.pauses:
            totals, pause_ns = bucket.pause_totals, pause.end_ns - pause.start_ns
            totals.counts[pause.generation] += 1
            totals.pause_ns[pause.generation] += pause_ns
            if pause.where and (pause.where in totals.line_ns or len(totals.line_ns) < MAX_LINES):
                totals.line_ns[pause.where] += pause_ns

    def add_slowdown(self, segment: Segment, slowdown: Slowdown, window_ns: int) -> None:
        bucket = self._bucket_for(self.transfers, segment, window_ns)
        bucket.other_ns += slowdown.excess_ns
        key = frozenset(slowdown.members) if len(slowdown.members) <= 2 else slowdown.group.key
        if key in bucket.channels or len(bucket.channels) < MAX_CHANNELS:
            bucket.channels.setdefault(key, SlowChannel(slowdown)).excess_ns += slowdown.excess_ns

    def note_path(self, last: Segment, compared_ns: int, uncompared_ns: int) -> None:
        self._coverage.append((last.end_ns, compared_ns, uncompared_ns))
        if self._first_step_ns is None and last.step:
            self._first_step_ns = last.end_ns

    def note_gap(self, end_ns: int, missed_ns: int) -> None:
        self._gaps.append((end_ns, missed_ns))

    def note_scheduling(self, batch: Batch, time_ns: int) -> None:
        samples = self._run_queue[batch.source.rank]
        if not samples or time_ns - samples[-1][0] >= BUCKET_NS:
            samples.append((time_ns, batch.run_queue_ns))
        if batch.native_run_queue_ns is None:
            self._native_run_queue.pop(batch.source.rank, None)
        else:
            samples = self._native_run_queue[batch.source.rank]
            samples.append((time_ns, batch.native_run_queue_ns + (samples[-1][1] if samples else 0)))

    def forget(self, before_ns: int, buckets_before_ns: int) -> None:
        for buckets in (*self.buckets.values(), self.transfers):
            while buckets and buckets[0].first_ns < buckets_before_ns:
                buckets.popleft()
        for notes in (self._coverage, self._gaps):
            while notes and notes[0][0] < before_ns:
                notes.popleft()
        for samples in (*self._run_queue.values(), *self._native_run_queue.values()):
            while len(samples) > 2 and samples[0][0] < before_ns:
                samples.popleft()

    def shift(self, by_ns: int) -> None:
        """Closes a gap that was not analysed, so that it does not pass for a time without losses."""
        for buckets in (*self.buckets.values(), self.transfers):
            for bucket in buckets:
                bucket.first_ns += by_ns
                bucket.last_ns += by_ns
                bucket.worst_at_ns += by_ns if bucket.worst_at_ns else 0
        self._coverage = deque((when_ns + by_ns, own, rest) for when_ns, own, rest in self._coverage)
        self._gaps = deque((when_ns + by_ns, missed_ns) for when_ns, missed_ns in self._gaps)
        self._first_step_ns = self._first_step_ns and self._first_step_ns + by_ns

    def compared_share(self) -> float:
        """Returns the share of the work on the critical path that could be compared between ranks."""
        compared_ns = sum(compared for _, compared, _ in self._coverage)
        return compared_ns / max(1, compared_ns + sum(rest for _, _, rest in self._coverage))

    def missed_ns(self, since_ns: int) -> int:
        return sum(missed_ns for when_ns, missed_ns in self._gaps if when_ns > since_ns)

    def starved_shares(self, since_ns: int, until_ns: float = inf, native: bool = False) -> dict[int, float]:
        """Returns the share of time for which each rank's thread, or native threads, waited for a core."""
        shares = {}
        for rank, samples in (self._native_run_queue if native else self._run_queue).items():
            first = samples[bisect_left(samples, (since_ns,)) % len(samples)]
            last = samples[count - 1] if (count := bisect_right(samples, (until_ns, inf))) else first
            shares[rank] = max(0, last[1] - first[1]) / max(1, last[0] - first[0])
        return shares

    def _bucket_for(self, buckets: deque[DelayBucket], segment: Segment, window_ns: int) -> DelayBucket:
        end_ns, length_ns = segment.end_ns, min(BUCKET_NS, window_ns // MIN_BUCKETS_IN_WINDOW)
        if not buckets or (segment.step != buckets[-1].step and end_ns - buckets[-1].first_ns >= length_ns):
            is_warm_up = end_ns - (self._first_step_ns or end_ns) < WARM_UP_SPAN * window_ns
            buckets.append(DelayBucket(end_ns, 0, segment.step, is_warm_up, segment.flush))
        bucket = buckets[-1]
        if (segment.flush or segment.step) != (bucket.flush or bucket.step):
            bucket.last_step_ns = 0
        bucket.last_ns = max(bucket.last_ns, end_ns)
        bucket.step, bucket.flush = segment.step, segment.flush
        return bucket
