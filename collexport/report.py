"""Defines the report, the one record that every output shows."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime, timezone
from typing import Any, Literal

SCHEMA_VERSION = 1

State = Literal["starting", "healthy", "degraded", "hung", "failed", "stopped", "finished", "unknown"]
ENDED_STATES = ("finished", "failed", "stopped")
Kind = Literal["straggler", "rotating", "slow_transfer", "hang", "mismatch", "rank_lost", "network_config"]
SLOW_KINDS = ("straggler", "rotating", "slow_transfer")
Cause = Literal[
    "gc",
    "data_loading",
    "checkpoint",
    "compiling",
    "cpu_starved",
    "gil_contention",
    "blocked",
    "compute",
    "unknown",
]


def timestamp(moment: datetime) -> str:
    return moment.astimezone(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def moment_of(timestamp: str) -> datetime:
    return datetime.strptime(timestamp, "%Y-%m-%dT%H:%M:%S%z")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that costs the job time. `ranks` holds culprits only, never those who wait."""

    id: str
    since: str
    kind: Kind
    ranks: tuple[int, ...]
    nodes: tuple[str, ...]
    cause: Cause
    lost_seconds: float
    lost_fraction: float
    where: str | None
    summary: str
    remedy: str
    evidence: dict[str, Any] = field(hash=False)
    cleared: bool = False  # it is over: in the call of an `on_finding` function, or in `analyze`


@dataclass(frozen=True, kw_only=True)
class RankInfo:
    """A rank that has been heard from."""

    rank: int
    node: str
    host: str
    pid: int
    collectives: int
    dropped: int
    capture: str
    timing: Literal["host", "device"]


@dataclass(frozen=True, kw_only=True)
class Report:
    """What is known about a job at one moment. The worst finding comes first."""

    schema_version: int = SCHEMA_VERSION
    job: str = ""
    run_id: str = ""
    attempt: int = 0
    generated_at: str
    state: State
    summary: str
    world_size: int = 0
    ranks_reporting: int = 0
    window_seconds: float = 0.0
    lost_fraction: float = 0.0
    findings: tuple[Finding, ...] = ()
    ranks: tuple[RankInfo, ...] = ()
    notes: tuple[str, ...] = ()  # how earlier attempts ended, what the input lacks, and where to look further

    def to_dict(self) -> dict[str, Any]:
        """The report as `GET /status` gives it: plain dicts, lists and values."""
        head = asdict(replace(self, ranks=()), dict_factory=lambda items: {n: _plain(v) for n, v in items})
        return head | {"ranks": [dict(vars(rank)) for rank in self.ranks]}  # asdict is slow


def partial(report: Report, note: str) -> Report:
    """Mark a report as based on incomplete input. Such a report never calls a job healthy."""
    state = report.state if report.findings or report.state == "failed" else "unknown"
    summary = f"{report.summary} (the input is incomplete)"
    return replace(report, state=state, summary=summary, notes=(*report.notes, note))


def parse_report(data: Mapping[str, Any]) -> Report:
    """Reverse `Report.to_dict`. Unknown fields are ignored, since the schema may gain some."""
    findings = [Finding(**_known(Finding, finding)) for finding in data["findings"]]
    return Report(**_known(Report, {**data, "findings": findings, "ranks": parse_ranks(data["ranks"])}))


def parse_ranks(rows: Iterable[Mapping[str, Any]]) -> list[RankInfo]:
    return [RankInfo(**{name: row[name] for name in RankInfo.__annotations__}) for row in rows]


def _plain(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def _known(record: type, data: Mapping[str, Any]) -> dict[str, Any]:
    values = {item.name: data[item.name] for item in fields(record)}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
