"""Names the cause of an excess that is not garbage collection, by setting two profiles side by side."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from collexport.analysis.stragglers.attribution.profile import Profile
from collexport.protocol.events import SAMPLE_NS
from collexport.report import Cause

# An excess must have been seen in about this many samples.
MIN_SAMPLED_NS = 10 * SAMPLE_NS
# The share of the whole excess that a cause must explain, and must go on explaining once it is named.
MOST = 0.5
STILL_MOST = 0.35
# Loading, saving and compiling all run or sleep too, and threads that lack cores spin. With more of
# either than this, `compute` and `blocked` might be true and still mislead.
MAX_RIVAL_SHARE = 0.3
# A line with less of the excess than this is only one of many.
MIN_LINE_SHARE = 0.25

# Whatever a thread is at takes longer without a core or the GIL, so those come first.
HINDRANCES: tuple[Cause, ...] = ("gil_contention", "cpu_starved")
_ACTIVITIES: tuple[Cause, ...] = ("compiling", "checkpoint", "data_loading")
STATES: tuple[Cause, ...] = ("blocked", "compute")


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    where: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)


def diagnose(own: Profile, usual: Profile, part: float, before: Cause | None) -> Diagnosis | None:
    """`part` is the share of the rank's excess that is not GC. None if the samples are still too few."""
    excess_ns = own.total_ns - usual.total_ns
    if excess_ns < MIN_SAMPLED_NS:
        return None
    places = Counter(own.places)
    places.subtract(usual.places)
    explained_ns = _by_state(own, usual)
    for (activity, _), time_ns in places.items():
        if activity is not None:
            explained_ns[activity] += time_ns
    shares = {cause: part * min(1.0, max(0, ns) / excess_ns) for cause, ns in explained_ns.items()}
    evidence: dict[str, Any] = {
        "shares": {c: round(share, 2) for c, share in shares.items() if share >= 0.005}
    }

    candidates = [*HINDRANCES, *_ACTIVITIES]
    rival_share = max(sum(shares.get(cause, 0) for cause in some) for some in (HINDRANCES, _ACTIVITIES))
    if before in STATES or rival_share <= MAX_RIVAL_SHARE:
        candidates += STATES
    cause = next((c for c in candidates if shares.get(c, 0) > (STILL_MOST if c == before else MOST)), None)
    if cause is None:
        return Diagnosis("unknown", None, evidence)
    device_share = part * min(1.0, (own.states["device"] - usual.states["device"]) / excess_ns)
    if cause == "compute" and 2 * device_share > shares[cause]:
        return Diagnosis(cause, None, evidence | {"on_device": True, "device_share": round(device_share, 2)})
    if cause == "gil_contention":
        threads = Counter[str]()
        for (thread, _), time_ns in own.holders.items():
            threads[thread] += time_ns
        evidence["thread"] = holder = max(threads, key=threads.__getitem__, default=None)
        lines = (where for (thread, where), _ in own.holders.most_common() if thread == holder and where)
        return Diagnosis(cause, next(lines, None), evidence)
    if cause == "cpu_starved":
        for name, profile in (("run_queue_share", own), ("peers_run_queue_share", usual)):
            evidence[name] = round(profile.states["run_queue"] / max(1, profile.total_ns), 3)
        return Diagnosis(cause, None, evidence)

    wanted, least_ns = (cause, 0.0) if cause in _ACTIVITIES else (None, MIN_LINE_SHARE * excess_ns)
    lines = (where for (at, where), ns in places.most_common() if at == wanted and where and ns > least_ns)
    return Diagnosis(cause, next(lines, None), evidence)


def _by_state(own: Profile, usual: Profile) -> Counter[Cause]:
    more_ns = Counter(own.states)
    more_ns.subtract(usual.states)
    # Where all ranks wait for cores, more work brings more of that waiting with it.
    crowding = usual.states["run_queue"] / max(1, usual.states["cpu"])
    brought_ns = int(max(0, min(more_ns["run_queue"], crowding * more_ns["cpu"])))
    return Counter(
        {
            "compute": more_ns["cpu"] + brought_ns + max(0, more_ns["device"]),
            "cpu_starved": more_ns["run_queue"] - brought_ns,
            "gil_contention": more_ns["gil"],
            "blocked": more_ns["asleep"] - own.doubtful_sleep_ns,
        }
    )
