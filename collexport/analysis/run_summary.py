"""Sums up a whole run in a few figures, each with its noise, which `comparison` compares with another's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from collexport.analysis.snapshot import Snapshot
from collexport.analysis.steps.period import Period, Sums, total
from collexport.analysis.steps.traffic import TrafficMeter
from collexport.analysis.timeline.costliest import WARM_UP_STEPS
from collexport.protocol.events import SECOND_NS
from collexport.report import SHARES, GroupTraffic, Report, Share

# A run is cut into this many blocks. Neighbouring periods are alike, so their scatter would say too little.
BLOCKS = 12
MIN_BLOCKS = 4
# A figure's noise is this many standard errors, and more if there are few blocks.
NOISE_ERRORS = 3
MEASURED_SHARES: tuple[Share, ...] = ("waiting", "communication", "gc")
# These keep the summary small.
MAX_TRAFFIC = 16
MAX_VERSIONS = 8


@dataclass(frozen=True)
class Estimate:
    value: float
    noise: float | None = None  # how far chance may have moved the value; None if that is not known

    def __post_init__(self) -> None:
        if not all(0 <= number < math.inf for number in (self.value, self.noise or 0)):
            raise ValueError("a figure is negative or not finite")


@dataclass(frozen=True)
class TrafficSummary:
    group: str
    operation: str
    bytes_per_step: Estimate
    bus_bytes_per_second: Estimate | None


@dataclass(frozen=True, kw_only=True)
class StepSummary:
    count: int
    is_counted: bool  # by a rank, and not from the rhythm of the calls
    seconds: Estimate
    steady_seconds: Estimate | None  # without breaks
    seconds_by_share: dict[Share, Estimate] = field(hash=False)
    traffic: tuple[TrafficSummary, ...]

    def __post_init__(self) -> None:
        if not all(each.value for each in (self.seconds, self.steady_seconds) if each):
            raise ValueError("a step takes no time")


@dataclass(frozen=True)
class RunSummary:
    steps: StepSummary | None
    versions: dict[str, list[str]] = field(hash=False)  # all that the ranks have, by the part's name


def summarize(snapshot: Snapshot) -> RunSummary:
    """Leaves out the run's warm-up, unless there is nothing else."""
    analysis, steps = snapshot.steps, None
    periods = analysis.history.periods
    if periods := [period for period in periods if period.first_step >= WARM_UP_STEPS] or periods:
        blocks = _blocks(periods)
        whole = Sums.of(blocks)
        steady = [(each.steady_ns / SECOND_NS, each.steady_steps) for each in blocks if each.steady_steps]
        steps = StepSummary(
            count=analysis.history.count,
            is_counted=analysis.counting_rank is not None,
            seconds=_ratio([(block.length_ns / SECOND_NS, block.steps) for block in blocks]),
            steady_seconds=_ratio(steady) if steady else None,
            seconds_by_share={name: _share(name, whole, blocks) for name in _known_shares(whole)},
            traffic=_traffic(analysis.traffic, whole, blocks),
        )
    return RunSummary(steps, _versions(snapshot.counters.versions))


def from_report(report: Report) -> RunSummary:
    """A report has only the last window, and no noise. Raises ValueError if its figures cannot be true."""
    if report.steps is None or not report.steps.seconds:
        return RunSummary(None, {})
    seconds, shares = report.steps.seconds, report.steps.shares
    steps = StepSummary(
        count=report.steps.count,
        is_counted=True,
        seconds=Estimate(seconds),
        steady_seconds=None,
        seconds_by_share={name: Estimate(max(0.0, share) * seconds) for name, share in shares.items()},
        traffic=tuple(_with_noise(each, []) for each in report.traffic[:MAX_TRAFFIC]),
    )
    return RunSummary(steps, {})


