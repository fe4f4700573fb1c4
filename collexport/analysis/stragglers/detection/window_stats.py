"""The delays and what-if runs of one window, and what to look into next."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import median, median_low

from collexport.analysis.stragglers.attribution import slow_links
from collexport.analysis.stragglers.attribution.delays import Culprit
from collexport.analysis.stragglers.attribution.profile import Profile
from collexport.analysis.stragglers.attribution.root_cause import Diagnosis, diagnose
from collexport.analysis.stragglers.attribution.what_if import Cure, Scenario, WhatIf
from collexport.analysis.stragglers.detection.delay_history import DelayBucket, DelayHistory
from collexport.analysis.stragglers.detection.delay_stats import DelayStats, Window, pooled
from collexport.analysis.stragglers.detection.suspects import (
    MAX_SUSPECTS,
    RECENT_SPAN,
    ranks_of,
    suspects,
    suspicious_ns,
    tied_groups,
)
from collexport.protocol.events import SECOND_NS
from collexport.report import Cause

# A rank that waits for a core this many times as much as the typical rank is not just unlucky.
STARVED_RATIO = 1.4
# A node's load is taken over this long, and is the same if it has grown by less than this factor.
CROWDING_NS = 3 * SECOND_NS
CROWDING_SLACK = 1.1
# What was seen in less of the time than this says too little about the rest.
MIN_SEEN_SHARE = 0.5


class WindowStats:
    """For one verdict. `everybody` has each rank that reports, and each stage of several ranks."""

    def __init__(
        self,
        ledger: DelayHistory,
        everybody: Collection[Culprit],
        replays: Mapping[Scenario, WhatIf],
        window: Window,
        settled_ns: int,
    ) -> None:
        self.ledger = ledger
        self.histories = {culprit: list(ledger.episodes.get(culprit, ())) for culprit in everybody}
        self._stages = [culprit for culprit in everybody if len(culprit) > 1]
        self._replays = replays
        self.window = window
        self.settled_ns = settled_ns
        self._starved_shares = functools.cache(ledger.starved_shares)
        self._accounts: dict[tuple[Culprit, int], DelayStats] = {}
        self.groups = [
            part for group in tied_groups(self.histories, window) for part in self._by_cause(group)
        ]

    def account(self, group: list[Culprit], window: Window) -> DelayStats:
        if len(group) != 1:
            return pooled((self.histories[culprit] for culprit in group), window)
        # In a large job most ranks have no episode, and so the same account.
        if (key := (group[0] if self.histories[group[0]] else (), window.since_ns)) not in self._accounts:
            self._accounts[key] = DelayStats(self.histories[group[0]], window)
        return self._accounts[key]

    def episodes(self, group: list[Culprit], window: Window) -> list[DelayBucket]:
        return window.within(chain.from_iterable(map(self.histories.__getitem__, group)))

    def stage_mates(self, group: list[Culprit]) -> list[Culprit]:
        """The other ranks of the pipeline stage that holds all of these."""
        ranks = set(ranks_of(group))
        stage = next((stage for stage in self._stages if ranks.issubset(stage)), ())
        return [(rank,) for rank in stage if rank not in ranks and (rank,) in self.histories]

    def gain_ns(self, scenario: Scenario, excess_ns: float, window: Window) -> float | None:
        replay = self._replays.get(scenario)
        return None if replay is None else replay.gain_ns(excess_ns, window.since_ns)

    def seen_share(self, window: Window) -> float:
        """Of its time. Delays go on while events are dropped, so their cost is that of the rest."""
        return max(MIN_SEEN_SHARE, 1 - self.ledger.missed_ns(window.since_ns) / window.observed_ns)

    def jitter_ns(self, window: Window, ranks: Collection[int] = ()) -> float:
        """Where ranks wait for cores, differences of about that size are the scheduler's doing."""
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

    def is_as_crowded_as_before(self, window: Window, lost_ns: float) -> bool:
        """Whether the ranks wait for cores no longer in each step than while transfers took their usual time.

        The moments just before the loss will not do: it may have set in when the node had long been busy.
        """
        ledger, known_ns = self.ledger, self.window.since_ns
        spans = [(end_ns - CROWDING_NS, end_ns) for end_ns in range(window.since_ns, known_ns, -CROWDING_NS)]
        loads = (
            sum(ledger.starved_shares(begin_ns, end_ns).values())
            for begin_ns, end_ns in spans
            if not any(begin_ns < slow.last_ns and slow.first_ns < end_ns for slow in ledger.transfers)
        )
        before = median_low([load for load in loads if load] or [0.0])
        now = sum(ledger.starved_shares(window.since_ns).values())
        pace = 1 - lost_ns / window.observed_ns
        return 0 < now <= CROWDING_SLACK * pace * before

    def _by_cause(self, group: list[Culprit]) -> list[list[Culprit]]:
        """Ranks that are equally slow for different reasons are different culprits."""
        if len(group) == 1:
            return [group]
        causes = {
            culprit: diagnose_episodes(self.episodes([culprit], self.window), 1, None) for culprit in group
        }
        known = {c: found.cause for c, found in causes.items() if found and found.cause != "unknown"}
        first = next(iter(known.values()), None)
        parts: dict[Cause | None, list[Culprit]] = {}
        for culprit in group:
            parts.setdefault(known.get(culprit, first), []).append(culprit)
        return list(parts.values())


def _median_of_others(shares: Mapping[int, float], ranks: Collection[int]) -> float:
    return median([share for rank, share in shares.items() if rank not in ranks] or [0.0])


def diagnose_episodes(episodes: Sequence[DelayBucket], part: float, before: Cause | None) -> Diagnosis | None:
    own, usual = Profile(), Profile()
    for episode in episodes:
        if episode.profiles is not None:
            own.add(episode.profiles[0])
            usual.add(episode.profiles[1])
    return diagnose(own, usual, part, before)


# Of a group of tied ranks, so many are sampled.
MAX_WATCHED_MEMBERS = 2


@dataclass
class Inquiry:
    """What to look into until the next verdict."""

    suspects: list[int] = field(default_factory=list)  # the worst first, and no pipeline stages
    watched: set[int] = field(default_factory=set)
    scenarios: set[Scenario] = field(default_factory=lambda: {Cure.LEVEL})


def inquire(books: WindowStats) -> Inquiry:
    inquiry, window = Inquiry(), books.window
    jitter = books.jitter_ns(window) / window.observed_ns
    for group in suspects(books.groups, books.histories, window, jitter):
        ranks = ranks_of(group)
        inquiry.suspects += [culprit[0] for culprit in group if len(culprit) == 1]
        inquiry.scenarios |= {frozenset(ranks), Cure.FAST}
        inquiry.watched.update(ranks[:MAX_WATCHED_MEMBERS])
        worst = max(books.episodes(group[:1], window), key=lambda e: e.lost_ns, default=None)
        if worst is not None and worst.witness is not None:
            inquiry.watched.add(worst.witness)
        if worst is not None and worst.stage_ns:
            inquiry.scenarios.add(Cure.BALANCE)
    for span in (window, window.last(RECENT_SPAN)):
        episodes = span.within(books.ledger.transfers)
        if sum(episode.other_ns for episode in episodes) > suspicious_ns(span):
            inquiry.scenarios.add(Cure.LINKS)
            inquiry.watched.update(slow_links.worst(episodes).members[:MAX_SUSPECTS])
    return inquiry
