"""Sums up, over many runs, how often each node took part and how often it was to blame."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from signal import SIGKILL
from typing import NamedTuple

from collexport.report import Cause, Finding, Report, moment_of

# A node is suspect for this long after it was last to blame, unless it has since had this many sound runs.
SUSPECT_SECONDS = 7 * 86400
SOUND_RUNS = 3
# The job's own code could cause these too, but hardly on all ranks of one node and on no other.
_CAUSES_OF_WHOLE_NODES: tuple[Cause, ...] = ("blocked", "compute", "data_loading", "unknown")
_FAULTS_OF_WHOLE_NODES = {"straggler": "slow node", "hang": "stuck node", "rank_lost": "lost node"}


class Blame(NamedTuple):
    node: str
    fault: str
    lost_seconds: float
    until: str
    summary: str


class RunOnNodes(NamedTuple):
    """What one run says about its nodes."""

    run_id: str
    until: str
    nodes: frozenset[str]
    blames: tuple[Blame, ...]
    is_sound: bool  # it has shown that its nodes can work


@dataclass(frozen=True, kw_only=True)
class NodeRecord:
    node: str
    runs: int
    runs_to_blame: int
    faults: dict[str, int]  # in how many runs it had each
    lost_seconds: float  # of the jobs' wall time
    last_run_at: str
    last_blamed_at: str | None
    last_blamed_run_id: str | None
    last_finding: str | None
    is_suspect: bool


def run_on_nodes(report: Report) -> RunOnNodes:
    """Takes a run's last report, with the findings that had cleared by then."""
    sizes, blames = Counter(rank.node for rank in report.ranks), []
    for finding in report.findings:
        if fault := _fault_of_node(finding, sizes):
            nodes, until = set(finding.nodes), str(finding.evidence.get("cleared_at", report.generated_at))
            seconds = _lost_seconds(finding, until) / len(nodes)
            blames += [Blame(node, fault, seconds, until, finding.summary) for node in sorted(nodes)]
    return RunOnNodes(
        report.run_id,
        report.generated_at,
        frozenset(sizes) - {""},
        tuple(blames),
        report.state in ("finished", "stopped", "healthy"),
    )


def node_records(runs: Iterable[RunOnNodes], now: str) -> list[NodeRecord]:
    """Returns the suspect nodes first, and then those that were to blame most often. Copies count once."""
    by_node = defaultdict(list)
    for run in {run.run_id: run for run in sorted(runs, key=lambda run: run.until)}.values():
        for node in run.nodes:
            by_node[node].append(run)
    records = [_record(node, own, now) for node, own in by_node.items()]
    return sorted(
        records, key=lambda r: (not r.is_suspect, -r.runs_to_blame / r.runs, -r.lost_seconds, r.node)
    )


def _fault_of_node(finding: Finding, sizes: Counter[str]) -> str | None:
    """Names the fault if it belongs to the finding's nodes, so that the job would not have it on others."""
    evidence, named = finding.evidence, Counter(finding.nodes)
    if not named or "" in named or "rebalancing_gain" in evidence:
        return None
    if evidence.get("cpu_limit") or evidence.get("out_of_memory"):  # The job has asked for too little.
        return None
    if finding.kind == "straggler" and evidence.get("on_device"):
        return "slow GPU"
    if finding.cause == "hardware":  # A kernel that hangs or fails may well be the program's fault.
        return "failed GPU"
    if finding.cause == "cpu_starved":
        return "no free core"
    if finding.kind == "slow_transfer":  # Of a link's two ends, either may be at fault.
        return "slow link" if len(named) == 1 else None
    is_whole = 2 * len(named) <= len(sizes) and all(1 < count == sizes[node] for node, count in named.items())
    has_exited = evidence.get("exit_code") is not None and evidence["exit_code"] != -SIGKILL
    is_of_code = has_exited or any(
        evidence.get(key) for key in ("may_end", "cycle", "exception", "on_device")
    )
    is_of_node = is_whole and not is_of_code and finding.cause in _CAUSES_OF_WHOLE_NODES
    return _FAULTS_OF_WHOLE_NODES.get(finding.kind) if is_of_node else None


def _lost_seconds(finding: Finding, until: str) -> float:
    """A finding's own figure covers one window at most, so its share is taken for all its time."""
    share = finding.lost_fraction if finding.kind != "hang" else 0
    return max(finding.lost_seconds, share * _seconds_between(finding.since, until))


def _record(node: str, runs: list[RunOnNodes], now: str) -> NodeRecord:
    blames = [(run, blame) for run in runs for blame in run.blames if blame.node == node]
    last_run, last = max(blames, key=lambda pair: pair[1].until, default=(None, None))
    is_recent = last is not None and _seconds_between(last.until, now) < SUSPECT_SECONDS
    since = runs[runs.index(last_run) + 1 :] if last_run else runs
    return NodeRecord(
        node=node,
        runs=len(runs),
        runs_to_blame=len({run.run_id for run, _ in blames}),
        faults=dict(
            Counter(f for _, f in sorted({(run.run_id, b.fault) for run, b in blames})).most_common()
        ),
        lost_seconds=round(sum(blame.lost_seconds for _, blame in blames), 3),
        last_run_at=runs[-1].until,
        last_blamed_at=last.until if last else None,
        last_blamed_run_id=last_run.run_id if last_run else None,
        last_finding=last.summary if last else None,
        is_suspect=is_recent and sum(run.is_sound for run in since) < SOUND_RUNS,
    )


def _seconds_between(earlier: str, later: str) -> float:
    with suppress(ValueError):
        return (moment_of(later) - moment_of(earlier)).total_seconds()
    return 0
