"""Decides when the search for stragglers goes on, within its allowance of events and its CPU budget."""

from collexport.analysis.inputs import AnalysisInput
from collexport.analysis.stragglers.focus import Focus
from collexport.hub.summing.budget import CpuBudget, JobSums
from collexport.hub.summing.fetcher import Fetcher
from collexport.hub.summing.load import Load
from collexport.hub.summing.rank_sums import RankSums
from collexport.hub.summing.selection import FollowedRanks
from collexport.protocol.events import SECOND_NS
from collexport.sums.tables import Mask

# While the search is paused, this much of the past is left for an urgent one.
LOOK_BACK_NS = 4 * SECOND_NS
# What has been saved up is spent in periods of this much allowance, so that the hub keeps answering.
ROOM_NS = SECOND_NS


class Search:
    def __init__(self, sums: RankSums, load: Load, budget: CpuBudget | None, since_ns: int) -> None:
        self.fetcher = Fetcher(load, since_ns)
        self._sums, self._load, self._budget = sums, load, budget
        self._followed = FollowedRanks(sums)

    @property
    def is_paused(self) -> bool:
        return self._budget is not None and self._budget.is_paused

    def pause_at_once(self, followed: list[int]) -> None:
        """The budget has gone into whole batches, which count as the first slice."""
        assert self._budget is not None
        self._budget.pause()
        fetcher = self.fetcher
        fetcher.cpu_budget, fetcher.followed = self._budget.share, followed
        fetcher.latest_slice_ns = fetcher.until_ns - self._load.period_ns, fetcher.until_ns

    def advance(
        self, focus: Focus, is_reachable: Mask, watermark_ns: int, interval_ns: int, now_ns: int
    ) -> list[AnalysisInput]:
        """A skip comes only a tick after a period has ended, so that the analysis has had that period."""
        fetcher, load, was_idle = self.fetcher, self._load, self.fetcher.is_idle
        fetcher.go_on(focus, is_reachable.__getitem__, now_ns)
        if not fetcher.is_idle:
            return []
        left, per_second = max(0.0, load.left), load.allowance
        is_spent = left < per_second * interval_ns / SECOND_NS
        if not was_idle and (is_spent or (self._budget and self._budget.is_spent)):
            return []
        inputs = self._keep_budget(focus, watermark_ns, now_ns)
        if self.is_paused:
            return inputs
        inputs += fetcher.skip(watermark_ns, focus, is_spent)
        if watermark_ns - fetcher.until_ns >= interval_ns / 2 and not is_spent:
            followed = self._followed.choose(
                focus, is_reachable, load.events_per_second <= per_second / 2, now_ns
            )
            fetcher.begin(
                watermark_ns, followed, min(left, per_second * (ROOM_NS + interval_ns) / SECOND_NS), now_ns
            )
        return inputs

    def _keep_budget(self, focus: Focus, watermark_ns: int, now_ns: int) -> list[AnalysisInput]:
        if (budget := self._budget) is None:
            return []
        fetcher, was_paused = self.fetcher, budget.is_paused
        sums = JobSums(
            self._load.recent_per_second, now_ns - self._load.active_ns, self._sums.shares[0].copy()
        )
        budget.decide(focus, sums, fetcher.is_slice_whole(focus))
        if budget.is_paused:
            fetcher.cpu_budget = budget.share
            return [*fetcher.pause(watermark_ns - LOOK_BACK_NS, budget.has_unexamined_change)]
        # An ordinary slice begins now, since the ranks have taken few samples in the pause.
        return [*fetcher.pause(watermark_ns)] if was_paused and not budget.is_urgent else []
