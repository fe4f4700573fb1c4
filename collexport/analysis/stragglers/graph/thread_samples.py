"""Keeps the samples of a rank's training thread, and sums them up into a profile of any period."""

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Literal, TypeVar

from collexport.analysis.stragglers.graph.gc_pauses import GcPauses
from collexport.protocol.events import SAMPLE_NS, Activity, Batch, Sample

MAX_SAMPLES = 20_000
MAX_LINES = 48
# Samples must cover this much of a segment to describe it.
MIN_COVERAGE = 0.7
_BEGIN, _END = attrgetter("begin_ns"), attrgetter("end_ns")

K = TypeVar("K")
ThreadState = Literal["cpu", "run_queue", "gil", "asleep", "device"]  # "device": its GPU had work


@dataclass(slots=True)
class Profile:
    """Splits a period's time outside GC pauses by thread state, by line and by holder of the GIL."""

    states: Counter[ThreadState] = field(default_factory=Counter)
    places: Counter[tuple[Activity | None, str | None]] = field(default_factory=Counter)
    gil_holders: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # by thread and line
    ambiguous_sleep_ns: int = 0  # the part of "asleep" that may be a wait for native threads without a core

    @property
    def total_ns(self) -> int:
        return self.states.total()

    def add(self, other: "Profile", weight: float = 1.0) -> None:
        _add(self.states, other.states, weight)
        _add(self.gil_holders, other.gil_holders, weight)
        self.ambiguous_sleep_ns += int(weight * other.ambiguous_sleep_ns)
        for (activity, where), time_ns in other.places.items():
            has_room = (activity, where) in self.places or len(self.places) < MAX_LINES
            self.places[activity, where if has_room else None] += int(weight * time_ns)


