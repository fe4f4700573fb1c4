"""Fetches one period after another for the straggler detector, and skips time when that falls behind.

It walks no path. The detector says for which other ranks the fetched ones have waited, and it fetches those.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from collexport.analysis.inputs import EventRange, SampledEvents, TimeSkipped
from collexport.analysis.stragglers.focus import Focus
from collexport.hub.summing.load import Load
from collexport.protocol.events import SECOND_NS
from collexport.sums.messages import Fetched, Order

# With the allowance spent, time is skipped beyond this lag. The agents keep their events for the longer one.
MAX_LAG_NS, LOST_LAG_NS = 2 * SECOND_NS, 100 * SECOND_NS
# The first period is this short, and shows how many events a period has.
FIRST_PERIOD_NS = SECOND_NS // 20
# A pause skips this much at a time.
PAUSE_STEP_NS = SECOND_NS
ANSWER_NS = 3 * SECOND_NS
# A rank is fetched if fetched ones have waited for it for this share of the period, or of a second.
MIN_LATE_SHARE = 0.01
# Each round of orders leads one rank further back along the path.
MAX_ROUNDS, MAX_LATE_RANKS = 4, 8


@dataclass
class _Period:
    since_ns: int
    until_ns: int
    followed: list[int]
    asked: set[int] = field(default_factory=set)
    outstanding: set[int] = field(default_factory=set)
    deadline_ns: int = 0
    rounds: int = 0
    events: int = 0


class Fetcher:
    """All before `until_ns` is done. Its caller hands `orders` to the shards."""

    def __init__(self, load: Load, since_ns: int) -> None:
        self.until_ns = self._slice_began_ns = since_ns
        self.latest_slice_ns = since_ns, since_ns  # its beginning and its end
        self.cpu_budget: float | None = None  # once the analysis has been paused for it
        self.followed: list[int] = []
        self.orders: list[Order] = []
        self._load = load
        self._period: _Period | None = None
        self._share = 1.0  # of the time that the latest slice stood for
        self._recent_events = self._recent_ns = 0.0
        self._positions: dict[int, int] = {}  # by rank, of the next event that the detector has not had
        self._unbroken: set[int] = set()  # the ranks whose next events may continue their earlier ones

    @property
    def is_idle(self) -> bool:
        return self._period is None

    def take(self, answers: Iterable[Fetched]) -> list[SampledEvents]:
        ranges, period = [], self._period
        for rank, until_ns, position, events, usual in answers:
            if period is None or until_ns != period.until_ns or rank not in period.outstanding:
                continue
            period.outstanding.remove(rank)
            continues = rank in self._unbroken and position == self._positions.get(rank)
            ranges.append(EventRange(rank, continues, events, usual))
            self._positions[rank] = position + len(events)
            self._unbroken.add(rank)
            period.events += len(events)
            self._load.spent += len(events)
        return [self._sampled_events(ranges)] if ranges else []

    def go_on(self, focus: Focus, is_reachable: Callable[[int], bool], now_ns: int) -> None:
        """Once the answers are in, asks for the ranks that held those up, or else ends the period."""
        if (period := self._period) is None or (period.outstanding and now_ns < period.deadline_ns):
            return
        least_ns = MIN_LATE_SHARE * max(SECOND_NS, period.until_ns - period.since_ns)
        late = (rank for rank, ns in focus.late(period.until_ns).most_common() if ns >= least_ns)
        chosen = [rank for rank in late if rank not in period.asked and is_reachable(rank)][:MAX_LATE_RANKS]
        ranks = {each for rank in chosen for each in focus.with_partners(rank) if is_reachable(each)}
        if ranks and period.rounds < MAX_ROUNDS:
            # Its delay may have begun at any time since the paths of all ranks last met.
            since_ns = min(period.since_ns, focus.finalized_ns)
            since_ns = max(self._slice_began_ns, since_ns, period.since_ns - focus.timeout_ns)
            self._ask(period, sorted(ranks - period.asked), since_ns, now_ns)
            return
        self._period, self.until_ns = None, period.until_ns
        self._recent_events = self._recent_events / 2 + period.events
        self._recent_ns = self._recent_ns / 2 + period.until_ns - period.since_ns
        if self.until_ns - self._slice_began_ns > 2 * focus.slice_ns:
            self._share = 1.0

    def begin(self, watermark_ns: int, followed: list[int], room: float, now_ns: int) -> None:
        """Begins a period with about `room` events at most."""
        length_ns = (
            room * self._recent_ns / max(1.0, self._recent_events) if self._recent_ns else FIRST_PERIOD_NS
        )
        if followed and (until_ns := min(watermark_ns, self.until_ns + int(length_ns))) > self.until_ns:
            self._period = _Period(self.until_ns, until_ns, followed)
            self._ask(
                self._period, followed, self.until_ns, now_ns, new=set(followed).difference(self.followed)
            )
            self.followed = followed

    def skip(self, watermark_ns: int, focus: Focus, is_spent: bool) -> list[TimeSkipped]:
        lag_ns = watermark_ns - self.until_ns
        is_behind = is_spent and lag_ns > MAX_LAG_NS and self.is_slice_whole(focus)
        return [self._skip_to(watermark_ns)] if is_behind or lag_ns > LOST_LAG_NS else []

    def pause(self, until_ns: int, has_changed: bool = False) -> list[TimeSkipped | SampledEvents]:
        """Skips up to that time, and says how much is analysed now."""
        if until_ns - self.until_ns < PAUSE_STEP_NS:
            return []
        return [self._skip_to(until_ns), replace(self._sampled_events([]), has_unexamined_change=has_changed)]

    def is_slice_whole(self, focus: Focus) -> bool:
        """A slice never ends within a long delay, or those would be missed more often than others."""
        analysed_ns = min(self.until_ns, focus.finalized_ns or self.until_ns)
        return analysed_ns - self._slice_began_ns >= focus.slice_ns

    def _ask(
        self, period: _Period, ranks: list[int], since_ns: int, now_ns: int, new: Iterable[int] = ()
    ) -> None:
        self.orders += (
            Order(r, since_ns, period.until_ns, self._positions.get(r, -1), r in new) for r in ranks
        )
        period.asked.update(ranks)
        period.outstanding, period.deadline_ns, period.rounds = (
            set(ranks),
            now_ns + ANSWER_NS,
            period.rounds + 1,
        )

    def _skip_to(self, until_ns: int) -> TimeSkipped:
        if self.until_ns > self._slice_began_ns:
            self.latest_slice_ns = self._slice_began_ns, self.until_ns
        began_ns, ended_ns = self.latest_slice_ns
        self._share = (ended_ns - began_ns) / (until_ns - began_ns)
        self.until_ns = self._slice_began_ns = until_ns
        self._unbroken.clear()
        return TimeSkipped(until_ns)

    def _sampled_events(self, ranges: list[EventRange]) -> SampledEvents:
        rate = round(self._load.events_per_second)
        return SampledEvents(self.followed, ranges, rate, round(self._share, 3), self.cpu_budget)
