"""Gives the rules a view of one window: each origin's delays, the what-if gains and the waits for cores."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from statistics import median

from collexport.analysis import thresholds
from collexport.analysis.stragglers.attribution.delays import DelayOrigin
from collexport.analysis.stragglers.attribution.hidden_work import HiddenWork
from collexport.analysis.stragglers.attribution.prefetching import LoaderLoad
from collexport.analysis.stragglers.attribution.root_cause import Diagnosis, diagnose
from collexport.analysis.stragglers.attribution.slow_majority import SlowMajority
from collexport.analysis.stragglers.attribution.what_if import Scenario, ScenarioOrRanks, WhatIf
from collexport.analysis.stragglers.detection.delay_history import DelayBucket, DelayHistory, profiles
from collexport.analysis.stragglers.detection.delay_stats import DelayStats, Window, pooled
from collexport.report import Cause


class WindowStats:
    """Serves one verdict. `origins` has each rank that reports, and each stage of several ranks."""

    def __init__(
        self,
        history: DelayHistory,
        origins: Collection[DelayOrigin],
        what_ifs: Mapping[ScenarioOrRanks, WhatIf],
        window: Window,
        finalized_ns: int,
        loader_load: LoaderLoad,
        majority: SlowMajority,
        hidden_work: HiddenWork,
    ) -> None:
        self.history = history
        self.histories = {origin: list(history.buckets.get(origin, ())) for origin in origins}
        self._stages = [origin for origin in origins if len(origin) > 1]
        self._what_ifs = what_ifs
        self._hidden_work = hidden_work
        self.window = window
        self.finalized_ns = finalized_ns
        self._starved_shares = functools.cache(history.starved_shares)
        self._stats: dict[tuple[DelayOrigin, int], DelayStats] = {}
        self.loaders = loader_load.slow_loaders(window.since_ns, history.pace(), self._delay_ns)
        self.diagnoses: dict[tuple[int, ...], Diagnosis] = {}  # of a majority that is proved to be slow
        together = set(self.loaders.ranks)
        if majority.imbalance and majority.norm:
            together.update(majority.imbalance.slow)
            self.diagnoses[tuple(sorted(together))] = majority.diagnosis
        # Origins that are tied form a group, and are judged as one. Most are alone in theirs.
        self.groups = [part for group in self._tied_groups(together) for part in self._by_cause(group)]
        self.groups += [[(rank,) for rank in sorted(together)]] * bool(together)

    @functools.cached_property
    def transfers(self) -> tuple[DelayStats, float]:
        """Returns the stats of the transfers that have become slow, and what they cost."""
        stats = DelayStats(list(self.history.transfers), self.window).since_onset(self.finalized_ns)
        gain_ns = self.gain_ns(Scenario.USUAL_LINKS, stats.repeated_ns, stats.window)
        return stats, stats.repeated_ns if gain_ns is None else gain_ns

    def stats(self, group: list[DelayOrigin], window: Window) -> DelayStats:
        if len(group) != 1:
            return pooled((self.histories[origin] for origin in group), window)
        # In a large job most ranks have no bucket, and so the same stats.
        if (key := (group[0] if self.histories[group[0]] else (), window.since_ns)) not in self._stats:
            self._stats[key] = DelayStats(self.histories[group[0]], window)
        return self._stats[key]

    def buckets(self, group: list[DelayOrigin], window: Window) -> list[DelayBucket]:
        return window.within(chain.from_iterable(map(self.histories.__getitem__, group)))

    def peers(self, group: list[DelayOrigin]) -> list[DelayOrigin]:
        """In a pipeline the path may keep to one stage, whose ranks then get all chance delays."""
        ranks = set(ranks_of(group))
        stage = next((stage for stage in self._stages if ranks < set(stage)), None)
        others = [(rank,) for rank in stage] if stage else self.histories
        return [o for o in others if len(o) == len(group[0]) and o[0] not in ranks and o in self.histories]

    def needs_other_loaders(self, named: Collection[int], involved: Collection[int]) -> bool:
        """Returns whether curing the named ranks may only make others wait for their own loaders."""
        slow, has_fast_peer = self.loaders.ranks, len(named) < len(self.histories) - len(self._stages)
        is_whole = self.loaders.are_all_known and slow.issubset(named) and has_fast_peer
        return not slow.isdisjoint(involved) and not is_whole

    def most_gain_ns(self, group: list[DelayOrigin], cause: Cause, excess_ns: float, window: Window) -> float:
        """Bounds what curing the ranks would gain, by the work that their peers do while they wait."""
        ranks, buckets = ranks_of(group), self.buckets(group, window)
        peers = {bucket.baseline_rank for bucket in buckets if bucket.baseline_rank is not None}
        idle, work = self._hidden_work.shares(ranks, peers.difference(ranks), window.since_ns)
        excess = excess_ns / window.observed_ns
        most = excess - min(idle, excess) + max(0.0, work)
        most = (
            most if most < thresholds.HYSTERESIS * excess else math.inf
        )  # anything nearer is sampling error
        return min(most, self.loaders.most_gain(ranks) if cause == "data_loading" else 1) * window.observed_ns

    def gain_ns(self, scenario: ScenarioOrRanks, excess_ns: float, window: Window) -> float | None:
        what_if = self._what_ifs.get(scenario)
        return None if what_if is None else what_if.gain_ns(excess_ns, window.since_ns)

    def seen_share(self, window: Window) -> float:
        """Returns the share of the window that no dropped events hid. We take the rest to be like it."""
        missed_ns = self.history.missed_ns(window.since_ns)
        return max(thresholds.MIN_SEEN_SHARE, 1 - missed_ns / window.observed_ns)

    def jitter_ns(self, window: Window, ranks: Collection[int] = ()) -> float:
        """Returns the loss that the Linux scheduler explains, or 0 if these ranks lack cores unusually."""
        shares = self._starved_shares(window.since_ns)
        usual = _median_of_others(shares, ranks)
        native = self._starved_shares(window.since_ns, native=True) if ranks else {}
        # A thread sleeps while it is its OpenMP helpers that wait.
        usual_native = _median_of_others(native, ranks) + usual if native.keys() - ranks else math.inf
        most, most_native = (thresholds.STARVED_RATIO * share for share in (usual, usual_native))
        is_worse = any(shares.get(rank, 0) > most or native.get(rank, 0) > most_native for rank in ranks)
        return 0 if is_worse else usual * window.observed_ns

    def _delay_ns(self, ranks: Collection[int]) -> int:
        return sum(bucket.lost_ns for rank in ranks for bucket in self.histories[rank,])

    def _tied_groups(self, left_out: Collection[int]) -> list[list[DelayOrigin]]:
        """Groups the origins that mostly share their delays, each under the lowest of their ranks."""
        lost_ns = dict.fromkeys(self.histories, 0)
        leaders: dict[DelayOrigin, DelayOrigin] = {}
        for origin, history in self.histories.items():
            if not history:
                continue
            buckets, tied_ns = self.window.within(history), Counter[int]()
            lost_ns[origin] = sum(bucket.lost_ns for bucket in buckets)
            for bucket in buckets:
                tied_ns.update(bucket.tied_ns)
            if tied_ns.total() > thresholds.MIN_TIED_SHARE * lost_ns[origin]:
                lowest = max(tied_ns, key=tied_ns.__getitem__)
                if lowest < origin[0]:
                    leaders[origin] = (lowest,)

        by_leader = defaultdict(list)
        for origin in (o for o in self.histories if len(o) > 1 or o[0] not in left_out):
            leader = origin
            while leader in leaders:
                leader = leaders[leader]
            by_leader[leader].append(origin)
        groups = []
        for tied in by_leader.values():
            floor_ns = thresholds.MIN_MEMBER_SHARE * max(map(lost_ns.__getitem__, tied))
            groups.append([origin for origin in tied if lost_ns[origin] >= floor_ns])
            groups += [[origin] for origin in tied if lost_ns[origin] < floor_ns]
        return groups

    def _by_cause(self, group: list[DelayOrigin]) -> list[list[DelayOrigin]]:
        """Ranks that are equally slow for different reasons are judged apart."""
        if len(group) == 1:
            return [group]
        causes = {o: diagnose(*profiles(self.buckets([o], self.window)), 1, None).cause for o in group}
        known = {origin: cause for origin, cause in causes.items() if cause != "unknown"}
        first = next(iter(known.values()), None)
        parts: dict[Cause | None, list[DelayOrigin]] = {}
        for origin in group:
            parts.setdefault(known.get(origin, first), []).append(origin)
        return list(parts.values())


def _median_of_others(shares: Mapping[int, float], ranks: Collection[int]) -> float:
    return median([share for rank, share in shares.items() if rank not in ranks] or [0.0])


def ranks_of(group: Sequence[DelayOrigin]) -> tuple[int, ...]:
    return tuple(sorted({rank for origin in group for rank in origin}))
