"""Defines the report, the one record that every output shows."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime, timezone
from typing import Any, Literal, get_args

SCHEMA_VERSION = 1

State = Literal["starting", "healthy", "degraded", "hung", "failed", "stopped", "finished", "unknown"]
ENDED_STATES = ("finished", "failed", "stopped")
Kind = Literal[
    "straggler",
    "rotating",
    "slow_transfer",
    "bottleneck",
    "slowdown",
    "hang",
    "mismatch",
    "rank_lost",
    "network_config",
]
SLOW_KINDS = ("straggler", "rotating", "slow_transfer", "bottleneck", "slowdown")
Cause = Literal[
    "gc",
    "data_loading",
    "checkpoint",
    "compiling",
    "cpu_starved",
    "gil_contention",
    "blocked",
    "compute",
    "hardware",
    "unknown",
]
Share = Literal[
    "compute",
    "data_loading",
    "communication",
    "waiting",
    "gc",
    "checkpoint",
    "compiling",
    "blocked",
    "unknown",
]
SHARES: tuple[Share, ...] = get_args(Share)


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
class Steps:
    """How long the job's steps take, and where that time goes."""

    count: int
    seconds: float  # the mean over the window
    best_seconds: float  # the mean over the best steady period in which the steps had the same work
    shares: dict[Share, float] = field(hash=False)  # of the wall time, averaged over the ranks


@dataclass(frozen=True, kw_only=True)
class GroupTraffic:
    """What one operation moves on the groups with one name."""

    group: str
    operation: str
    bytes_per_step: float  # of one member
    bus_bytes_per_second: float | None  # as in nccl-tests, and without the wait for the last member


@dataclass(frozen=True, kw_only=True)
class Report:
    """What is known about a job at one moment. The worst finding comes first."""

    schema_version: int = SCHEMA_VERSION
    job: str = ""
    run_id: str = ""
    attempt: int = 0
    scheduler_job_id: str | None = None
    user: str | None = None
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
    steps: Steps | None = None
    traffic: tuple[GroupTraffic, ...] = ()

    def scalars(self) -> dict[str, float]:
        """The numbers that are known, as a flat dictionary for `wandb.log` or TensorBoard."""
        values: dict[str, float | None] = {
            "lost_fraction": self.lost_fraction,
            "findings": len(self.findings),
        }
        if steps := self.steps:
            values |= {"steps": steps.count, "step_seconds": steps.seconds}
            values["best_step_seconds"] = steps.best_seconds
            values |= {f"shares/{name}": share for name, share in steps.shares.items()}
        for each in self.traffic:
            values[f"bytes_per_step/{each.group}/{each.operation}"] = each.bytes_per_step
            values[f"bus_bytes_per_second/{each.group}/{each.operation}"] = each.bus_bytes_per_second
        return {f"collexport/{name}": value for name, value in values.items() if value is not None}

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
    records = {
        "findings": [Finding(**_known(Finding, finding)) for finding in data["findings"]],
        "ranks": parse_ranks(data["ranks"]),
        "steps": data.get("steps") and Steps(**_known(Steps, data["steps"])),
        "traffic": [GroupTraffic(**_known(GroupTraffic, each)) for each in data.get("traffic", ())],
    }
    return Report(**_known(Report, {"scheduler_job_id": None, "user": None, **data, **records}))


def parse_ranks(rows: Iterable[Mapping[str, Any]]) -> list[RankInfo]:
    return [RankInfo(**{name: row[name] for name in RankInfo.__annotations__}) for row in rows]


def _plain(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def _known(record: type, data: Mapping[str, Any]) -> dict[str, Any]:
    values = {item.name: data[item.name] for item in fields(record)}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