class ThreadSamples:
    def __init__(self, pauses: GcPauses) -> None:
        self.contention_share = 0.0  # the share of the latest batch spent waiting for a core or the GIL
        self.own_contention_share = 0.0  # the same share, without the waits of native helper threads
        self.lacks_gil = False  # it waits more for the GIL than for a core
        self.run_queue_share = 0.0  # the share of its runnable time in which it had no core
        self._helpers_starve = False  # on average, more than one native thread is waiting for a core
        self._run_queue_ns = 0
        self._pauses = pauses
        self._samples: list[Sample] = []
        self._waits: list[tuple[int, int]] = []

    @property
    def are_dense(self) -> bool:
        return bool(self._samples) and self._samples[-1].dense

    def add(self, batch: Batch, offset_ns: int) -> None:
        new = [
            s._replace(begin_ns=s.begin_ns + offset_ns, end_ns=s.end_ns + offset_ns) for s in batch.samples
        ]
        if new:
            length_ns = max(1, new[-1].end_ns - new[0].begin_ns)
            queued_ns, gil_ns = sum(s.run_queue_ns for s in new), sum(s.gil_ns for s in new)
            own_ns = min(queued_ns, max(0, batch.run_queue_ns - self._run_queue_ns))
            self.contention_share = (queued_ns + gil_ns) / length_ns
            self.own_contention_share = (own_ns + gil_ns) / length_ns
            self.lacks_gil = gil_ns > own_ns
            self.run_queue_share = queued_ns / max(1, queued_ns + gil_ns + sum(s.cpu_ns for s in new))
            self._helpers_starve = (batch.native_run_queue_ns or 0) > length_ns
            self._run_queue_ns = batch.run_queue_ns
        self._samples += new
        del self._samples[:-MAX_SAMPLES]

    def note_wait(self, begin_ns: int, end_ns: int) -> None:
        if self.are_dense and begin_ns < end_ns:
            self._waits.append((begin_ns, end_ns))

    def forget(self, before_ns: int) -> None:
        del self._samples[: bisect_right(self._samples, before_ns, key=_END)]
        del self._waits[: bisect_right(self._waits, before_ns, key=itemgetter(1))]

    def contention_ns(self, begin_ns: int, end_ns: int) -> int:
        """Returns for how much of this period the rank waited for a core or for the GIL."""
        return sum(
            (min(end_ns, s.end_ns) - max(begin_ns, s.begin_ns))
            * min(s.run_queue_ns + s.gil_ns, s.end_ns - s.begin_ns)
            // max(1, s.end_ns - s.begin_ns)
            for s in self.overlapping(begin_ns, end_ns)
        )

    def profile(self, begin_ns: int, end_ns: int) -> Profile | None:
        """Returns the profile of a period of the rank's own work, or None if the samples are too few."""
        profile, covered_ns, length_ns = Profile(), 0, end_ns - begin_ns
        for sample in self.overlapping(begin_ns, end_ns):
            if sample.dense or 2 * (sample.end_ns - sample.begin_ns) < length_ns:
                overlap = (max(begin_ns, sample.begin_ns), min(end_ns, sample.end_ns))
                covered_ns += overlap[1] - overlap[0]
                self._count(profile, sample, *overlap)
                # A stack shows one moment, so it stands for its whole period if that moment is in ours.
                if sample.end_ns <= end_ns:
                    period_ns = self._unpaused_ns(sample.begin_ns, sample.end_ns)
                    host_ns = (1 - sample.device_share) * min(period_ns, length_ns + 2 * SAMPLE_NS)
                    profile.places[sample.activity, sample.where] += int(host_ns)
        return profile if covered_ns >= MIN_COVERAGE * length_ns > 0 else None

    def overlapping(self, begin_ns: int, end_ns: int) -> list[Sample]:
        first = bisect_right(self._samples, begin_ns, key=_END)
        return self._samples[first : bisect_left(self._samples, end_ns, key=_BEGIN)]

    def _count(self, profile: Profile, sample: Sample, begin_ns: int, end_ns: int) -> None:
        """Adds a sample's states. A thread sleeps while it waits, so all other states are its own work."""
        first = bisect_right(self._waits, sample.begin_ns, key=itemgetter(1))
        waits = self._waits[first : bisect_left(self._waits, sample.end_ns, key=itemgetter(0))]
        waited_ns = sum(min(end, sample.end_ns) - max(begin, sample.begin_ns) for begin, end in waits)
        unpaused_ns = self._unpaused_ns(sample.begin_ns, sample.end_ns)
        states: dict[ThreadState, int]
        states = {"cpu": sample.cpu_ns, "gil": sample.gil_ns, "run_queue": sample.run_queue_ns}
        # A pause was counted as running, or, if another thread collected, as waiting for the GIL.
        paused_ns = sample.end_ns - sample.begin_ns - unpaused_ns
        for state, time_ns in states.items():
            states[state], paused_ns = max(0, time_ns - paused_ns), max(0, paused_ns - time_ns)
        states["asleep"] = max(0, unpaused_ns - waited_ns - sum(states.values()))

        # While the device has work, it does not matter what the thread does, be that waiting in `.item()`.
        own_ns = self._unpaused_ns(begin_ns, end_ns)
        if sample.device_share:
            profile.states["device"] += int(sample.device_share * own_ns)
        share = (1 - sample.device_share) * own_ns / max(1, sum(states.values()))
        _add(profile.states, states, share)
        # A profiler's trace shows nothing of the time between its events.
        if self._helpers_starve or (sample.state is None and sample.weight_ns):
            profile.ambiguous_sleep_ns += int(share * states["asleep"])
        if sample.holder is not None:
            profile.gil_holders[sample.holder, sample.holder_where] += int(share * states["gil"])

    def _unpaused_ns(self, begin_ns: int, end_ns: int) -> int:
        return end_ns - begin_ns - self._pauses.total_ns(begin_ns, end_ns)


def _add(totals: Counter[K], more: dict[K, int], weight: float) -> None:
    for key, time_ns in more.items():
        if key in totals or len(totals) < MAX_LINES:
            totals[key] += int(weight * time_ns)
