"""Puts a suspicion in words: what it is, the figures that show it, and what to do.

How often a job should collect its garbage, and where to set that.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from collexport.analysis.rank_names import agree, rank_list, who
from collexport.analysis.stragglers.detection.candidate import Candidate
from collexport.protocol.events import GENERATIONS, PLANNED_GC_MAX_OBJECTS, SECOND_NS, Batch
from collexport.report import Cause, Finding

# The share of its time that a job should spend on planned collections.
AFFORDABLE_SHARE = 0.01
INTERVALS = (10, 20, 50, 100, 200, 500, 1000)
DEFAULT_INTERVAL = 50


class GcRate(NamedTuple):
    """Of one rank."""

    step_ns: int  # 0 if it is not known
    young_collections_per_second: float


def interval(pause_seconds: float, pace: GcRate, latest: Batch) -> int:
    """In steps: long enough to be cheap, and short enough that no rank has to collect out of turn."""
    if not pace.step_ns:
        return DEFAULT_INTERVAL
    step_seconds = pace.step_ns / SECOND_NS
    objects_per_step = pace.young_collections_per_second * (latest.gc_threshold or 0) * step_seconds
    possible = [n for n in INTERVALS if 1.5 * n * objects_per_step < PLANNED_GC_MAX_OBJECTS] or [INTERVALS[0]]
    return next((n for n in possible if pause_seconds < AFFORDABLE_SHARE * n * step_seconds), possible[-1])


def remedy(every: int, latest: Batch, generation: int, is_straggler: bool) -> str:
    fewer = "; and keep fewer Python objects alive on this rank." if is_straggler else "."
    if generation != GENERATIONS[-1] and latest.gc_threshold != 0:
        return (
            "These are collections of young objects, which planned_gc leaves on. Make fewer lasting Python "
            "objects in each step, or let them run more rarely with gc.set_threshold(100_000)."
        )
    if latest.gc_planned_every is not None:
        return (
            f"planned_gc(every={latest.gc_planned_every}) is in force. Call it at the same point on all "
            f"ranks, take out any other gc.collect(), and try every={every}{fewer}"
        )
    if latest.gc_threshold == 0:
        return (
            "Automatic collection is already off, so the job itself calls gc.collect(). Have all ranks do "
            f"that at the same step, every {every} steps or so: torchtitan's --training.gc_freq and "
            f"Megatron's --manual-gc-interval set this{fewer}"
        )
    return f"Collect on all ranks at the same step, with collexport.planned_gc(every={every}){fewer}"


# If curing a rank gains less than this share of its excess, the reader should know why.
LIMITED_SHARE = 0.7
MAX_NAMED_NODES = 4

# For each cause but `gc`: its name, what the rank does meanwhile, and the remedy.
_CAUSES: dict[Cause, tuple[str, str, str]] = {
    "data_loading": (
        "loading data",
        "in the data loader",
        "Give the DataLoader more num_workers and prefetch_factor, and check the storage that it reads.",
    ),
    "checkpoint": (
        "saving checkpoints",
        "saving",
        "Save less often, or in the background with torch.distributed.checkpoint.async_save.",
    ),
    "compiling": (
        "compiling again and again",
        "in torch.compile",
        "Run with TORCH_LOGS=recompiles to see which guard fails; "
        "pad the inputs, or mark their sizes as dynamic.",
    ),
    "cpu_starved": (
        "waiting for a CPU core",
        "ready to run but without a core",
        "Give each rank cores of its own, keep OMP_NUM_THREADS and num_workers within them, "
        "and look for other load or a CPU limit on the node.",
    ),
    "gil_contention": (
        "another thread holds the GIL",
        "waiting for the GIL",
        "Move that thread's work to a process of its own, or do less of it.",
    ),
    "blocked": (
        "blocked in a sleep, I/O or a lock",
        "asleep",
        "Take that wait out of the step: hand it to a background thread or process, or do it less often.",
    ),
    "compute": (
        "computing for longer than the others",
        "computing",
        "Spread that work over all ranks, or do it less often. If the work is the same as the others', "
        "check the node for throttling.",
    ),
    "unknown": (
        "cause unknown",
        "",
        "Look at what it does that the others do not (`py-spy dump --pid PID` shows its stack), "
        "and at its node's load.",
    ),
}
_ON_DEVICE = (
    "its GPU takes longer than the others'",
    "on the GPU",
    "If its work is the same as the others', look at that GPU's clocks, temperature and power limit "
    "(`nvidia-smi -q -d PERFORMANCE`) and for other processes on it. Otherwise even out the batches.",
)
_EVEN_OUT = "Give all ranks equal work in each step: batches of like size, loaded ahead of time."
_REBALANCE = "Move layers from this pipeline stage to the others."
_CHECK_NODE = (
    "Look at what its ranks share: the node's load, storage and cooling. If nothing shows, run without it."
)
_CHECK_LINKS = (
    "Look for errors, a lower speed or other traffic on {links} "
    "(`ethtool -S`, `ibstat`, the switch's counters)."
)


@dataclass(frozen=True)
class MessageContext:
    latest: Mapping[int, Batch]  # by rank
    paces: Mapping[int, GcRate]
    late: Mapping[int, Cause]  # all stragglers

    def whole_nodes(self, ranks: Collection[int]) -> list[str]:
        """The nodes of these ranks, if each has several, and all of them are late for the same reason."""
        members = defaultdict(list)
        for rank, batch in self.latest.items():
            members[batch.source.node].append(rank)
        nodes = [node for node, own in members.items() if not set(own).isdisjoint(ranks)]
        causes = {self.late.get(rank) for node in nodes for rank in members[node]}
        is_whole = len(causes) == 1 and all(len(members[node]) > 1 for node in nodes)
        return nodes if is_whole and len(nodes) < len(members) else []


def finding(suspicion: Candidate, id: str, since: str, scene: MessageContext) -> Finding:
    ranks, diagnosis = suspicion.ranks, suspicion.diagnosis
    nodes = tuple(scene.latest[rank].source.node if rank in scene.latest else "" for rank in ranks)
    period = f"in the last {suspicion.window.observed_ns / SECOND_NS:.0f} s"
    cost = f"this job {suspicion.lost_fraction:.0%} of its time"
    evidence: dict[str, Any] = {
        "observed_seconds": _seconds(suspicion.window.observed_ns),
        "excess_seconds": _seconds(suspicion.excess_ns),
        **diagnosis.evidence,
    }
    where = diagnosis.where
    if suspicion.kind == "slow_transfer":
        summary = f"slow transfers{f' of {who(ranks, nodes)}' if ranks else ''} cost {cost}"
        details = [_transfers(evidence)]
        remedy = _CHECK_LINKS.format(links="the link of those ranks" if ranks else "that group's links")
    else:
        evidence.update(gc_share=round(suspicion.gc_share, 3), ranks_involved=len(suspicion.involved))
        if diagnosis.cause == "gc":
            why, where = "Python garbage collection", _add_pauses(suspicion, evidence)
            details = [_pauses(suspicion, evidence, period, where)]
            remedy = _gc_remedy(suspicion, evidence, scene)
        else:
            why, doing, remedy = _ON_DEVICE if evidence.get("on_device") else _CAUSES[diagnosis.cause]
            details = [_shares(suspicion, evidence, period, doing)]
            if suspicion.is_stage and diagnosis.cause in ("compute", "unknown"):
                remedy = _REBALANCE
            elif not ranks and diagnosis.cause in ("compute", "blocked", "unknown"):
                remedy = _EVEN_OUT
        subject = (
            f"{who(ranks, nodes)} {agree(ranks, 'costs')}" if ranks else "a different rank each time costs"
        )
        if whole := scene.whole_nodes(ranks):
            evidence["whole_nodes"] = whole
            named = ", ".join(whole[:MAX_NAMED_NODES]) + ", …" * (len(whole) > MAX_NAMED_NODES)
            details.append(f"All ranks of {named} are late together.")
            if not suspicion.is_stage:  # a stage often fills a node, and has work of its own
                place = f"the whole node {whole[0]}" if len(whole) == 1 else f"{len(whole)} whole nodes"
                subject = f"{place} ({rank_list(ranks)}) {agree(whole, 'costs')}"
                if diagnosis.cause in ("compute", "blocked", "unknown"):
                    remedy = _CHECK_NODE
        summary = f"{subject} {cost}: {why}"
        if suspicion.balanced_ns is not None:
            evidence["rebalancing_gain"] = gain = round(
                suspicion.balanced_ns / suspicion.window.observed_ns, 4
            )
            details += [f"Spreading that over all stages would gain {gain:.0%}."] * (remedy == _REBALANCE)
        elif ranks and suspicion.lost_ns < LIMITED_SHARE * suspicion.excess_ns:
            late = f"{suspicion.excess_ns / suspicion.window.observed_ns:.0%}"
            details.append(f"It is late by {late} of the time, but {_next_in_line(suspicion)} would be next.")
            if suspicion.lost_fraction < suspicion.window.min_lost_fraction:
                holds = agree(ranks, "holds")
                summary = (
                    f"{who(ranks, nodes)} {holds} this job up for {late} of its time, but not alone: {why}"
                )
    return Finding(
        id=id,
        since=since,
        kind=suspicion.kind,
        ranks=ranks,
        nodes=nodes,
        cause=diagnosis.cause,
        lost_seconds=_seconds(suspicion.lost_ns),
        lost_fraction=round(suspicion.lost_fraction, 4),
        where=where,
        summary=summary,
        remedy=remedy,
        evidence={**evidence, "details": details},
    )


def _next_in_line(suspicion: Candidate) -> str:
    rank, count = Counter(episode.runner_up for episode in suspicion.episodes).most_common(1)[0]
    return (
        "other ranks or transfers" if rank is None or 2 * count < len(suspicion.episodes) else f"rank {rank}"
    )


def _transfers(evidence: dict[str, Any]) -> str:
    return (
        f"Once all have arrived, {evidence['operation']} on {evidence['group']} takes "
        f"{evidence['transfer_seconds']:.2g} s for {evidence['bytes']:,} bytes. "
        f"It used to take {evidence['usual_transfer_seconds']:.2g} s."
    )


def _shares(suspicion: Candidate, evidence: dict[str, Any], period: str, doing: str) -> str:
    cause, where = suspicion.diagnosis.cause, suspicion.diagnosis.where
    others = "the other pipeline stages" if suspicion.is_stage else "the other ranks"
    excess = f"{evidence['excess_seconds']:.1f} s longer than {others} {period}"
    if cause == "unknown":
        if suspicion.window.is_whole:
            return f"{excess}. A trace of collectives does not show why."
        return f"{excess}, and no one cause explains most of that."
    holder = f", which the thread {evidence['thread']} held" if evidence.get("thread") else ""
    return (
        f"{excess}, {evidence['shares'][cause]:.0%} of that {doing}{holder}{f' at {where}' if where else ''}."
    )


def _add_pauses(suspicion: Candidate, evidence: dict[str, Any]) -> str | None:
    """Returns the line that set most of them off."""
    counts, pause_ns, line_ns = Counter[int](), Counter[int](), Counter[str]()
    for episode in suspicion.episodes:
        if episode.gc_ns:
            counts.update(episode.collections.counts)
            pause_ns.update(episode.collections.pause_ns)
            line_ns.update(episode.collections.line_ns)
    generation, total_ns = pause_ns.most_common(1)[0]
    evidence.update(
        generation=generation,
        pauses=counts[generation],
        mean_pause_seconds=_seconds(total_ns / counts[generation], digits=6),
    )
    return max(line_ns, key=line_ns.__getitem__, default=None)


def _pauses(suspicion: Candidate, evidence: dict[str, Any], period: str, where: str | None) -> str:
    pauses = f"{evidence['pauses']} generation-{evidence['generation']} pauses"
    spread = "" if len(suspicion.ranks) == 1 else f" on {len(suspicion.involved)} ranks"
    line = f", set off at {where}" if where else ""
    return f"{pauses} of {evidence['mean_pause_seconds']:.2g} s{spread} {period}{line}."


def _gc_remedy(suspicion: Candidate, evidence: dict[str, Any], scene: MessageContext) -> str:
    rank = next(rank for rank in suspicion.involved if rank in scene.latest)
    every = interval(evidence["mean_pause_seconds"], scene.paces[rank], scene.latest[rank])
    evidence["suggested_every"] = every
    # Making and freeing the objects takes as long as before: only the full collections go.
    full_ns = sum(e.collections.pause_ns[GENERATIONS[-1]] for e in suspicion.episodes if e.gc_ns)
    share = min(suspicion.gc_share, full_ns / suspicion.excess_ns)
    evidence["planned_gc_gain"] = round(share * suspicion.lost_fraction, 4)
    return remedy(every, scene.latest[rank], evidence["generation"], bool(suspicion.ranks))


def _seconds(nanoseconds: float, digits: int = 3) -> float:
    return round(nanoseconds / SECOND_NS, digits)
