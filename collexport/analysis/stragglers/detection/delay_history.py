"""Keeps the attributed delays of the latest windows, summed into buckets so that memory stays bounded."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from collexport.analysis.stragglers.attribution.delays import AttributedDelay, DelayOrigin
from collexport.analysis.stragglers.attribution.root_cause import Diagnosis, diagnose
from collexport.analysis.stragglers.graph.segment import Segment
from collexport.analysis.stragglers.graph.thread_samples import Profile
from collexport.analysis.stragglers.graph.transfer_times import SlowTransfer
from collexport.analysis.thresholds import BUCKET_NS, LASTING_SPAN
from collexport.protocol.events import Batch

PACE_BUCKETS = 20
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

    latest: SlowTransfer
    excess_ns: int = 0


@dataclass
class DelayBucket:
    """Holds what one origin cost the job in about a second, or in one step if that is longer."""

    first_ns: int
    last_ns: int
    step: int
    is_warm_up: bool
    gc_ns: int = 0
    other_ns: int = 0
    stage_ns: int = 0
    sole_ns: int = 0
    # The largest delay in any one of its steps, when the first such came, and the delay in its latest step.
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

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return diagnose(*self.profiles or (Profile(), Profile()), 1, None)

    # Most buckets are jitter and need neither of these.
    @cached_property
    def pause_totals(self) -> PauseTotals:
        return PauseTotals()

    @cached_property
    def channels(self) -> dict[object, SlowChannel]:
        return {}


def bucket_ns(window_ns: int) -> int:
    return min(BUCKET_NS, window_ns // 10)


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
        # This has the time and step at which a rank that was late in every step would have begun each bucket.
        self.judged: deque[tuple[int, int]] = deque(maxlen=PACE_BUCKETS)
        self._coverage: deque[tuple[int, int, int]] = deque()  # when, compared time and uncompared time
        self._gaps: deque[tuple[int, int]] = deque()  # when, and the time that dropped events hid
        self._unseen: deque[tuple[int, int]] = deque()  # when, and the waits for ranks that were not fetched
        self._run_queue: defaultdict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self._native_run_queue: defaultdict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self.compiled_ns: int | None = None  # when our compiler last ran beside a job on CPUs
        self._first_step_ns: int | None = None

    def add(self, delay: AttributedDelay, window_ns: int) -> None:
        """Adds a delay to its origin's latest bucket. Delays must come in the order of time."""
        bucket = self._bucket_for(
            self.buckets[delay.origin], delay.segment, delay.gc_ns + delay.other_ns, window_ns
        )
        bucket.gc_ns += delay.gc_ns
        bucket.other_ns += delay.other_ns
        bucket.stage_ns += delay.other_ns * delay.of_stage
        bucket.sole_ns += delay.sole_ns
        is_major = 4 * delay.other_ns > bucket.other_ns
        if delay.baseline_rank is not None and (bucket.baseline_rank is None or is_major):
            bucket.baseline_rank = delay.baseline_rank
        if 2 * (delay.gc_ns + delay.other_ns) >= bucket.worst_step_ns:
            bucket.runner_up = delay.runner_up
        if delay.tied_with is not None:
            before_ns = bucket.tied_ns.get(delay.tied_with, 0)
            bucket.tied_ns[delay.tied_with] = before_ns + delay.gc_ns + delay.other_ns
        if delay.profiles is not None:
            vars(bucket).pop("diagnosis", None)
            bucket.profiles = bucket.profiles or (Profile(), Profile())
            for total, profile in zip(bucket.profiles, delay.profiles, strict=True):
                total.add(profile)
        for pause in delay.pauses:
            totals, pause_ns = bucket.pause_totals, pause.end_ns - pause.start_ns
            totals.counts[pause.generation] += 1
            totals.pause_ns[pause.generation] += pause_ns
            if pause.where and (pause.where in totals.line_ns or len(totals.line_ns) < MAX_LINES):
                totals.line_ns[pause.where] += pause_ns

    def add_slowdown(self, segment: Segment, slowdown: SlowTransfer, window_ns: int) -> None:
        bucket = self._bucket_for(self.transfers, segment, slowdown.excess_ns, window_ns)
        bucket.other_ns += slowdown.excess_ns
        key = frozenset(slowdown.members) if len(slowdown.members) <= 2 else slowdown.group.key
        if key in bucket.channels or len(bucket.channels) < MAX_CHANNELS:
            bucket.channels.setdefault(key, SlowChannel(slowdown)).excess_ns += slowdown.excess_ns

    def note_path(self, last: Segment, compared_ns: int, uncompared_ns: int, window_ns: int) -> None:
        self._coverage.append((last.end_ns, compared_ns, uncompared_ns))
        judged_ns, step = self.judged[-1] if self.judged else (0, -1)
        if last.step != step and last.end_ns - judged_ns >= bucket_ns(window_ns):
            self.judged.append((last.end_ns, last.step))
        if self._first_step_ns is None and last.step:
            self._first_step_ns = last.end_ns

    def note_gap(self, end_ns: int, missed_ns: int) -> None:
        self._gaps.append((end_ns, missed_ns))

    def note_unseen(self, end_ns: int, unseen_ns: int) -> None:
        self._unseen.append((end_ns, unseen_ns))

    def release(self, rank: int) -> None:
        self._run_queue.pop(rank, None)
        self._native_run_queue.pop(rank, None)

    def note_scheduling(self, batch: Batch, time_ns: int) -> None:
        if batch.is_building and batch.device is None:
            self.compiled_ns = time_ns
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
        for notes in (self._coverage, self._gaps, self._unseen):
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
                bucket.worst_at_ns += by_ns
        self._coverage = deque((when_ns + by_ns, own, rest) for when_ns, own, rest in self._coverage)
        self._gaps, self._unseen = (
            deque((when_ns + by_ns, length_ns) for when_ns, length_ns in notes)
            for notes in (self._gaps, self._unseen)
        )
        self._first_step_ns = self._first_step_ns and self._first_step_ns + by_ns

    def compared_share(self) -> float:
        """Returns the share of the work on the critical path that could be compared between ranks."""
        compared_ns = sum(compared for _, compared, _ in self._coverage)
        return compared_ns / max(1, compared_ns + sum(rest for _, _, rest in self._coverage))

    def pace(self) -> float:
        """Returns the latest steps per nanosecond."""
        (first_ns, first), (last_ns, last) = self.judged[0], self.judged[-1]
        return (last - first) / max(1, last_ns - first_ns)

    def missed_ns(self, since_ns: int) -> int:
        return sum(missed_ns for when_ns, missed_ns in self._gaps if when_ns > since_ns)

    def unseen_ns(self) -> int:
        return sum(unseen_ns for _, unseen_ns in self._unseen)

    def starved_shares(self, since_ns: int, until_ns: float = inf, native: bool = False) -> dict[int, float]:
        """Returns the share of time for which each rank's thread, or native threads, waited for a core."""
        shares = {}
        for rank, samples in (self._native_run_queue if native else self._run_queue).items():
            first = samples[bisect_left(samples, (since_ns,)) % len(samples)]
            last = samples[count - 1] if (count := bisect_right(samples, (until_ns, inf))) else first
            shares[rank] = max(0, last[1] - first[1]) / max(1, last[0] - first[0])
        return shares

    def _bucket_for(
        self, buckets: deque[DelayBucket], segment: Segment, delay_ns: int, window_ns: int
    ) -> DelayBucket:
        """Returns the bucket for a delay, whose size it has noted."""
        end_ns, is_new_step = segment.end_ns, not buckets or segment.step != buckets[-1].step
        if not buckets or (is_new_step and end_ns - buckets[-1].first_ns >= bucket_ns(window_ns)):
            is_warm_up = end_ns - (self._first_step_ns or end_ns) < LASTING_SPAN * window_ns
            buckets.append(DelayBucket(end_ns, 0, segment.step, is_warm_up))
        bucket = buckets[-1]
        bucket.last_ns, bucket.step = max(bucket.last_ns, end_ns), segment.step
        bucket.last_step_ns = delay_ns + (0 if is_new_step else bucket.last_step_ns)
        if delay_ns > 2 * bucket.worst_step_ns:
            bucket.worst_at_ns = end_ns
        bucket.worst_step_ns = max(bucket.worst_step_ns, bucket.last_step_ns)
        return bucket
