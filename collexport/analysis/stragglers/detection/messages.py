"""Puts a candidate into words: what it is, the figures that show it, and what to do about it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from collexport.analysis.rank_names import agree, rank_list, who
from collexport.analysis.stragglers.detection.rules import Candidate
from collexport.analysis.stragglers.graph.gc_pauses import GcRate
from collexport.protocol.events import GENERATIONS, PLANNED_GC_MAX_OBJECTS, SECOND_NS, Batch
from collexport.report import Cause, Finding

# The share of its time that a job should spend on planned collections.
AFFORDABLE_SHARE = 0.01
INTERVALS = (10, 20, 50, 100, 200, 500, 1000)
DEFAULT_INTERVAL = 50
# If fixing a rank gains less than this share of its excess, the reader should know why.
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
    """Holds what the messages need to know about the ranks. Each mapping is by rank."""

    nodes: Mapping[int, str]
    latest: Mapping[int, Batch]
    gc_rates: Mapping[int, GcRate]
    late: Mapping[int, Cause]  # all stragglers

    def whole_nodes(self, ranks: Collection[int]) -> list[str]:
        """Returns the nodes of these ranks, if each has several and all are late for the same reason."""
        members = defaultdict(list)
        for rank, node in self.nodes.items():
            members[node].append(rank)
        named = {self.nodes.get(rank) for rank in ranks}
        nodes = [node for node in members if node in named]
        causes = {self.late.get(rank) for node in nodes for rank in members[node]}
        is_whole = len(causes) == 1 and all(len(members[node]) > 1 for node in nodes)
        return nodes if is_whole and len(nodes) < len(members) else []


@dataclass
class _Text:
    summary: str
    details: list[str]
    remedy: str
    where: str | None


def finding(candidate: Candidate, id: str, since: str, context: MessageContext) -> Finding:
    nodes = tuple(context.nodes.get(rank, "") for rank in candidate.ranks)
    evidence = {
        "observed_seconds": _seconds(candidate.window.observed_ns),
        "excess_seconds": _seconds(candidate.excess_ns),
        **candidate.diagnosis.evidence,
    }
    if candidate.kind == "slow_transfer":
        text = _transfer_text(candidate, nodes, evidence)
    else:
        text = _cause_text(candidate, evidence, context)
        _add_who_and_cost(text, candidate, nodes, evidence, context)
    return Finding(
        id=id,
        since=since,
        kind=candidate.kind,
        ranks=candidate.ranks,
        nodes=nodes,
        cause=candidate.diagnosis.cause,
        lost_seconds=_seconds(candidate.lost_ns),
        lost_fraction=round(candidate.lost_fraction, 4),
        where=text.where,
        summary=text.summary,
        remedy=text.remedy,
        evidence={**evidence, "details": text.details},
    )


def _transfer_text(candidate: Candidate, nodes: tuple[str, ...], evidence: dict[str, Any]) -> _Text:
    ranks = candidate.ranks
    summary = f"slow transfers{f' of {who(ranks, nodes)}' if ranks else ''} cost {_cost(candidate)}"
    usual = "In like groups it takes" if evidence["compared_with"] == "like groups" else "It used to take"
    detail = (
        f"Once all have arrived, {evidence['operation']} on {evidence['group']} takes "
        f"{evidence['transfer_seconds']:.2g} s for {evidence['bytes']:,} bytes. "
        f"{usual} {evidence['usual_transfer_seconds']:.2g} s."
    )
    remedy = _CHECK_LINKS.format(links="the link of those ranks" if ranks else "that group's links")
    return _Text(summary, [detail], remedy, candidate.diagnosis.where)


def _cause_text(candidate: Candidate, evidence: dict[str, Any], context: MessageContext) -> _Text:
    """Describes why ranks are late. So far, the summary names only the cause."""
    cause, period = candidate.diagnosis.cause, f"in the last {_rounded(candidate.window.observed_ns, 0)}"
    evidence.update(gc_share=round(candidate.gc_share, 3), ranks_involved=len(candidate.involved))
    if cause == "gc":
        where = _add_gc_evidence(candidate, evidence)
        detail = _gc_detail(candidate, evidence, period, where)
        return _Text("Python garbage collection", [detail], _gc_remedy(candidate, evidence, context), where)
    why, doing, remedy = _ON_DEVICE if evidence.get("on_device") else _CAUSES[cause]
    if candidate.is_stage and cause in ("compute", "unknown"):
        remedy = _REBALANCE
    elif not candidate.ranks and cause in ("compute", "blocked", "unknown"):
        remedy = _EVEN_OUT
    return _Text(why, [_cause_detail(candidate, evidence, period, doing)], remedy, candidate.diagnosis.where)


def _add_who_and_cost(
    text: _Text,
    candidate: Candidate,
    nodes: tuple[str, ...],
    evidence: dict[str, Any],
    context: MessageContext,
) -> None:
    ranks, why, observed_ns = candidate.ranks, text.summary, candidate.window.observed_ns
    named_ranks = who(ranks, nodes) if ranks else "a different rank each time"
    subject = f"{named_ranks} {agree(ranks, 'costs') if ranks else 'costs'}"
    if whole := context.whole_nodes(ranks):
        evidence["whole_nodes"] = whole
        named = ", ".join(whole[:MAX_NAMED_NODES]) + ", …" * (len(whole) > MAX_NAMED_NODES)
        text.details.append(f"All ranks of {named} are late together.")
        if not candidate.is_stage:  # a stage often fills a node, and has work of its own
            place = f"the whole node {whole[0]}" if len(whole) == 1 else f"{len(whole)} whole nodes"
            subject = f"{place} ({rank_list(ranks)}) {agree(whole, 'costs')}"
            if candidate.diagnosis.cause in ("compute", "blocked", "unknown"):
                text.remedy = _CHECK_NODE
    text.summary = f"{subject} {_cost(candidate)}: {why}"
    if candidate.is_upper_bound:
        text.details.append(
            "The gain is less if the other ranks' loaders are nearly as slow, which is not seen."
        )
    if candidate.balanced_ns is not None:
        evidence["rebalancing_gain"] = gain = round(candidate.balanced_ns / observed_ns, 4)
        if text.remedy == _REBALANCE:
            text.details.append(f"Spreading that over all stages would gain {gain:.0%}.")
    elif ranks and candidate.lost_ns < LIMITED_SHARE * candidate.excess_ns:
        late = f"{candidate.excess_ns / observed_ns:.0%}"
        text.details.append(f"It is late by {late} of the time, but {_runner_up(candidate)} would be next.")
        if candidate.lost_fraction < candidate.window.min_lost_fraction:
            holds = agree(ranks, "holds")
            text.summary = f"{named_ranks} {holds} this job up for {late} of its time, but not alone: {why}"


def _cost(candidate: Candidate) -> str:
    return f"this job {'up to ' * candidate.is_upper_bound}{candidate.lost_fraction:.0%} of its time"


def _runner_up(candidate: Candidate) -> str:
    rank, count = Counter(bucket.runner_up for bucket in candidate.buckets).most_common(1)[0]
    return (
        "other ranks or transfers" if rank is None or 2 * count < len(candidate.buckets) else f"rank {rank}"
    )


def _cause_detail(candidate: Candidate, evidence: dict[str, Any], period: str, doing: str) -> str:
    cause, where = candidate.diagnosis.cause, candidate.diagnosis.where
    others = "the other pipeline stages" if candidate.is_stage else "the other ranks"
    excess = f"{_rounded(candidate.excess_ns, 1)} longer than {others} {period}"
    if cause == "unknown":
        if candidate.window.is_whole_job:
            return f"{excess}. A trace of collectives does not show why."
        return f"{excess}, and no one cause explains most of that."
    holder = f", which the thread {evidence['thread']} held" if evidence.get("thread") else ""
    line = f" at {where}" if where else ""
    return f"{excess}, {evidence['shares'][cause]:.0%} of that {doing}{holder}{line}."


def _add_gc_evidence(candidate: Candidate, evidence: dict[str, Any]) -> str | None:
    """Adds the figures of the GC pauses, and returns the line that set most of them off."""
    counts, pause_ns, line_ns = Counter[int](), Counter[int](), Counter[str]()
    for bucket in candidate.buckets:
        if bucket.gc_ns:
            counts.update(bucket.pause_totals.counts)
            pause_ns.update(bucket.pause_totals.pause_ns)
            line_ns.update(bucket.pause_totals.line_ns)
    generation, total_ns = pause_ns.most_common(1)[0]
    mean_seconds = _seconds(total_ns / counts[generation], digits=6)
    evidence.update(generation=generation, pauses=counts[generation], mean_pause_seconds=mean_seconds)
    return max(line_ns, key=line_ns.__getitem__, default=None)


def _gc_detail(candidate: Candidate, evidence: dict[str, Any], period: str, where: str | None) -> str:
    pauses = f"{evidence['pauses']} generation-{evidence['generation']} pauses"
    spread = "" if len(candidate.ranks) == 1 else f" on {len(candidate.involved)} ranks"
    line = f", set off at {where}" if where else ""
    return f"{pauses} of {evidence['mean_pause_seconds']:.2g} s{spread} {period}{line}."


def _gc_remedy(candidate: Candidate, evidence: dict[str, Any], context: MessageContext) -> str:
    rank = next(rank for rank in candidate.involved if rank in context.latest)
    latest = context.latest[rank]
    every = _gc_interval(evidence["mean_pause_seconds"], context.gc_rates[rank], latest)
    evidence["suggested_every"] = every
    # Making and freeing the objects takes as long as before: only the full collections go.
    full_ns = sum(b.pause_totals.pause_ns[GENERATIONS[-1]] for b in candidate.buckets if b.gc_ns)
    share = min(candidate.gc_share, full_ns / candidate.excess_ns)
    evidence["planned_gc_gain"] = round(share * candidate.lost_fraction, 4)

    fewer = "; and keep fewer Python objects alive on this rank." if candidate.ranks else "."
    if evidence["generation"] != GENERATIONS[-1] and latest.gc_threshold != 0:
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
            f"that at the same step, every {every} steps or so: training.gc_freq in torchtitan's config "
            f"and Megatron's --manual-gc-interval set this{fewer}"
        )
    return f"Collect on all ranks at the same step, with collexport.planned_gc(every={every}){fewer}"


def _gc_interval(pause_seconds: float, rate: GcRate, latest: Batch) -> int:
    """Returns a number of steps that is long enough to be cheap, but lets no rank collect out of turn."""
    if not rate.step_ns:
        return DEFAULT_INTERVAL
    step_seconds = rate.step_ns / SECOND_NS
    objects_per_step = rate.young_collections_per_second * (latest.gc_threshold or 0) * step_seconds
    possible = [n for n in INTERVALS if 1.5 * n * objects_per_step < PLANNED_GC_MAX_OBJECTS] or [INTERVALS[0]]
    return next((n for n in possible if pause_seconds < AFFORDABLE_SHARE * n * step_seconds), possible[-1])


def _rounded(nanoseconds: float, digits: int) -> str:
    """A profiler's trace may cover less than a second."""
    seconds = nanoseconds / SECOND_NS
    return f"{seconds:.{digits}f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"


def _seconds(nanoseconds: float, digits: int = 3) -> float:
    return round(nanoseconds / SECOND_NS, digits)
