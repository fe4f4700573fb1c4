"""Decides whether a job has stragglers, loses time to all its ranks in turn, or to a slow link."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from statistics import mean, median_low

from collexport.analysis.stragglers.attribution import slow_links
from collexport.analysis.stragglers.attribution.delays import Culprit
from collexport.analysis.stragglers.attribution.pipeline_stages import MIN_PERIOD_NS
from collexport.analysis.stragglers.attribution.root_cause import HINDRANCES, Diagnosis
from collexport.analysis.stragglers.attribution.what_if import Cure
from collexport.analysis.stragglers.detection import suspects
from collexport.analysis.stragglers.detection.candidate import Candidate, Key
from collexport.analysis.stragglers.detection.delay_stats import OTHER_REPEATS, DelayStats, Window
from collexport.analysis.stragglers.detection.significance import could_be_bad_luck
from collexport.analysis.stragglers.detection.window_stats import (
    CROWDING_SLACK,
    WindowStats,
    diagnose_episodes,
)
from collexport.report import Cause, Kind

# A straggler costs this many times what the typical other rank does.
STAND_OUT_RATIO = 3.5
# A rank that hardly ever comes in alone, beside one that costs twice as much, is late while it
# would be waiting anyway.
MIN_SOLE_SHARE = 0.25
SHADOW_RATIO = 2
# Losses do not rotate if one rank has more than this share of them.
MAX_ROTATING_SHARE = STAND_OUT_RATIO / (STAND_OUT_RATIO + 1)
# Nor among fewer ranks than this, counting those with at least this share of the worst one's losses.
MIN_ROTATING_RANKS = 3
MIN_INVOLVEMENT = 0.1
# What a standing finding must still reach, of each bar that it had to pass, so that it does not flap.
HYSTERESIS = 0.7
# Over a short time a few chance delays are a large fraction. So a loss must also be worth reporting
# if it is spread over this share of the window.
GC_MIN_SPAN = 1 / 6
OTHER_MIN_SPAN = 1 / 2
# Less will do for the causes that a noisy machine cannot mimic.
MIN_SPANS: dict[Cause, float] = {
    "gc": GC_MIN_SPAN,
    **dict.fromkeys(("data_loading", "checkpoint", "compiling", "gil_contention", "blocked"), 1 / 3),
}
# And it must have gone on for this share of the window.
GC_LASTING_SPAN = 1 / 15
OTHER_LASTING_SPAN = 1 / 8
# Transfers that have slowed by more than this many times such a rank's excess are not its doing.
MAX_TRANSFER_RATIO = 2
# The ranks' waits for cores add up along a transfer, so this share of its excess on each can explain all.
STARVED_TRANSFER_SHARE = 0.6
# A job that keeps losing this many times what would be reported is not healthy, whoever is to blame.
DOUBT_RATIO = 2


class StragglerRules:
    def __init__(self, books: WindowStats, standing: Collection[Key]) -> None:
        self._books = books
        self._standing = standing

    def suspicions(self) -> list[Candidate]:
        """Only what was seen can make one, but its cost is that of all the time."""
        return [found.scaled(1 / self._books.seen_share(found.window)) for found in self._as_seen()]

    def _as_seen(self) -> list[Candidate]:
        found, rest = [], []
        accounts = [(group, self._books.account(group, self._books.window)) for group in self._books.groups]
        worst_ns = max((account.repeated_ns for _, account in accounts), default=0)
        least_ns = (
            HYSTERESIS * self._books.window.min_lost_fraction * GC_MIN_SPAN * self._books.window.length_ns / 2
        )
        for group, account in accounts if len(self._books.histories) > 1 else ():
            if account.repeated_ns > least_ns and (usual := self._usual_if_outdone(group, account)):
                episodes = self._books.episodes(group, self._books.window)
                is_shared = sum(episode.sole_ns for episode in episodes) < MIN_SOLE_SHARE * account.raw_ns
                if is_shared and SHADOW_RATIO * account.repeated_ns < worst_ns:
                    continue
                if straggler := self._weigh("straggler", group, *usual):
                    found.append(straggler)
                    continue
            rest += group  # too little alone, but it may add up with others like it
        found += self._rotating(rest)
        # Transfers need cores and the GIL too, so a rank that lacks them slows those of all.
        for suspicion in found:
            more_ns = sum(
                episode.other_ns for episode in suspicion.window.within(self._books.ledger.transfers)
            )
            if suspicion.diagnosis.cause in HINDRANCES and more_ns < MAX_TRANSFER_RATIO * suspicion.excess_ns:
                return found  # no link is to blame; if it is stalled, its replay has billed it for them
        return [*found, *self._slow_transfer()]

    def lost_fraction(self, suspicions: Sequence[Candidate]) -> float:
        """If all ranks were equally fast."""
        fractions = [s.lost_fraction for s in suspicions if s.kind != "slow_transfer"]
        cure = Cure.FAST if any(s.kind == "straggler" for s in suspicions) else Cure.LEVEL
        for window in {self._books.window, *(suspicion.window for suspicion in suspicions)}:
            episodes = self._books.episodes(list(self._books.histories), window)
            other_ns = max(0.0, sum(episode.other_ns for episode in episodes) - self._books.jitter_ns(window))
            excess_ns = sum(episode.gc_ns for episode in episodes) + other_ns
            gain_ns = self._books.gain_ns(cure, excess_ns, window)
            seen_ns = self._books.seen_share(window) * window.observed_ns
            fractions.append((excess_ns if gain_ns is None else gain_ns) / seen_ns)
        return max(fractions)

    def doubt(self, suspicions: Sequence[Candidate]) -> str | None:
        """Why a job with no finding cannot be called healthy: it loses much time again and again."""
        window = self._books.window
        account = self._books.account(list(self._books.histories), window)
        excess_ns = account.repeated_ns - self._books.jitter_ns(window)
        gain_ns = self._books.gain_ns(Cure.LEVEL, excess_ns, window) if excess_ns > 0 else None
        if any(s.kind != "slow_transfer" for s in suspicions) or _is_much(account, gain_ns or 0):
            return "ranks keep holding this job up, but it is not yet clear which"
        if suspicions or _is_much(*self._transfers):
            return (
                "transfers have become slow, but it is not clear whether for their links or for want of cores"
            )
        return None

    def _usual_if_outdone(
        self, group: list[Culprit], account: DelayStats
    ) -> tuple[DelayStats, int, int] | None:
        """If the group stands out: its account since it does, and the GC and other losses of such a group."""
        account = account.since_onset(self._books.settled_ns)
        rivals = [c for c in self._books.histories if len(c) == len(group[0]) and c not in group]
        others = [self._books.account([rival], account.window) for rival in rivals]
        gc_ns = len(group) * median_low([other.gc.raw_ns for other in others] or [0])
        other_ns = len(group) * median_low([other.other.repeated_ns for other in others] or [0])
        # Judged on the part that costs more, since noise in the other would hide it.
        is_gc = account.gc.repeated_ns - gc_ns >= account.other.repeated_ns - other_ns
        part, usual_ns = (attrgetter("gc"), gc_ns) if is_gc else (attrgetter("other"), other_ns)
        stands = self._before("straggler", suspects.ranks_of(group)) is not None
        if part(account).repeated_ns <= STAND_OUT_RATIO * (HYSTERESIS if stands else 1) * usual_ns:
            return None
        windows = {account.window}
        # Some rank has always had a bad step or two just now.
        if account.window.is_whole or 0 < part(account).pipeline_steps < OTHER_REPEATS:
            windows.add(self._books.window)
        for window in windows:
            own, of_rivals, of_stage = (
                [part(self._books.account([culprit], window)) for culprit in some]
                for some in (group, rivals, self._books.stage_mates(group))
            )
            if could_be_bad_luck(own, of_rivals, of_stage, stands):
                return None
        return account, gc_ns, other_ns

    def _rotating(self, rest: list[Culprit]) -> Iterator[Candidate]:
        account = self._books.account(rest, self._books.window).since_onset(self._books.settled_ns)
        if found := self._weigh("rotating", rest, account, 0, self._books.jitter_ns(account.window)):
            parts = [self._books.account([culprit], account.window) for culprit in rest]
            shares = [(part.gc if found.diagnosis.cause == "gc" else part.other).raw_ns for part in parts]
            involved = [c for c, ns in zip(rest, shares, strict=True) if ns >= MIN_INVOLVEMENT * max(shares)]
            is_spread = max(shares) <= MAX_ROTATING_SHARE * sum(shares)
            if is_spread and len(involved) >= min(MIN_ROTATING_RANKS, len(rest)):
                yield replace(found, involved=suspects.ranks_of(involved))

    @cached_property
    def _transfers(self) -> tuple[DelayStats, float]:
        """Those that have become slow, and what that costs."""
        history = list(self._books.ledger.transfers)
        account = DelayStats(history, self._books.window).since_onset(self._books.settled_ns)
        gain_ns = self._books.gain_ns(Cure.LINKS, account.repeated_ns, account.window)
        return account, account.repeated_ns if gain_ns is None else gain_ns

    def _slow_transfer(self) -> Iterator[Candidate]:
        account, lost_ns = self._transfers
        window, excess_ns = account.window, account.repeated_ns
        stands = any(kind == "slow_transfer" for kind, _, _ in self._standing)
        sure_ns = min(excess_ns, lost_ns)
        if sure_ns and not stands and _is_worth_it(account, False, stands, sure_ns, OTHER_MIN_SPAN):
            sure_ns = min(sure_ns, self._not_for_want_of_cores_ns(window, excess_ns, lost_ns))
        if sure_ns and _is_worth_it(account, False, stands, sure_ns, OTHER_MIN_SPAN):
            ranks, evidence = slow_links.describe(account.episodes)
            diagnosis = Diagnosis("unknown", None, evidence)
            yield Candidate("slow_transfer", ranks, diagnosis, window, lost_ns, excess_ns, 0, (), ranks)

    def _not_for_want_of_cores_ns(self, window: Window, excess_ns: int, lost_ns: float) -> float:
        """A transfer on the host is as late as the threads that make it have had to wait for cores."""
        shares = self._books.ledger.starved_shares(window.since_ns, native=True)
        native_ns = mean(shares.values() or [0.0]) * window.observed_ns
        waits_ns = native_ns + self._books.jitter_ns(window)
        if self._books.is_as_crowded_as_before(window, lost_ns):
            return excess_ns - (CROWDING_SLACK - 1) * waits_ns  # they may have grown by that much unnoticed
        return 0 if native_ns > STARVED_TRANSFER_SHARE * excess_ns else excess_ns - waits_ns

    def _weigh(
        self, kind: Kind, group: list[Culprit], account: DelayStats, usual_gc_ns: float, usual_other_ns: float
    ) -> Candidate | None:
        """Name the cause and the cost, if the loss is worth a finding."""
        window, involved = account.window, suspects.ranks_of(group)
        ranks = involved if kind == "straggler" else ()
        gc_ns = max(0.0, account.gc.repeated_ns - usual_gc_ns)
        other_ns = max(0.0, account.other.repeated_ns - usual_other_ns)
        excess_ns, before = gc_ns + other_ns, self._before(kind, ranks)
        is_gc = gc_ns > other_ns * (1 if before is None else HYSTERESIS if before == "gc" else 1 / HYSTERESIS)
        if not excess_ns or (
            not is_gc and before is None and account.gc.raw_ns > max(other_ns, 2 * gc_ns) and window.is_young
        ):
            return None  # pauses may well explain it, but have not repeated yet

        episodes = self._books.episodes(group, window)
        diagnosis = Diagnosis("gc") if is_gc else diagnose_episodes(episodes, other_ns / excess_ns, before)
        diagnosis = diagnosis or Diagnosis("unknown")
        is_stage = 2 * sum(episode.stage_ns for episode in episodes) > account.raw_ns
        # A cure takes the rank's ordinary jitter with it, and the replay has allowed for that.
        own_ns = account.repeated_ns - min(usual_gc_ns, account.gc.repeated_ns)
        cured_ns = self._books.gain_ns(frozenset(ranks), own_ns, window) if ranks else None
        level_ns = self._books.gain_ns(Cure.FAST if ranks else Cure.LEVEL, excess_ns, window)
        lost_ns = next(ns for ns in (cured_ns, level_ns, excess_ns) if ns is not None)
        # Where a second rank is nearly as slow, curing one gains little, yet the job does lose the time.
        at_stake_ns = lost_ns if is_stage else min(excess_ns, max(lost_ns, level_ns or 0))

        min_span = MIN_SPANS.get(diagnosis.cause, OTHER_MIN_SPAN) if ranks or is_gc else OTHER_MIN_SPAN
        balanced_ns = self._books.gain_ns(Cure.BALANCE, own_ns, window) if is_stage else None
        if balanced_ns is not None and diagnosis.cause in ("compute", "unknown"):
            # This may be just the stage's share of the model, which can only be moved to other stages.
            # The whole loss shows that it is no chance, so that gain need only be a large enough fraction.
            early = max(1, OTHER_MIN_SPAN * window.length_ns / window.observed_ns)
            at_stake_ns = min(max(at_stake_ns, balanced_ns), early * balanced_ns)
            lost_ns = balanced_ns if diagnosis.cause == "unknown" else lost_ns
        if ranks and diagnosis.cause in ("cpu_starved", "unknown"):
            at_stake_ns -= self._books.jitter_ns(window, ranks)
        if not _is_worth_it(account, is_gc, before is not None, at_stake_ns, min_span):
            return None
        if is_stage and lost_ns == cured_ns and window is not self._books.window:
            lost_ns = max(lost_ns, self._at_full_rate_ns(ranks, account))
        return Candidate(
            kind,
            ranks,
            diagnosis,
            window,
            lost_ns,
            excess_ns,
            gc_ns / excess_ns,
            episodes,
            involved,
            is_stage,
            balanced_ns,
        )

    def _at_full_rate_ns(self, ranks: tuple[int, ...], account: DelayStats) -> float:
        """Stages are compared over two past periods, so only after those does a new fault show fully."""
        later = account.after(2 * MIN_PERIOD_NS)
        gain_ns = self._books.gain_ns(frozenset(ranks), later.other.repeated_ns, later.window)
        return (gain_ns or 0) * account.window.observed_ns / later.window.observed_ns

    def _before(self, kind: Kind, ranks: tuple[int, ...]) -> Cause | None:
        """The cause of the finding that stands for these ranks."""
        causes = (c for k, of, c in self._standing if k == kind and (of == ranks or set(of) & set(ranks)))
        return next(causes, None)


def _is_much(account: DelayStats, lost_ns: float) -> bool:
    """A loss that accuses nobody need not wait until it is large for the whole window."""
    is_gc = account.gc.repeated_ns > account.other.repeated_ns
    return _is_worth_it(account, is_gc, False, lost_ns / DOUBT_RATIO, min_span=0)


def _is_worth_it(account: DelayStats, is_gc: bool, stands: bool, lost_ns: float, min_span: float) -> bool:
    window, part = account.window, account.gc if is_gc else account.other
    needed_ns = window.min_lost_fraction * max(window.observed_ns, min_span * window.length_ns)
    if stands:
        return part.current and lost_ns > HYSTERESIS * needed_ns
    has_lasted = part.lasted_ns >= (GC_LASTING_SPAN if is_gc else OTHER_LASTING_SPAN) * window.length_ns
    return part.current and has_lasted and (is_gc or part.outlives_warm_up) and lost_ns > needed_ns
