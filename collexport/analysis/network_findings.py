"""The findings about the interfaces that the ranks have chosen."""

from collections.abc import Mapping, Sequence

from collexport.analysis.rank_names import who
from collexport.network.cross_rank_checks import NetworkProblem, RankInterface, mistakes
from collexport.protocol.events import Batch, InterfaceSelection, RankIdentity
from collexport.report import Finding

MAX_DETAILS = 4


class Interfaces:
    def __init__(self) -> None:
        self._ranks: dict[int, tuple[RankIdentity, Sequence[InterfaceSelection]]] = {}
        self._findings: dict[str, Finding] = {}
        self._has_changed = False

    def add(self, batch: Batch) -> None:
        if batch.choices and self._ranks.get(batch.source.rank) != (told := (batch.source, batch.choices)):
            self._ranks[batch.source.rank], self._has_changed = told, True

    def findings(self, now: str) -> tuple[Finding, ...]:
        if self._has_changed:
            seats = [
                RankInterface(rank, source.network, c)
                for rank, (source, own) in self._ranks.items()
                for c in own
            ]
            nodes = {rank: source.node for rank, (source, _) in self._ranks.items()}
            since = {id: finding.since for id, finding in self._findings.items()}
            found = (finding_of(mistake, nodes, since.get(_id(mistake), now)) for mistake in mistakes(seats))
            self._findings, self._has_changed = {finding.id: finding for finding in found}, False
        return tuple(self._findings.values())


def finding_of(mistake: NetworkProblem, nodes: Mapping[int, str], since: str) -> Finding:
    """`nodes` is by rank."""
    ranks = mistake.ranks
    by_node = {nodes[seat.rank]: seat.choice for seat in reversed(mistake.seats)}
    lines = [
        f"on {node}: {choice.problem or f'{choice.interface} ({choice.address})'}"
        for node, choice in reversed(by_node.items())
    ]
    return Finding(
        id=_id(mistake),
        since=since,
        kind="network_config",
        ranks=tuple(ranks),
        nodes=tuple(nodes[rank] for rank in ranks),
        cause="unknown",
        lost_seconds=0.0,
        lost_fraction=0.0,
        where=None,
        summary=f"on {who(ranks, (nodes[rank] for rank in ranks))}, {mistake.problem}",
        remedy=mistake.remedy,
        evidence={
            "backend": mistake.backend,
            "flaw": mistake.flaw,
            "interface": mistake.seats[0].choice.interface,
            "address": mistake.seats[0].choice.address,
            "details": lines[:MAX_DETAILS] if len(lines) > 1 else [],
        },
    )


def _id(mistake: NetworkProblem) -> str:
    return f"network_config-{mistake.backend}-{mistake.flaw}"
