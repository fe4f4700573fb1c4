"""Summarizes several jobs in one list, with the worst first."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

from collexport.export.text import aligned, duration, printable
from collexport.report import ENDED_STATES, Report, State

# A job's first batches may take this long to come.
SILENT_SECONDS = 5
_ORDER = ("hung", "failed", "silent", "degraded", "unknown", "stopped", "starting", "healthy", "finished")


@dataclass(frozen=True)
class Entry:
    """Holds the main fields of a job's report, and the time since the hub last heard from any rank."""

    job: str
    run_id: str
    attempt: int
    generated_at: str
    state: State
    summary: str
    world_size: int
    ranks_reporting: int
    lost_fraction: float
    silence_seconds: float

    @property
    def is_silent(self) -> bool:
        is_overdue = not self.ranks_reporting and self.silence_seconds > SILENT_SECONDS
        return is_overdue and self.state not in ENDED_STATES

    @property
    def label(self) -> str:
        return "silent" if self.is_silent else self.state

    @property
    def headline(self) -> str:
        if not self.is_silent:
            return self.summary
        last = f"; last seen, {self.summary}" * (self.state != "unknown")
        return f"no rank has been heard for {duration(self.silence_seconds)}{last}"


def entry_of(report: Report, silence_seconds: float) -> Entry:
    known = {**vars(report), "silence_seconds": silence_seconds}
    return Entry(**{field.name: known[field.name] for field in fields(Entry)})


def worst_first(entries: Iterable[Entry]) -> list[Entry]:
    """Sort by state, and the degraded jobs also by loss. Jitter would keep shuffling the healthy ones."""

    def severity(entry: Entry) -> tuple[int, float, str]:
        place = min(_ORDER.index(entry.label), _ORDER.index(entry.state))  # A silent job may also hang.
        return place, -entry.lost_fraction * (entry.state == "degraded"), entry.job

    return sorted(entries, key=severity)


def as_text(entries: Iterable[Entry]) -> str:
    rows = [["job", "run", "state", "ranks", ""]]
    for entry in worst_first(entries):
        ranks = f"{entry.ranks_reporting}/{entry.world_size}"
        rows.append([*map(printable, (entry.job, entry.run_id, entry.label, ranks, entry.headline))])
    return "\n".join(aligned(rows)) if len(rows) > 1 else "no job is running."
