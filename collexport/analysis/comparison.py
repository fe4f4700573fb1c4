"""Says what has changed between two runs, and what is within their noise."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from collexport.analysis.rank_names import rank_list
from collexport.analysis.run_summary import Estimate, RunSummary, StepSummary, TrafficSummary
from collexport.report import SHARES, SLOW_KINDS, Report

# Two runs of one job differ by more than either shows from within. So a time must also change by this share
# of a step, and bytes and bandwidths by these shares of themselves.
MIN_TIME_CHANGE = 0.03
MIN_BYTES_CHANGE = 0.03
MIN_BANDWIDTH_CHANGE = 0.15
# With more noise than this share of a step, or of a traffic figure, "no difference" would prove nothing.
MAX_NOISE = 0.25
# Jobs with different names do the same work if this share of their bytes per step is the same.
MIN_COMMON_BYTES = 0.5

Topic = Literal["step_time", "share", "bytes_per_step", "bus_bandwidth", "finding", "nodes", "version"]
Verdict = Literal["changed", "no_difference", "unknown"]
Value = float | list[str] | None


class ComparedRun(NamedTuple):
    report: Report  # the last one, with the findings that had cleared
    summary: RunSummary


@dataclass(frozen=True)
class Difference:
    """Compares one thing. Times are seconds in a step, and a finding's value is its lost fraction."""

    topic: Topic
    name: str
    before: Value
    after: Value
    verdict: Verdict
    noise: float | None = None  # a smaller change than this is none
    size: float = 0.0  # as a share of a step or of the job's traffic; the differences are sorted by it


def compare(before: ComparedRun, after: ComparedRun) -> list[Difference]:
    """Returns the changes, the largest first, and then all that is the same or not known."""
    then, now = before.summary.steps, after.summary.steps
    found = [*_times(then, now), *_findings(before.report, after.report)]
    if then and now:
        found += _traffic(then, now)
    found += _setup(before, after)
    changed = sorted((each for each in found if each.verdict == "changed"), key=lambda each: -each.size)
    return changed + [each for each in found if each.verdict != "changed"]


def are_related(before: ComparedRun, after: ComparedRun) -> bool:
    """A name is often changed with a setting. Jobs that move about the same bytes train the same model."""
    if before.report.job == after.report.job:
        return True
    then, now = _bytes_by_operation(before.summary), _bytes_by_operation(after.summary)
    return (then & now).total() >= MIN_COMMON_BYTES * (then | now).total() > 0


def _bytes_by_operation(summary: RunSummary) -> Counter[str]:
    nbytes = Counter[str]()
    for each in summary.steps.traffic if summary.steps else ():
        nbytes[each.operation] += round(each.bytes_per_step.value)
    return nbytes


def _times(then: StepSummary | None, now: StepSummary | None) -> Iterator[Difference]:
    """A share is compared in seconds, since its fraction falls whenever another share grows."""
    if then is None or now is None:
        values = (each.seconds.value if each else None for each in (then, now))
        yield Difference("step_time", "step time", next(values), next(values), "unknown")
        return
    step = then.seconds.value
    pairs: list[tuple[Topic, str, Estimate | None, Estimate | None]] = [
        ("step_time", "step time", then.seconds, now.seconds),
        ("step_time", "step time without breaks", then.steady_seconds, now.steady_seconds),
    ]
    for name in SHARES:
        if name != "unknown":
            pairs.append(("share", name, then.seconds_by_share.get(name), now.seconds_by_share.get(name)))
    for topic, label, before, after in pairs:
        yield _measured(topic, label, before, after, step, MIN_TIME_CHANGE)


def _traffic(then: StepSummary, now: StepSummary) -> Iterator[Difference]:
    """An operation's changes weigh as much as its share of the bytes, so a scalar's latency comes last."""
    before, after = ({(each.group, each.operation): each for each in run.traffic} for run in (then, now))
    total = max(sum(each.bytes_per_step.value for each in run.traffic) for run in (then, now))
    for key in before | after:
        absent = TrafficSummary(*key, Estimate(0.0, 0.0), None)
        old, new, name = before.get(key, absent), after.get(key, absent), f"{key[1]} on {key[0]}"
        if not (nbytes := max(old.bytes_per_step.value, new.bytes_per_step.value)):
            continue
        amounts = old.bytes_per_step, new.bytes_per_step
        yield _measured("bytes_per_step", name, *amounts, nbytes, MIN_BYTES_CHANGE, nbytes / total)
        rates = old.bus_bytes_per_second, new.bus_bytes_per_second
        if key in before and key in after and (rate := max(each.value if each else 0 for each in rates)):
            yield _measured("bus_bandwidth", name, *rates, rate, MIN_BANDWIDTH_CHANGE, nbytes / total)


def _measured(
    topic: Topic,
    name: str,
    before: Estimate | None,
    after: Estimate | None,
    scale: float,
    least_share: float,
    weight: float = 1.0,
) -> Difference:
    """`scale` is what the change and the noise are shares of."""
    values = before.value if before else None, after.value if after else None
    if before is None or after is None or before.noise is None or after.noise is None:
        return Difference(topic, name, *values, "unknown")
    change = abs(after.value - before.value)
    noise = max(least_share * scale, math.hypot(before.noise, after.noise))
    if change > noise:
        return Difference(topic, name, *values, "changed", noise, weight * change / scale)
    return Difference(
        topic, name, *values, "unknown" if noise > MAX_NOISE * scale else "no_difference", noise
    )


def _findings(before: Report, after: Report) -> Iterator[Difference]:
    """A finding that both runs have is no difference. If its cost has changed, the step time shows that."""
    then, now = _lost_fractions(before), _lost_fractions(after)
    for key in then | now:
        (kind, name), values = key, (then.get(key), now.get(key))
        if None not in values:
            yield Difference("finding", name, *values, "no_difference")
        else:
            size = (then | now)[key] if kind in (*SLOW_KINDS, "network_config") else 1.0
            yield Difference("finding", name, *values, "changed", size=size)


def _lost_fractions(report: Report) -> dict[tuple[str, str], float]:
    lost: dict[tuple[str, str], float] = {}
    for finding in report.findings:
        whom = [rank_list(finding.ranks)] if finding.ranks and finding.kind != "rotating" else []
        about = ", ".join(whom + [finding.cause] * (finding.cause != "unknown"))
        key = finding.kind, finding.kind + f" ({about})" * bool(about)
        lost[key] = max(finding.lost_fraction, lost.get(key, 0.0))
    return lost


def _setup(before: ComparedRun, after: ComparedRun) -> Iterator[Difference]:
    reports, (then, now) = (before.report, after.report), (before.summary.versions, after.summary.versions)
    yield _exact("nodes", "ranks", *(report.world_size for report in reports))
    yield _exact("nodes", "nodes", *(sorted({info.node for info in report.ranks}) for report in reports))
    for name in then | now:
        yield _exact("version", name, then.get(name), now.get(name))


def _exact(topic: Topic, name: str, before: Value, after: Value) -> Difference:
    if not (before and after):
        return Difference(topic, name, before or None, after or None, "unknown")
    return Difference(topic, name, before, after, "no_difference" if before == after else "changed")
