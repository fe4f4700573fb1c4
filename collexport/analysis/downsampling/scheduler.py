"""Goes through the stored events as fast as the analysis can take them, and skips when it falls behind."""

from dataclasses import replace

from collexport.analysis.downsampling.event_store import EventStore
from collexport.analysis.downsampling.path_sampler import PathSampler, followed_ranks
from collexport.analysis.inputs import EventRange, SampledEvents, TimeSkipped
from collexport.analysis.stragglers.detector import Focus
from collexport.protocol.events import SECOND_NS
from collexport.protocol.time_sampling import TimeSlices

MAX_LAG_NS = 2 * SECOND_NS
# A segment may have waited for calls that began this long before it.
LEAD_NS = SECOND_NS
# The first period is this short, and shows how many events a period has.
FIRST_PERIOD_NS = SECOND_NS // 20
# A pause skips this much at a time.
PAUSE_STEP_NS = SECOND_NS


class SampleScheduler:
    """Decides which period of the stored events is analysed next. All before `until_ns` is done."""

    def __init__(self, world_size: int, since_ns: int) -> None:
        self.store = EventStore(world_size)
        self.until_ns = self._slice_began_ns = since_ns
        self.slices: TimeSlices | None = None  # the time slices whose events the ranks send
        self.job_rate = 0.0  # events a second
        self.cpu_budget: float | None = None  # once the analysis has been paused for it
        self._world_size = world_size
        self.latest_slice_ns = since_ns, since_ns  # its beginning and its end
        self._sampler = PathSampler(self.store)
        self._share = 1.0  # of the time that the latest slice stood for
        self._recent_events = self._recent_ns = 0.0
        self._reported_sent_share = 1.0

    def sample(self, watermark_ns: int, focus: Focus, room: float) -> SampledEvents | None:
        """Returns the sampled events of the next period, which are about `room` at most."""
        events = max(1.0, self._recent_events)
        length_ns = room * self._recent_ns / events if self._recent_ns else FIRST_PERIOD_NS
        since_ns = self.until_ns
        slice_end_ns = self._sent_around(since_ns)[1] or watermark_ns
        until_ns = min(watermark_ns, since_ns + int(length_ns), slice_end_ns)
        if until_ns <= since_ns and self._sent_share == self._reported_sent_share:
            return None

        followed = followed_ranks(self.store, self._world_size, focus)
        if until_ns <= since_ns:  # the next slice may be minutes away, and the report must say so now
            return self._sampled_events(followed, [])
        earliest_ns = max(self._slice_began_ns, focus.finalized_ns, since_ns - focus.timeout_ns)
        ranges = self._sampler.ranges(followed, since_ns, until_ns, earliest_ns)
        self.until_ns = until_ns
        self._recent_events = self._recent_events / 2 + sum(len(each.events) for each in ranges)
        self._recent_ns = self._recent_ns / 2 + until_ns - since_ns
        if until_ns - self._slice_began_ns > 2 * focus.slice_ns:
            self._share = 1.0
        self.store.forget(earliest_ns - LEAD_NS)
        return self._sampled_events(followed, ranges)

    def skip(self, watermark_ns: int, focus: Focus, is_spent: bool) -> TimeSkipped | None:
        """Skips the time that the ranks have not sent, that the store has dropped, or that lags too far."""
        is_behind = is_spent and watermark_ns - self.until_ns > MAX_LAG_NS and self.is_slice_whole(focus)
        must_skip = is_behind or self.store.dropped_until_ns > self.until_ns
        until_ns = watermark_ns if must_skip else self.until_ns
        if (until_ns := max(until_ns, self._sent_around(until_ns)[0])) <= self.until_ns:
            return None
        return self._skip_to(until_ns, watermark_ns)

    def pause(
        self, until_ns: int, focus: Focus, has_changed: bool = False
    ) -> list[TimeSkipped | SampledEvents]:
        """Skips up to that time, and says how much is analysed now."""
        if until_ns - self.until_ns < PAUSE_STEP_NS:
            return []
        skip = self._skip_to(until_ns, until_ns)
        nothing = self._sampled_events(followed_ranks(self.store, self._world_size, focus), [])
        return [skip, replace(nothing, has_unexamined_change=has_changed)]

    def is_slice_whole(self, focus: Focus) -> bool:
        """A slice never ends within a long delay, or those would be missed more often than others."""
        return (
            min(self.until_ns, focus.finalized_ns or self.until_ns) - self._slice_began_ns >= focus.slice_ns
        )

    def _skip_to(self, until_ns: int, watermark_ns: int) -> TimeSkipped:
        if self.until_ns > self._slice_began_ns:
            self.latest_slice_ns = self._slice_began_ns, self.until_ns
        began_ns, ended_ns = self.latest_slice_ns
        self._share = (ended_ns - began_ns) / (until_ns - began_ns)
        self.until_ns = self._slice_began_ns = until_ns
        self._sampler.mark_gap()
        self.store.forget(min(until_ns, watermark_ns) - LEAD_NS)
        return TimeSkipped(until_ns)

    def _sampled_events(self, followed: list[int], ranges: list[EventRange]) -> SampledEvents:
        sent = self._reported_sent_share = self._sent_share
        share = round(min(self._share, sent), 3)
        return SampledEvents(followed, ranges, round(self.job_rate), share, sent, self.cpu_budget)

    @property
    def _sent_share(self) -> float:
        return self.slices.length_ns / self.slices.period_ns if self.slices else 1.0

    def _sent_around(self, time_ns: int) -> tuple[int, int]:
        return self.slices.around(time_ns) if self.slices else (0, 0)
