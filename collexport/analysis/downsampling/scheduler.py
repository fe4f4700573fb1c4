"""Goes through the stored events as fast as the analysis can take them, and skips when it falls behind."""

from collexport.analysis.downsampling import path_sampler
from collexport.analysis.downsampling.event_store import Store
from collexport.analysis.downsampling.path_sampler import Trail
from collexport.analysis.inputs import EventRange, SampledEvents, TimeSkipped
from collexport.analysis.stragglers.detector import Focus
from collexport.protocol.events import SECOND_NS
from collexport.protocol.time_sampling import TimeSlices

MAX_LAG_NS = 2 * SECOND_NS
# A stretch may have waited for calls that began this long before it.
LEAD_NS = SECOND_NS
# The first excerpt, from which we learn how many events one has.
FIRST_NS = SECOND_NS // 20


class Excerpts:
    def __init__(self, world_size: int, since_ns: int) -> None:
        self.store = Store(world_size)
        self.until_ns = self._slice_began_ns = since_ns
        self.slices: TimeSlices | None = None  # that the ranks send
        self.job_rate = 0.0  # events a second
        self._world_size = world_size
        self._trail = Trail(self.store)
        self._share = 1.0  # of the time that the latest slice stood for
        self._recent_events = self._recent_ns = 0.0
        self._told_sent_share = 1.0

    def cut(self, whole_until_ns: int, focus: Focus, room: float) -> SampledEvents | None:
        """The next one, of about `room` events at most."""
        length_ns = room * self._recent_ns / max(1.0, self._recent_events) if self._recent_ns else FIRST_NS
        since_ns = self.until_ns
        until_ns = min(
            whole_until_ns, since_ns + int(length_ns), self._sent_around(since_ns)[1] or whole_until_ns
        )
        if until_ns <= since_ns and self._sent_share == self._told_sent_share:
            return None

        followed = path_sampler.followed(self.store, self._world_size, focus)
        if until_ns <= since_ns:  # the next slice may be minutes away, and the report must tell of it now
            return self._excerpt(followed, [])
        earliest_ns = max(self._slice_began_ns, focus.finalized_ns, since_ns - focus.timeout_ns)
        runs = self._trail.runs(followed, since_ns, until_ns, earliest_ns)
        self.until_ns = until_ns
        self._recent_events = self._recent_events / 2 + sum(len(run.events) for run in runs)
        self._recent_ns = self._recent_ns / 2 + until_ns - since_ns
        if until_ns - self._slice_began_ns > 2 * focus.slice_ns:
            self._share = 1.0
        self.store.forget(earliest_ns - LEAD_NS)
        return self._excerpt(followed, runs)

    def skip(self, whole_until_ns: int, focus: Focus, is_spent: bool) -> TimeSkipped | None:
        """Past what the ranks have not sent, what the store has had to drop, or what there is no time for."""
        # Not in the middle of a long delay, or those would be missed more often than their share.
        length_ns = min(self.until_ns, focus.finalized_ns or self.until_ns) - self._slice_began_ns
        is_behind = is_spent and whole_until_ns - self.until_ns > MAX_LAG_NS and length_ns >= focus.slice_ns
        until_ns = (
            whole_until_ns if is_behind or self.store.dropped_until_ns > self.until_ns else self.until_ns
        )
        if (until_ns := max(until_ns, self._sent_around(until_ns)[0])) <= self.until_ns:
            return None
        self._share = (self.until_ns - self._slice_began_ns) / (until_ns - self._slice_began_ns)
        self.until_ns = self._slice_began_ns = until_ns
        self._trail.break_off()
        self.store.forget(min(until_ns, whole_until_ns) - LEAD_NS)
        return TimeSkipped(until_ns)

    def _excerpt(self, followed: list[int], runs: list[EventRange]) -> SampledEvents:
        sent = self._told_sent_share = self._sent_share
        return SampledEvents(followed, runs, round(self.job_rate), round(min(self._share, sent), 3), sent)

    @property
    def _sent_share(self) -> float:
        return self.slices.length_ns / self.slices.period_ns if self.slices else 1.0

    def _sent_around(self, time_ns: int) -> tuple[int, int]:
        return self.slices.around(time_ns) if self.slices else (0, 0)
