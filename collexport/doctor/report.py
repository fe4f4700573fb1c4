"""Holds the result of `collexport doctor`, and formats it as JSON or as text."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any, Literal

from collexport.analysis.rank_names import rank_list
from collexport.export import text
from collexport.report import SCHEMA_VERSION, Finding, Kind, timestamp


@dataclass
class Place:
    rank: int | None  # None with no launcher
    node: str
    host: str
    interfaces: dict[str, dict[str, str]]  # by backend: its `interface` and `address`


@dataclass
class Link:
    source: int
    destination: int
    state: Literal["ok", "slow", "dead"] = "ok"
    latency_seconds: float | None = None
    bytes_per_second: float | None = None
    error: str | None = None


@dataclass
class Check:
    name: str
    ranks: list[int]
    passed: bool


@dataclass
class Checkup:
    ranks: list[Place] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None  # why the checkup could not be completed

    @property
    def state(self) -> str:
        return "degraded" if self.findings else "unknown" if self.error else "healthy"

    @property
    def summary(self) -> str:
        return self.findings[0].summary if self.findings else self.error or "nothing is wrong"

    def add_finding(
        self, kind: Kind, ranks: list[int], summary: str, remedy: str, **evidence: object
    ) -> None:
        nodes = {place.rank: place.node for place in self.ranks}
        finding = Finding(
            id=f"{kind}-{len(self.findings) + 1}",
            since=timestamp(datetime.now()),
            kind=kind,
            ranks=tuple(ranks),
            nodes=tuple(nodes[rank] for rank in ranks),
            cause="unknown",
            lost_seconds=0.0,
            lost_fraction=0.0,
            where=None,
            summary=summary,
            remedy=remedy,
            evidence=evidence,
        )
        self.findings.append(finding)

    def link_name(self, link: Link) -> str:
        ends = (self.ranks[link.source], self.ranks[link.destination])
        return " -> ".join(f"rank {end.rank} ({end.node})" for end in ends)

    def to_dict(self) -> dict[str, Any]:
        parts = asdict(self)
        parts["notes"] += filter(None, [parts.pop("error")])
        return {"schema_version": SCHEMA_VERSION, "state": self.state, "summary": self.summary, **parts}

    def as_text(self) -> str:
        """The verdict comes last, so that a long table does not push it off the screen."""
        checks = [(c.name, rank_list(c.ranks), "ok" if c.passed else "FAILED") for c in self.checks]
        verdict = [*map(text.appeared, self.findings), *map(text.printable, self.notes)]
        if self.error or not self.findings:
            verdict.append(text.printable(f"{self.error or self.summary}."))
        blocks = [
            _table(("node", "ranks", "backend", "interface", "address"), self._node_rows()),
            _table(("link", "latency", "bandwidth", "state"), [*map(self._link_row, self.links)]),
            _table(("check", "ranks", "result"), checks),
            "\n".join(verdict),
        ]
        return "\n\n".join(filter(None, blocks))

    def _node_rows(self) -> list[tuple[str, ...]]:
        ranks = defaultdict[tuple[str, ...], list[int]](list)
        for place in self.ranks:
            for backend, chosen in place.interfaces.items():
                key = (place.node, backend, chosen["interface"] or "none", chosen["address"])
                ranks[key] += [] if place.rank is None else [place.rank]
        return [(node, rank_list(own) if own else "", *rest) for (node, *rest), own in ranks.items()]

    def _link_row(self, link: Link) -> tuple[str, ...]:
        latency = "" if link.latency_seconds is None else f"{link.latency_seconds * 1000:.3f} ms"
        bandwidth = "" if link.bytes_per_second is None else rate(link.bytes_per_second)
        return (
            self.link_name(link),
            latency,
            bandwidth,
            link.state if link.state == "ok" else link.state.upper(),
        )


def rate(bytes_per_second: float) -> str:
    megabits = bytes_per_second * 8e-6
    return f"{megabits / 1000:.1f} Gbit/s" if megabits >= 999.5 else f"{megabits:.3g} Mbit/s"


def _table(head: tuple[str, ...], rows: list[Any]) -> str:
    """Format a table, leaving out its empty columns."""
    columns = [[*map(text.printable, column)] for column in zip(head, *rows, strict=True) if any(column[1:])]
    return "\n".join(text.aligned(list(zip(*columns, strict=True))))
