"""Decides from the window's episodes whether the job has stragglers, or loses time to all in turn."""

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from collexport.analysis.slow.ledger import Episode
from collexport.report import Cause, Kind

# How many episodes make a repetition. A pause is direct evidence, so it needs fewer.
GC_REPEATS = 3
OTHER_REPEATS = 4
# Full collections of a large heap are long and rare, so their repetition may take this many windows.
REMEMBERED_WINDOWS = 3
# No episode counts for more than this many times the last of those, so a one-off counts for little.
OUTLIER_RATIO = 2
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
# A finding clears when its delay is overdue by this factor, but within these shares of the window.
TURN_SLACK = 1.5
MIN_PATIENCE, MAX_PATIENCE = 0.5, 0.85
# Early in a job a few chance delays are a large fraction. So a loss must also be worth reporting
# if it is spread over this share of the window.
GC_MIN_SPAN = 1 / 6
OTHER_MIN_SPAN = 1 / 2
# Until this share of the window has passed, we wait to see whether what has happened repeats.
YOUNG_SPAN = 1 / 4

Key = tuple[Kind, tuple[int, ...], Cause]


@dataclass(frozen=True)
class Suspicion:
    key: Key
    gc_ns: float
    other_ns: float
    episodes: Sequence[Episode]
    ranks_involved: int

    @property
    def lost_ns(self) -> float:
        return self.gc_ns + self.other_ns


@dataclass(frozen=True)
class Window:
    episodes: Mapping[int, Sequence[Episode]]  # of every rank that reports, earlier ones included
    starved_shares: Mapping[int, float]
    end_ns: int
    length_ns: int
    observed_ns: int  # less than the length while the job is young
    min_lost_fraction: float

    def within(self, episodes: Sequence[Episode]) -> list[Episode]:
        return [episode for episode in episodes if episode.first_ns >= self.end_ns - self.length_ns]

    @property
    def is_young(self) -> bool:
        return self.observed_ns < YOUNG_SPAN * self.length_ns

    @property
    def scheduling_ns(self) -> float:
        """Where ranks wait for cores, differences of about that size are the scheduler's doing."""
        return median(self.starved_shares.values() or [0.0]) * self.observed_ns


class _Part:
    """One cause's part in the window. `amounts` are times and losses, and may reach further back."""

    def __init__(self, amounts: list[tuple[int, int]], repeats: int, window: Window) -> None:
        largest = heapq.nlargest(repeats, (amount for _, amount in amounts))
        typical_ns = largest[-1] if len(largest) == repeats else 0
        inside = [amount for at, amount in amounts if at >= window.end_ns - window.length_ns]
        self.raw_ns = sum(inside)
        self.repeated_ns = sum(min(amount, OUTLIER_RATIO * typical_ns) for amount in inside)
        # A fault that has missed its turn has stopped, and need not wait until it has left the window.
        times = [at for at, amount in amounts if amount * OUTLIER_RATIO >= typical_ns > 0]
        turn_ns = max((later - earlier for earlier, later in pairwise(times[-repeats:])), default=0)
        patience_ns = min(
            max(MIN_PATIENCE * window.length_ns, TURN_SLACK * turn_ns), MAX_PATIENCE * window.length_ns
        )
        self.current = bool(times) and window.end_ns - times[-1] <= patience_ns


class _Account:
    def __init__(self, history: Sequence[Episode], window: Window) -> None:
        self.history = history
        self.episodes = episodes = window.within(history)
        self.gc = _Part([(e.first_ns, e.gc_ns) for e in history], GC_REPEATS, window)
        self.other = _Part([(e.first_ns, e.other_ns) for e in episodes], OTHER_REPEATS, window)
        self.repeated_ns = self.gc.repeated_ns + self.other.repeated_ns
        self.mostly_shared = sum(e.sole_ns for e in episodes) < MIN_SOLE_SHARE * (
            self.gc.raw_ns + self.other.raw_ns
        )


