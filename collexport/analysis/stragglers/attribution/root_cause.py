"""Names the cause of an excess that is not garbage collection, by comparing two profiles."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from collexport.analysis import thresholds
from collexport.analysis.stragglers.graph.thread_samples import Profile
from collexport.report import Cause

# Whatever a thread does takes longer without a core or the GIL, so those come first.
CONTENTION: tuple[Cause, ...] = ("gil_contention", "cpu_starved")
_ACTIVITIES: tuple[Cause, ...] = ("compiling", "checkpoint", "data_loading")
_STATES: tuple[Cause, ...] = ("blocked", "compute")
WASTE: tuple[Cause, ...] = ("gc", *CONTENTION, *_ACTIVITIES)  # the other causes may be the job's real work


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    where: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)


def diagnose(own: Profile, usual: Profile, non_gc_share: float, active: Cause | None) -> Diagnosis:
    """`non_gc_share` is a share of the rank's excess, and `active` is the cause of its active finding."""
    excess_ns = own.total_ns - usual.total_ns
    if excess_ns < thresholds.MIN_SAMPLED_NS:
        return Diagnosis("unknown")
    places = Counter(own.places)
    places.subtract(usual.places)
    explained_ns = _by_state(own, usual)
    for (activity, _), time_ns in places.items():
        if activity is not None:
            explained_ns[activity] += time_ns
    shares = {cause: non_gc_share * min(1.0, max(0, ns) / excess_ns) for cause, ns in explained_ns.items()}
    evidence: dict[str, Any] = {"shares": {c: round(s, 2) for c, s in shares.items() if s >= 0.005}}

    candidates = [*CONTENTION, *_ACTIVITIES]
    rival_share = max(sum(shares.get(cause, 0) for cause in some) for some in (CONTENTION, _ACTIVITIES))
    if rival_share <= thresholds.MAX_RIVAL_SHARE:
        candidates += _STATES
    least = thresholds.MIN_CAUSE_SHARE
    enough = (
        c for c in candidates if shares.get(c, 0) > least * (thresholds.HYSTERESIS if c == active else 1)
    )
    if (cause := next(enough, None)) is None:
        return Diagnosis("unknown", None, evidence)
    device_share = non_gc_share * min(1.0, (own.states["device"] - usual.states["device"]) / excess_ns)
    if cause == "compute" and 2 * device_share > shares[cause]:
        return Diagnosis(cause, None, evidence | {"on_device": True, "device_share": round(device_share, 2)})
    if cause == "gil_contention":
        threads = Counter[str]()
        for (thread, _), time_ns in own.gil_holders.items():
            threads[thread] += time_ns
        evidence["thread"] = holder = max(threads, key=threads.__getitem__, default=None)
        lines = (where for (thread, where), _ in own.gil_holders.most_common() if thread == holder and where)
        return Diagnosis(cause, next(lines, None), evidence)
    if cause == "cpu_starved":
        for name, profile in (("run_queue_share", own), ("peers_run_queue_share", usual)):
            evidence[name] = round(profile.states["run_queue"] / max(1, profile.total_ns), 3)
        return Diagnosis(cause, None, evidence)

    wanted, least_ns = (cause, 0.0) if cause in _ACTIVITIES else (None, thresholds.MIN_LINE_SHARE * excess_ns)
    lines = (where for (at, where), ns in places.most_common() if at == wanted and where and ns > least_ns)
    return Diagnosis(cause, next(lines, None), evidence)


def _by_state(own: Profile, usual: Profile) -> Counter[Cause]:
    more_ns = Counter(own.states)
    more_ns.subtract(usual.states)
    # Where all ranks wait for cores, more work brings more of that waiting with it.
    queue_ratio = usual.states["run_queue"] / max(1, usual.states["cpu"])
    induced_ns = int(max(0, min(more_ns["run_queue"], queue_ratio * more_ns["cpu"])))
    return Counter(
        {
            "compute": more_ns["cpu"] + induced_ns + max(0, more_ns["device"]),
            "cpu_starved": more_ns["run_queue"] - induced_ns,
            "gil_contention": more_ns["gil"],
            "blocked": more_ns["asleep"] - own.ambiguous_sleep_ns,
        }
    )
