"""Puts bottlenecks and slowdowns into words: what they are, the figures that show them, and what to do."""

from collections import Counter
from typing import Any, NamedTuple

from collexport.analysis.steps.bottlenecks import Bottleneck
from collexport.analysis.steps.slowdowns import Slowdown
from collexport.analysis.thresholds import HYSTERESIS, MIN_CAUSE_SHARE, MIN_LINE_SHARE
from collexport.protocol.events import GENERATIONS, SECOND_NS
from collexport.report import Cause, Finding, Share

_LOADING = "Raise the DataLoader's num_workers, or make each sample cheaper to read, and check the storage."
_WITHOUT_WORKERS = "The training process loads the data itself. Set the DataLoader's num_workers."
_PERSISTENT = (
    "Pass persistent_workers=True to the DataLoader, so that its workers need not start again for each epoch."
)
_FREEZE = (
    "Call gc.freeze() once the model and the data are set up, so that collections skip their objects, and "
    "collect less often. collexport.planned_gc(every=100) does both; take out any gc.collect() of your own."
)
_YOUNG = (
    "These are collections of young objects. Make fewer lasting Python objects in each step, or let them run "
    "more rarely with gc.set_threshold(100_000)."
)
_CHECKPOINT = "Save in the background with torch.distributed.checkpoint.async_save, or save less often."
_COMPILING = (
    "Run with TORCH_LOGS=recompiles to see which guard fails; pad the inputs, or mark their sizes as dynamic."
)
# For each cause: what all ranks do, and the remedy.
_BOTTLENECKS: dict[Cause, tuple[str, str]] = {
    "data_loading": ("wait for their data loaders", _LOADING),
    "gc": ("collect Python garbage", _FREEZE),
    "checkpoint": ("save checkpoints", _CHECKPOINT),
    "compiling": ("compile again and again", _COMPILING),
    "cpu_starved": (
        "wait for a CPU core",
        "Raise the job's CPU limit (--cpus-per-task in Slurm, resources.limits.cpu in Kubernetes), keep "
        "OMP_NUM_THREADS and num_workers within it, and look for other load on the nodes.",
    ),
    "gil_contention": (
        "wait for the GIL",
        "Move that thread's work to a process of its own, or do less of it.",
    ),
}
# For each share that can grow: its name, the finding's cause, and the remedy.
_GROWTHS: dict[Share, tuple[str, Cause, str]] = {
    "compute": (
        "computing",
        "compute",
        "Look for work that grows with the run, such as a list that each step goes through, and at the "
        "clocks and temperatures of the CPUs and GPUs.",
    ),
    "data_loading": ("data loading", "data_loading", _LOADING),
    "communication": (
        "communication",
        "unknown",
        "Look for other traffic or errors on the network. `collexport doctor` measures the links.",
    ),
    "waiting": (
        "waiting for other ranks",
        "unknown",
        "The ranks' work has become uneven. Give them batches of like size, and look at each node's load.",
    ),
    "gc": ("garbage collection", "gc", f"Look for Python objects that pile up. {_FREEZE}"),
    "checkpoint": ("saving checkpoints", "checkpoint", _CHECKPOINT),
    "compiling": ("compiling", "compiling", _COMPILING),
    "blocked": (
        "sleeping, I/O or locks",
        "blocked",
        "Look for a service or a file system that each step waits for, such as a logger's, and take that "
        "wait out of the step.",
    ),
    "unknown": (
        "",
        "unknown",
        "Look at what changed at that time: the job's settings, its data, or the nodes' load.",
    ),
}


class Onset(NamedTuple):
    """Holds what stays the same while a finding is active."""

    id: str
    since: str
    step: int