def _blocks(periods: Sequence[Period]) -> list[Sums]:
    """Cuts by the original periods, since the older ones of a long run have been merged."""
    blocks, count, done = defaultdict(list), sum(period.sums.periods for period in periods), 0
    for period in periods:
        blocks[done * BLOCKS // count].append(period)
        done += period.sums.periods
    return list(map(total, blocks.values()))


def _noise(values: Sequence[float]) -> float | None:
    """Takes the scatter from neighbours' differences, so that a slowdown within the run counts little."""
    if (count := len(values)) < MIN_BLOCKS:
        return None
    variance = sum((later - earlier) ** 2 for earlier, later in pairwise(values)) / (2 * (count - 1))
    freedom = count - 1
    errors = math.sqrt(freedom * math.expm1(NOISE_ERRORS**2 / (freedom - 0.5)))  # Student's t, nearly
    return errors * math.sqrt(variance / count)


def _ratio(blocks: Sequence[tuple[float, int]]) -> Estimate:
    """Takes each block's seconds and steps. A block with few steps counts for less."""
    steps = sum(count for _, count in blocks)
    mean = sum(seconds for seconds, _ in blocks) / steps
    return Estimate(
        mean, _noise([(seconds - mean * count) * len(blocks) / steps for seconds, count in blocks])
    )


def _known_shares(whole: Sums) -> Iterable[Share]:
    """Without samples that show what the threads did, a share of nothing would be wrong."""
    if not whole.split.total_ns:
        return ()
    sampled_ns = whole.split.sampled_ns
    return SHARES if 2 * sampled_ns["unknown"] < sampled_ns.total() else MEASURED_SHARES


def _share(name: Share, whole: Sums, blocks: Sequence[Sums]) -> Estimate:
    """Returns the seconds in a step. Time that is `unknown` may belong to it, and so adds to its noise."""
    split, seconds = whole.split, whole.step_ns / SECOND_NS
    seen = [block for block in blocks if block.split.total_ns]
    noise = _ratio([(each.split.share(name) * each.length_ns / SECOND_NS, each.steps) for each in seen]).noise
    if noise is not None and name in MEASURED_SHARES:
        noise += seconds * split.measured_ns["unknown"] / split.total_ns
    elif noise is not None:
        # Blocks show no scatter in a share that few samples have hit, so it is at least that of sampling.
        hits = split.samples * split.sampled_ns[name] / split.sampled_ns.total()
        part = (hits + 1) / (split.samples + 2)
        error = math.sqrt(part * (1 - part) / split.samples) * split.rest_ns / split.total_ns
        noise = max(noise, NOISE_ERRORS * error * seconds) + seconds * split.share("unknown")
    return Estimate(max(0.0, split.share(name) * seconds), noise)


def _traffic(meter: TrafficMeter, whole: Sums, blocks: Sequence[Sums]) -> tuple[TrafficSummary, ...]:
    """A block that lacks an operation has moved none of its bytes."""
    by_block = [
        {(each.group, each.operation): each for each in meter.summary(block)}
        for block in blocks
        if block.split.total_ns
    ]
    return tuple(
        _with_noise(each, [block.get((each.group, each.operation)) for block in by_block])
        for each in meter.summary(whole)[:MAX_TRAFFIC]
    )


def _with_noise(whole: GroupTraffic, blocks: Sequence[GroupTraffic | None]) -> TrafficSummary:
    nbytes = Estimate(whole.bytes_per_step, _noise([each.bytes_per_step if each else 0 for each in blocks]))
    rates = [each.bus_bytes_per_second for each in blocks if each and each.bus_bytes_per_second]
    rate = whole.bus_bytes_per_second or 0
    return TrafficSummary(
        whole.group, whole.operation, nbytes, Estimate(rate, _noise(rates)) if rate > 0 else None
    )


def _versions(versions: Iterable[tuple[str, str | None]]) -> dict[str, list[str]]:
    found = defaultdict(set)
    for lines, gpu in versions:
        for line in [*lines.splitlines(), *([f"GPU {gpu}"] if gpu else ())]:
            name, _, version = line.partition(" ")
            found[name].add(version)
    return {name: sorted(found[name])[:MAX_VERSIONS] for name in sorted(found)[:MAX_VERSIONS]}
