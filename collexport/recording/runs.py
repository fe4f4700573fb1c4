"""Finds recorded runs, and reads a run's manifest, its latest report and whether its hub still runs."""

import fcntl
import gzip
import re
import socket
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from collexport.analysis.run_summary import RunSummary
from collexport.protocol.events import JobInfo
from collexport.reader_types import UnreadableInput
from collexport.recording.history import StoredHistory
from collexport.report import ENDED_STATES, Finding, RankInfo, Report, moment_of

VERSION = 5
MANIFEST, REPORT, CLEARED, SUMMARY = "run.json", "report.json", "cleared.json", "summary.json"
RANKS, HISTORY = "ranks.json.gz", "history.json.gz"
# These outlive the events. The manifest is the last, so that a half-pruned run is still known as ours.
SUMMARY_FILES = REPORT, CLEARED, SUMMARY, RANKS, HISTORY, MANIFEST
UNFINISHED = ".new"  # the suffix of one of those while it is being written
MAX_JSON_BYTES = 64 * 2**20
# A hub renews the report more often than this, with room for clocks that differ and for NFS's caches.
FRESH_SECONDS = 90
_SEGMENT = re.compile(r"events-(\d{6,})\.gz")

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class _FormatHeader:
    """The fields that the manifest has in every version of the format."""

    format: Literal["collexport recording"]
    version: int


@dataclass(frozen=True, kw_only=True)
class Manifest(_FormatHeader):
    folder: str  # the folder's original name; a copy or a renamed folder is the user's, and is not pruned
    run_id: str
    began: datetime
    job: JobInfo
    host: str
    url: str


_HEADER, _MANIFEST = TypeAdapter(_FormatHeader), TypeAdapter(Manifest)
_REPORT, _FINDINGS, _SUMMARY = TypeAdapter(Report), TypeAdapter(list[Finding]), TypeAdapter(RunSummary)
_RANKS, _HISTORY = TypeAdapter(tuple[RankInfo, ...]), TypeAdapter(StoredHistory)


def name_in_folder(job: str) -> str:
    """Returns a job's name as the folders of its runs have it."""
    return re.sub(r"[^A-Za-z0-9_.]+", "_", job)[:40]


def segment_name(number: int) -> str:
    return f"events-{number:06}.gz"


def manifest_bytes(manifest: Manifest) -> bytes:
    return _MANIFEST.dump_json(manifest, indent=2)


def history_bytes(history: StoredHistory) -> bytes:
    return _HISTORY.dump_json(history)


class Run:
    """The folder of one recorded run. Raises UnreadableInput if this release cannot read it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / MANIFEST
        if (header := _load(path, _HEADER)) and header.version > VERSION:
            raise UnreadableInput(
                f"{folder} is in recording format {header.version}, and this collexport reads up to "
                f"{VERSION}. Upgrade collexport."
            )
        if (manifest := _load(path, _MANIFEST)) is None:
            problem = f"{path} is missing, damaged or not collexport's"
            raise UnreadableInput(f"{problem}. Copy the run's folder again.")
        self.manifest = manifest

    @cached_property
    def report(self) -> Report | None:
        """This is the latest report that the hub has written."""
        if (report := _load(self.folder / REPORT, _REPORT)) and not report.ranks:
            return replace(report, ranks=_load(self.folder / RANKS, _RANKS) or ())
        return report

    @cached_property
    def history(self) -> StoredHistory | None:
        return _load(self.folder / HISTORY, _HISTORY)

    @cached_property
    def cleared(self) -> list[Finding] | None:
        return _load(self.folder / CLEARED, _FINDINGS)

    @cached_property
    def summary(self) -> RunSummary | None:
        return _load(self.folder / SUMMARY, _SUMMARY)

    @property
    def last_heard(self) -> float:
        """This Unix time is the report's own timestamp, since copying a file renews the file's time."""
        with suppress(ValueError):
            if self.report is not None:
                return moment_of(self.report.generated_at).timestamp()
        return self.manifest.began.timestamp()

    @property
    def age_seconds(self) -> float:
        return time.time() - self.last_heard

    @property
    def has_ended(self) -> bool:
        return self.report is not None and self.report.state in ENDED_STATES

    @cached_property
    def is_locked(self) -> bool | None:
        """A running hub holds a lock. This is None where the lock cannot be seen, as on many other nodes."""
        try:
            with open(self.folder / MANIFEST, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return None
        return False if self.manifest.host == socket.gethostname() else None

    @property
    def has_hub(self) -> bool:
        """The hub counts as running while it holds its lock or, if that is unknown, its report is fresh."""
        return self.age_seconds < FRESH_SECONDS if self.is_locked is None else self.is_locked

    @property
    def is_running(self) -> bool:
        return not self.has_ended and self.has_hub

    @property
    def has_failed(self) -> bool:
        """A run whose hub died with it counts as failed, since nobody knows how it ended."""
        has_ended_well = self.report is not None and self.report.state in ("finished", "stopped")
        return not (self.is_running or has_ended_well)

    def segments(self) -> dict[int, Path]:
        """Returns the files of events by their number, the oldest first."""
        found = ((_SEGMENT.fullmatch(path.name), path) for path in self.folder.iterdir())
        return dict(sorted((int(match[1]), path) for match, path in found if match))

    def is_called(self, job: str | None) -> bool:
        return job in (None, self.manifest.job.name, self.manifest.run_id, self.manifest.job.scheduler_job_id)

    def holds(self, path: Path) -> bool:
        return path.name in SUMMARY_FILES or bool(_SEGMENT.fullmatch(path.name))

    def __str__(self) -> str:
        return f"{self.manifest.job.name} (run {self.manifest.run_id})"


def is_run(folder: Path) -> bool:
    """Returns whether the folder is meant to be a recording, even if it cannot be read."""
    try:
        has_events = any(_SEGMENT.fullmatch(path.name) for path in folder.glob("events-0*"))
    except OSError:
        return False
    return has_events or _load(folder / MANIFEST, _HEADER) is not None


def runs_in(root: Path, changed_since: float = 0.0) -> list[Run]:
    """Returns the runs that can be read and whose folder has changed since that Unix time, oldest first."""
    runs = []
    with suppress(OSError):
        for folder in root.iterdir():
            with suppress(OSError, UnreadableInput):
                if not changed_since or folder.stat().st_mtime >= changed_since:
                    runs.append(Run(folder))
    return sorted(runs, key=lambda run: run.manifest.began.timestamp())


def _load(path: Path, adapter: TypeAdapter[T]) -> T | None:
    with suppress(OSError, EOFError, ValidationError, zlib.error):
        if path.is_file() and path.stat().st_size <= MAX_JSON_BYTES:
            with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
                return adapter.validate_json(file.read(MAX_JSON_BYTES if path.suffix == ".gz" else -1))
    return None
