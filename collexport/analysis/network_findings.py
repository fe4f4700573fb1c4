"""Makes findings of the problems with the network interfaces that the ranks have chosen."""

from collections.abc import Mapping, Sequence

from collexport.analysis.rank_names import who
from collexport.network.cross_rank_checks import NetworkProblem, RankInterface, find_problems
from collexport.protocol.events import Batch, InterfaceSelection, RankIdentity
from collexport.report import Finding

MAX_DETAILS = 4


class NetworkFindings:
    """Collects each rank's choice of interfaces, and checks them again whenever one changes."""

    def __init__(self) -> None:
        self._ranks: dict[int, tuple[RankIdentity, Sequence[InterfaceSelection]]] = {}
        self._findings: dict[str, Finding] = {}
        self._has_changed = False

    def add(self, batch: Batch) -> None:
        reported = batch.source, batch.choices
        if batch.choices and self._ranks.get(batch.source.rank) != reported:
            self._ranks[batch.source.rank], self._has_changed = reported, True

    def findings(self, now: str) -> tuple[Finding, ...]:
        if self._has_changed:
            ranks = self._ranks.items()
            chosen = [RankInterface(rank, source.network, c) for rank, (source, own) in ranks for c in own]
            nodes = {rank: source.node for rank, (source, _) in ranks}
            since = {id: finding.since for id, finding in self._findings.items()}
            found = (
                finding_of(problem, nodes, since.get(_id(problem), now)) for problem in find_problems(chosen)
            )
            self._findings, self._has_changed = {finding.id: finding for finding in found}, False
        return tuple(self._findings.values())


def finding_of(problem: NetworkProblem, nodes: Mapping[int, str], since: str) -> Finding:
    """`nodes` has the name of each rank's node."""
    ranks = problem.ranks
    by_node = {nodes[each.rank]: each.choice for each in reversed(problem.interfaces)}
    lines = [
        f"on {node}: {choice.problem or f'{choice.interface} ({choice.address})'}"
        for node, choice in reversed(by_node.items())
    ]
    return Finding(
        id=_id(problem),
        since=since,
        kind="network_config",
        ranks=tuple(ranks),
        nodes=tuple(nodes[rank] for rank in ranks),
        cause="unknown",
        lost_seconds=0.0,
        lost_fraction=0.0,
        where=None,
        summary=f"on {who(ranks, (nodes[rank] for rank in ranks))}, {problem.problem}",
        remedy=problem.remedy,
        evidence={
            "backend": problem.backend,
            "flaw": problem.flaw,
            "interface": problem.interfaces[0].choice.interface,
            "address": problem.interfaces[0].choice.address,
            "details": lines[:MAX_DETAILS] if len(lines) > 1 else [],
        },
    )


def _id(problem: NetworkProblem) -> str:
    return f"network_config-{problem.backend}-{problem.flaw}"