def bottleneck_finding(found: Bottleneck, onset: Onset, slowdown: Slowdown | None) -> Finding:
    """`slowdown` is one that this bottleneck explains."""
    sums, (doing, remedy) = found.sums, _BOTTLENECKS[found.cause]
    lines, details = Counter[str | None](), Counter[str | bool]()
    for (cause, line, detail), time_ns in sums.places.items():
        if cause == found.cause:
            lines[line] += time_ns
            details[detail] += time_ns
    where = next((at for at, ns in lines.most_common() if at and ns >= MIN_LINE_SHARE * lines.total()), None)
    detail = max(details, key=details.__getitem__, default="")
    evidence: dict[str, Any] = {
        "share": round(share := sums.split.share(found.cause), 4),
        "step_seconds": _seconds(sums.step_ns, 6),
    }
    notes = [f"That is over the last {sums.steps:,} steps ({max(1, sums.length_ns / SECOND_NS):.0f} s)."]

    if found.cause == "data_loading":
        start_share = sums.worker_start_ns / sums.length_ns
        evidence["worker_start_share"] = round(start_share, 4)
        if start_share > MIN_CAUSE_SHARE * found.lost_fraction:
            notes.append("Most of it is lost at the start of each epoch, while the workers start.")
            remedy = _PERSISTENT
        elif 4 * details[True] < details.total():
            remedy = _WITHOUT_WORKERS
    elif found.cause == "gc" and detail != str(GENERATIONS[-1]):
        remedy = _YOUNG
    elif found.cause == "gil_contention" and detail:
        evidence["thread"] = detail
        doing += f", which the thread {detail} holds,"
    if share < HYSTERESIS * found.lost_fraction:
        notes.append(f"A rank spends {share:.0%} of its time so, and for the rest waits for others that do.")
    if slowdown is not None:
        notes.append(f"{_change(slowdown, slowdown.first.first_step).capitalize()}.")
    summary = f"all ranks {doing} for {found.lost_fraction:.0%} of each {_duration(sums.step_ns)} step"
    return Finding(
        id=onset.id,
        since=onset.since,
        kind="bottleneck",
        ranks=(),
        nodes=(),
        cause=found.cause,
        lost_seconds=_seconds(found.lost_fraction * sums.length_ns),
        lost_fraction=round(found.lost_fraction, 4),
        where=where,
        summary=summary + f", at {where}" * bool(where),
        remedy=remedy,
        evidence=evidence
        | {"observed_seconds": _seconds(sums.length_ns), "step": onset.step, "details": notes},
    )


def slowdown_finding(found: Slowdown, onset: Onset) -> Finding:
    growth_ns, total_ns = found.growth_ns, found.now_ns - found.before_ns
    share = max(growth_ns, key=growth_ns.__getitem__)
    is_clear = growth_ns[share] - found.share_error * found.before_ns > MIN_CAUSE_SHARE * total_ns
    name, cause, remedy = _GROWTHS[share if is_clear else "unknown"]
    grown = sorted(((ns, each) for each, ns in growth_ns.items() if 10 * ns > total_ns), reverse=True)
    parts = ", ".join(f"{_duration(ns)} in {_GROWTHS[each][0] or 'unknown work'}" for ns, each in grown)
    return Finding(
        id=onset.id,
        since=onset.since,
        kind="slowdown",
        ranks=(),
        nodes=(),
        cause=cause,
        lost_seconds=_seconds(found.lost_fraction * found.length_ns),
        lost_fraction=round(found.lost_fraction, 4),
        where=None,
        summary=_change(found, onset.step, onset.since) + f". The growth is in {name}" * bool(name),
        remedy=remedy,
        evidence={
            "step": onset.step,
            "step_seconds": _seconds(found.now_ns, 6),
            "earlier_step_seconds": _seconds(found.before_ns, 6),
            "growth_seconds": {each: _seconds(ns, 6) for ns, each in grown},
            "observed_seconds": _seconds(found.length_ns),
            "details": [f"Each step spends more time than it did: {parts}."] * bool(parts),
        },
    )


def _change(slowdown: Slowdown, step: int, since: str = "") -> str:
    before_ns, now_ns, time = slowdown.before_ns, slowdown.now_ns, f" ({since[11:16]} UTC)" * bool(since)
    change = f"steps have become {now_ns / before_ns - 1:.0%} slower since step {step:,}{time}"
    return f"{change}, from {_duration(before_ns)} to {_duration(now_ns)}"


def step_time(seconds: float) -> str:
    """Give three digits, since a change of a few percent matters here."""
    rounded = float(f"{seconds:.3g}")
    return f"{rounded:g} s" if rounded >= 1 else f"{1000 * rounded:g} ms"


def _duration(nanoseconds: float) -> str:
    return step_time(nanoseconds / SECOND_NS)


def _seconds(nanoseconds: float, digits: int = 3) -> float:
    return round(nanoseconds / SECOND_NS, digits)
