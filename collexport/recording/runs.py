"""A run's folder, and the folder of all runs."""

import fcntl
import re
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from collexport.file_input import UnreadableInput
from collexport.protocol.events import JobInfo
from collexport.report import ENDED_STATES, Finding, Report, moment_of

VERSION = 4
MANIFEST, REPORT, CLEARED = "run.json", "report.json", "cleared.json"
UNFINISHED = ".new"  # the suffix of one of those while it is being written
MAX_JSON_BYTES = 64 * 2**20
# A hub renews the report more often than this, with room for clocks that differ and for NFS's caches.
FRESH_SECONDS = 90
_SEGMENT = re.compile(r"events-(\d{6,})\.gz")

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class _Stamp:
    format: Literal["collexport recording"]
    version: int


@dataclass(frozen=True, kw_only=True)
class Manifest(_Stamp):
    folder: str  # its name when we made it: a copy or a renamed one is the user's
    run_id: str
    began: datetime
    job: JobInfo
    host: str
    url: str


_STAMP, _MANIFEST = TypeAdapter(_Stamp), TypeAdapter(Manifest)
_REPORT, _FINDINGS = TypeAdapter(Report), TypeAdapter(list[Finding])


def segment_name(number: int) -> str:
    return f"events-{number:06}.gz"


def manifest_bytes(manifest: Manifest) -> bytes:
    return _MANIFEST.dump_json(manifest, indent=2)


class Run:
    """Raises Unreadable if the folder holds no recording that this release can read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / MANIFEST
        if (stamp := _load(path, _STAMP)) and stamp.version > VERSION:
            raise UnreadableInput(
                f"{folder} is in recording format {stamp.version}, and this collexport reads up to "
                f"{VERSION}. Upgrade collexport."
            )
        if (manifest := _load(path, _MANIFEST)) is None:
            raise UnreadableInput(
                f"{path} is missing, damaged or not collexport's. Copy the run's folder again."
            )
        self.manifest = manifest

    @cached_property
    def report(self) -> Report | None:
        """The hub's latest."""
        return _load(self.folder / REPORT, _REPORT)

    @cached_property
    def cleared(self) -> list[Finding] | None:
        return _load(self.folder / CLEARED, _FINDINGS)

    @property
    def age_seconds(self) -> float:
        """Since the hub last wrote its report. Not by the file's time, which a copy renews."""
        with suppress(ValueError):
            if self.report is not None:
                return time.time() - moment_of(self.report.generated_at).timestamp()
        return time.time() - self.manifest.began.timestamp()

    @property
    def has_ended(self) -> bool:
        return self.report is not None and self.report.state in ENDED_STATES

    @cached_property
    def is_locked(self) -> bool | None:
        """A running hub holds a lock. None where that cannot be seen, as from many other nodes."""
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
        """Whether its hub still runs, as far as we can tell."""
        return self.age_seconds < FRESH_SECONDS if self.is_locked is None else self.is_locked

    @property
    def is_running(self) -> bool:
        return not self.has_ended and self.has_hub

    @property
    def has_failed(self) -> bool:
        """One whose hub died with it counts, since nobody knows how it ended."""
        return not self.is_running and (
            self.report is None or self.report.state not in ("finished", "stopped")
        )

    def segments(self) -> dict[int, Path]:
        """By number, the oldest first."""
        found = ((_SEGMENT.fullmatch(path.name), path) for path in self.folder.iterdir())
        return dict(sorted((int(match[1]), path) for match, path in found if match))

    def is_called(self, job: str | None) -> bool:
        return job in (None, self.manifest.job.name, self.manifest.run_id)

    def holds(self, path: Path) -> bool:
        return path.name in (MANIFEST, REPORT, CLEARED) or bool(_SEGMENT.fullmatch(path.name))

    def __str__(self) -> str:
        return f"{self.manifest.job.name} (run {self.manifest.run_id})"


def is_run(folder: Path) -> bool:
    """Whether it is meant to be one, readable or not."""
    try:
        has_events = any(_SEGMENT.fullmatch(path.name) for path in folder.glob("events-0*"))
    except OSError:
        return False
    return has_events or _load(folder / MANIFEST, _STAMP) is not None


def runs_in(root: Path) -> list[Run]:
    """Those that can be read, the oldest first."""
    runs = []
    with suppress(OSError):
        for folder in root.iterdir():
            with suppress(UnreadableInput):
                runs.append(Run(folder))
    return sorted(runs, key=lambda run: run.manifest.began.timestamp())


def _load(path: Path, adapter: TypeAdapter[T]) -> T | None:
    with suppress(OSError, ValidationError):
        if path.is_file() and path.stat().st_size <= MAX_JSON_BYTES:
            return adapter.validate_json(path.read_bytes())
    return None
