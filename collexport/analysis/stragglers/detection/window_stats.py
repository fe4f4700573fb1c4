"""Gives the rules a view of one window: each origin's delays, the what-if gains and the waits for cores."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from statistics import median, median_low

from collexport.analysis.stragglers.attribution.delays import DelayOrigin
from collexport.analysis.stragglers.attribution.root_cause import diagnose
from collexport.analysis.stragglers.attribution.what_if import ScenarioOrRanks, WhatIf
from collexport.analysis.stragglers.detection.delay_history import DelayBucket, DelayHistory, profiles
from collexport.analysis.stragglers.detection.delay_stats import DelayStats, Window, pooled
from collexport.protocol.events import SECOND_NS
from collexport.report import Cause

# Ranks are judged as one if they share this much of their delays, and each has this share of the worst one's.
MIN_TIED_SHARE = 0.4
MIN_MEMBER_SHARE = 0.3
# A rank that waits for a core this many times as much as the typical rank lacks cores by more than chance.
STARVED_RATIO = 1.4
# A node's load is taken over this long, and is the same if it has grown by less than this factor.
LOAD_NS = 3 * SECOND_NS
LOAD_SLACK = 1.1
# A loss is extrapolated as if at least this share of the time had been seen.
MIN_SEEN_SHARE = 0.5


class WindowStats:
    """Serves one verdict. `origins` has each rank that reports, and each stage of several ranks."""

    def __init__(
        self,
        history: DelayHistory,
        origins: Collection[DelayOrigin],
        what_ifs: Mapping[ScenarioOrRanks, WhatIf],
        window: Window,
        finalized_ns: int,
    ) -> None:
        self.history = history
        self.histories = {origin: list(history.buckets.get(origin, ())) for origin in origins}
        self._stages = [origin for origin in origins if len(origin) > 1]
        self._what_ifs = what_ifs
        self.window = window
        self.finalized_ns = finalized_ns
        self._starved_shares = functools.cache(history.starved_shares)
        self._stats: dict[tuple[DelayOrigin, int], DelayStats] = {}
        # Origins that are tied form a group, and are judged as one. Most are alone in theirs.
        self.groups = [part for group in self._tied_groups() for part in self._by_cause(group)]

    def stats(self, group: list[DelayOrigin], window: Window) -> DelayStats:
        if len(group) != 1:
            return pooled((self.histories[origin] for origin in group), window)
        # In a large job most ranks have no bucket, and so the same stats.
        if (key := (group[0] if self.histories[group[0]] else (), window.since_ns)) not in self._stats:
            self._stats[key] = DelayStats(self.histories[group[0]], window)
        return self._stats[key]

    def buckets(self, group: list[DelayOrigin], window: Window) -> list[DelayBucket]:
        return window.within(chain.from_iterable(map(self.histories.__getitem__, group)))

    def stage_peers(self, group: list[DelayOrigin]) -> list[DelayOrigin]:
        """Returns the other ranks of the pipeline stage that holds all of these."""
        ranks = set(ranks_of(group))
        stage = next((stage for stage in self._stages if ranks.issubset(stage)), ())
        return [(rank,) for rank in stage if rank not in ranks and (rank,) in self.histories]

    def gain_ns(self, scenario: ScenarioOrRanks, excess_ns: float, window: Window) -> float | None:
        what_if = self._what_ifs.get(scenario)
        return None if what_if is None else what_if.gain_ns(excess_ns, window.since_ns)

    def seen_share(self, window: Window) -> float:
        """Returns the share of the window that no dropped events hid. We take the rest to be like it."""
        return max(MIN_SEEN_SHARE, 1 - self.history.missed_ns(window.since_ns) / window.observed_ns)

    def jitter_ns(self, window: Window, ranks: Collection[int] = ()) -> float:
        """Returns the loss that the Linux scheduler explains, or 0 if these ranks lack cores unusually."""
        shares = self._starved_shares(window.since_ns)
        usual = _median_of_others(shares, ranks)
        native = self._starved_shares(window.since_ns, native=True) if ranks else {}
        # A thread sleeps while it is its OpenMP helpers that wait.
        usual_native = _median_of_others(native, ranks) + usual if native.keys() - ranks else math.inf
        is_worse = any(
            shares.get(rank, 0) > STARVED_RATIO * usual or native.get(rank, 0) > STARVED_RATIO * usual_native
            for rank in ranks
        )
        return 0 if is_worse else usual * window.observed_ns

    def has_usual_cpu_wait(self, window: Window, lost_ns: float) -> bool:
        """Returns whether ranks wait for cores no longer in each step than while transfers were fast.

        The moments just before the loss will not do: it may have set in when the node had long been busy.
        """
        history, known_ns = self.history, self.window.since_ns
        spans = [(end_ns - LOAD_NS, end_ns) for end_ns in range(window.since_ns, known_ns, -LOAD_NS)]
        loads = (
            sum(history.starved_shares(begin_ns, end_ns).values())
            for begin_ns, end_ns in spans
            if not any(begin_ns < slow.last_ns and slow.first_ns < end_ns for slow in history.transfers)
        )
        before = median_low([load for load in loads if load] or [0.0])
        now = sum(history.starved_shares(window.since_ns).values())
        pace = 1 - lost_ns / window.observed_ns
        return 0 < now <= LOAD_SLACK * pace * before

    def _tied_groups(self) -> list[list[DelayOrigin]]:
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
            if tied_ns.total() > MIN_TIED_SHARE * lost_ns[origin]:
                lowest = max(tied_ns, key=tied_ns.__getitem__)
                if lowest < origin[0]:
                    leaders[origin] = (lowest,)

        by_leader = defaultdict(list)
        for origin in self.histories:
            leader = origin
            while leader in leaders:
                leader = leaders[leader]
            by_leader[leader].append(origin)
        groups = []
        for tied in by_leader.values():
            if len(tied) == 1:
                groups.append(tied)
                continue
            floor_ns = MIN_MEMBER_SHARE * max(lost_ns[origin] for origin in tied)
            together = [origin for origin in tied if lost_ns[origin] >= floor_ns]
            if 2 * len(together) > len(self.histories):  # then they are the norm
                together = []
            groups += [[origin] for origin in set(tied).difference(together)] + [together] * bool(together)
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