def suspicions(window: Window, standing: Collection[Key]) -> list[Suspicion]:
    accounts = {rank: _Account(episodes, window) for rank, episodes in window.episodes.items()}
    if len(accounts) < 2:
        return []
    worst_ns = max(account.repeated_ns for account in accounts.values())
    by_gc = sorted(account.gc.raw_ns for account in accounts.values())
    by_other = sorted(account.other.repeated_ns for account in accounts.values())

    stragglers, rest = [], []
    for rank, account in accounts.items():
        usual = (
            _median_without(by_gc, account.gc.raw_ns),
            _median_without(by_other, account.other.repeated_ns),
        )
        stands = any(key[:2] == ("straggler", (rank,)) for key in standing)
        if not _stands_out(account, *usual, STAND_OUT_RATIO * (HYSTERESIS if stands else 1)):
            rest.append(account)
        elif not account.mostly_shared or SHADOW_RATIO * account.repeated_ns >= worst_ns:
            stragglers.append(_straggler(rank, account, *usual, window, standing))
            if stragglers[-1] is None:  # too small alone, but it may add up with others like it
                rest.append(account)
    return [found for found in [*stragglers, _rotating(rest, window, standing)] if found]


def _stands_out(account: _Account, usual_gc_ns: float, usual_other_ns: float, ratio: float) -> bool:
    """Judged on the cause that costs more, since noise in the other would hide it."""
    gc_ns, other_ns = account.gc.repeated_ns, account.other.repeated_ns
    if gc_ns - usual_gc_ns >= other_ns - usual_other_ns:
        return gc_ns > ratio * usual_gc_ns
    return other_ns > ratio * usual_other_ns


def _straggler(
    rank: int,
    account: _Account,
    usual_gc_ns: float,
    usual_other_ns: float,
    window: Window,
    standing: Collection[Key],
) -> Suspicion | None:
    gc_ns = max(0.0, account.gc.repeated_ns - usual_gc_ns)
    other_ns = max(0.0, account.other.repeated_ns - usual_other_ns)
    key = _judge("straggler", (rank,), account, gc_ns, other_ns, window, standing)
    return Suspicion(key, gc_ns, other_ns, account.episodes, 1) if key else None


def _rotating(accounts: list[_Account], window: Window, standing: Collection[Key]) -> Suspicion | None:
    pooled = _Account(_merged([e for account in accounts for e in account.history]), window)
    gc_ns = pooled.gc.repeated_ns
    other_ns = max(0.0, pooled.other.repeated_ns - window.scheduling_ns)
    key = _judge("rotating", (), pooled, gc_ns, other_ns, window, standing)
    if key is None:
        return None
    shares = [(account.gc if key[2] == "gc" else account.other).raw_ns for account in accounts]
    involved = sum(share >= MIN_INVOLVEMENT * max(shares) for share in shares)
    if max(shares) > MAX_ROTATING_SHARE * sum(shares) or involved < min(MIN_ROTATING_RANKS, len(accounts)):
        return None
    episodes = [episode for account in accounts for episode in account.episodes]
    return Suspicion(key, gc_ns, other_ns, episodes, involved)


def _merged(episodes: list[Episode]) -> list[Episode]:
    """Several ranks' episodes as the job's, so that one rough start is not taken for a repetition."""
    merged: list[Episode] = []
    for episode in sorted(episodes, key=lambda episode: episode.first_ns):
        if not merged or (episode.first_ns > merged[-1].last_ns and episode.step != merged[-1].step):
            merged.append(Episode(episode.first_ns, episode.last_ns, episode.step))
        merged[-1].gc_ns += episode.gc_ns
        merged[-1].other_ns += episode.other_ns
    return merged


def _judge(
    kind: Kind,
    ranks: tuple[int, ...],
    account: _Account,
    gc_ns: float,
    other_ns: float,
    window: Window,
    standing: Collection[Key],
) -> Key | None:
    """Name the cause, if the loss is worth a finding."""
    before = next((key[2] for key in standing if key[:2] == (kind, ranks)), None)
    bar = {None: 1.0, "gc": HYSTERESIS, "unknown": 1 / HYSTERESIS}[before]
    cause: Cause = "gc" if gc_ns > bar * other_ns else "unknown"
    if (
        cause == "unknown"
        and before is None
        and account.gc.raw_ns > max(other_ns, 2 * gc_ns)
        and window.is_young
    ):
        return None  # pauses may well explain it, but have not repeated yet

    part, min_span = (account.gc, GC_MIN_SPAN) if cause == "gc" else (account.other, OTHER_MIN_SPAN)
    needed_ns = window.min_lost_fraction * max(window.observed_ns, min_span * window.length_ns)
    if part.current and gc_ns + other_ns > needed_ns * (HYSTERESIS if before else 1):
        return kind, ranks, cause
    return None


def _median_without(ordered: list[int], own: int) -> int:
    """The lower median of the other ranks' values."""
    middle = (len(ordered) - 2) // 2
    return ordered[middle] if ordered[middle] < own else ordered[middle + 1]
