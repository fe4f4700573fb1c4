"""Holds the sums of a period of whole steps. The sums of several periods add up."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from collexport.report import SHARES, Cause, Share

TrafficKey = tuple[str, int]  # the group's label and the operation

S = TypeVar("S", bound="_Sums")


@dataclass
class _Sums:
    def add(self, other: Any) -> None:
        own = vars(self)
        for name, more in vars(other).items():
            if type(more) is Counter:
                counts = own[name]
                for key, count in more.items():  # `update` takes several times as long
                    counts[key] = counts.get(key, 0) + count
            elif isinstance(more, _Sums):
                own[name].add(more)
            else:
                own[name] += more

    @classmethod
    def of(cls: type[S], parts: Iterable[S]) -> S:
        total = cls()
        for part in parts:
            total.add(part)
        return total


@dataclass
class Split(_Sums):
    """Splits the time of some ranks. Waits and GC pauses are measured, and samples divide the rest."""

    measured_ns: Counter[Share] = field(default_factory=Counter)
    rest_ns: int = 0
    sampled_ns: Counter[Share] = field(default_factory=Counter)  # the weights of the samples in the rest
    samples: int = 0
    # A thread lacks a core or the GIL in the midst of other things, so these overlap the shares.
    contention_ns: Counter[Cause] = field(default_factory=Counter)

    @property
    def total_ns(self) -> int:
        return self.measured_ns.total() + self.rest_ns

    def time_ns(self, name: Any) -> float:
        """Returns the time in a share, or in waits for a core or the GIL."""
        weight_ns = self.sampled_ns.get(name)
        part = weight_ns / self.sampled_ns.total() if weight_ns else name == "unknown" and not self.samples
        return self.measured_ns.get(name, 0) + part * self.rest_ns + max(0, self.contention_ns.get(name, 0))

    def share(self, name: Share | Cause) -> float:
        return self.time_ns(name) / self.total_ns if self.total_ns else float(name == "unknown")

    def shares(self) -> dict[Share, float]:
        return {name: self.share(name) for name in SHARES}


@dataclass
class Work(_Sums):
    """Describes how much the steps do, as far as that can be seen."""

    rank_steps: int = 0  # the steps of all ranks that are accounted for
    calls: Counter[Hashable] = field(default_factory=Counter)  # by kind of call
    nbytes: Counter[Hashable] = field(default_factory=Counter)
    inputs: Counter[int] = field(default_factory=Counter)  # the samples in a forward pass, by module
    elements: Counter[int] = field(default_factory=Counter)  # the sum of their inputs' sizes


@dataclass
class Traffic(_Sums):
    nbytes: Counter[TrafficKey] = field(default_factory=Counter)  # of the ranks that are accounted for
    # These two are of the collectives whose ends are known.
    bus_bytes: Counter[TrafficKey] = field(default_factory=Counter)
    transfer_ns: Counter[TrafficKey] = field(default_factory=Counter)


@dataclass
class Sums(_Sums):
    """Holds all that is known of some steps."""

    steps: int = 0
    length_ns: int = 0
    periods: int = 0  # before any were merged
    steady_steps: int = 0
    steady_ns: int = 0
    worker_start_ns: int = 0  # how much longer than usual the steps took in which a loader started workers
    expected_ns: int = 0  # inside `expect_wait`
    split: Split = field(default_factory=Split)
    on_path: Split = field(default_factory=Split)  # the work on the critical path
    work: Work = field(default_factory=Work)  # only of periods of which nothing was skipped
    traffic: Traffic = field(default_factory=Traffic)
    rank_ns: Counter[int] = field(default_factory=Counter)  # how much of each rank's time is in `split`
    lost_ns: Counter[tuple[Cause, int]] = field(default_factory=Counter)  # by avoidable cause and rank
    # By cause, line and detail. The detail is a GIL holder's name, or whether a loader waits for its queue.
    places: Counter[tuple[Cause, str | None, str | bool]] = field(default_factory=Counter)

    @property
    def step_ns(self) -> float:
        return self.length_ns / max(1, self.steps)


@dataclass
class Period:
    begin_ns: int
    first_step: int
    sums: Sums = field(default_factory=Sums)

    @property
    def end_ns(self) -> int:
        return self.begin_ns + self.sums.length_ns

    def outline(self) -> "Period":
        """Returns a copy with only the steps' times and their split."""
        own = self.sums
        sums = Sums(
            own.steps,
            own.length_ns,
            own.periods,
            own.steady_steps,
            own.steady_ns,
            split=Split.of([own.split]),
        )
        return Period(self.begin_ns, self.first_step, sums)


def total(periods: Iterable[Period]) -> Sums:
    return Sums.of(period.sums for period in periods)
