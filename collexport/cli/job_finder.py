"""Finds the user's jobs: at the hub that was named, or through the recording folder."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from collexport.cli.exit_codes import CommandError
from collexport.cli.hub_client import HubReader, Locked, NoAnswer
from collexport.export.job_list import Entry, entry_of
from collexport.recording.replay import as_published
from collexport.recording.runs import FRESH_SECONDS, MANIFEST, Run, runs_in
from collexport.report import Report
from collexport.settings import PREFIX, Settings

# A hub that we only know from a run's folder may be behind a firewall, and its report is there anyway.
TRY_SECONDS = 2.0
# For this long after its end, a run is still what somebody who asks for the status means.
RECENT_SECONDS = 600


@dataclass(frozen=True)
class Found:
    report: Report
    hub: HubReader | None = None  # None if it is from the run's folder
    has_no_hub: bool = False  # and nobody renews it there


class Finder:
    def __init__(self, url: str | None, chosen: Settings) -> None:
        self._url = url or chosen.hub
        self._chosen = chosen
        self._hub = HubReader(self._url or chosen.listen, chosen.read_token)
        self._asks_hub_first = bool(os.environ.get(f"{PREFIX}LISTEN"))

    def find(self, job: str | None) -> Found:
        if self._url:
            return self._from_hub(job)
        if self._asks_hub_first:
            with suppress(CommandError):
                return self._from_hub(job)
        runs = self._runs(job)
        running = [run for run in runs if run.is_running]
        if len(running) > 1:
            raise CommandError(
                f"several jobs are running. Choose one with --job: {', '.join(map(str, running))}."
            )
        if running:
            return self._ask(running[0])
        try:
            return self._from_hub(job)
        except CommandError as error:
            if not runs or (job is None and isinstance(error, Locked)):
                raise
        if job is None and runs[-1].age_seconds > RECENT_SECONDS:
            raise CommandError(f"no job is running. `collexport analyze` shows the last one, {runs[-1]}.")
        return self._ask(runs[-1])

    def last_word(self, run_id: str) -> Report | None:
        """Of a run that has ended. A job's own hub may be gone before it is asked again."""
        return next((run.report for run in self._runs(run_id) if run.has_ended), None)

    def entries(self) -> list[Entry]:
        if self._url:
            return self._hub.jobs()
        runs = [run for run in self._runs(None) if run.is_running or run.age_seconds <= RECENT_SECONDS]
        recorded = [
            entry_of(report, round(max(0.0, run.age_seconds), 3))
            for run in runs
            if (report := _published(run))
        ]
        heard = []
        if self._asks_hub_first or not any(run.is_running for run in runs):
            with suppress(CommandError if recorded else NoAnswer):
                heard = self._hub.jobs()
        return list({entry.run_id: entry for entry in [*recorded, *heard]}.values())

    def _from_hub(self, job: str | None) -> Found:
        return Found(self._hub.report(job), self._hub)

    def _runs(self, job: str | None) -> list[Run]:
        folder = self._chosen.recording_dir
        return [run for run in runs_in(Path(folder)) if run.is_called(job)] if folder else []

    def _ask(self, run: Run) -> Found:
        """From its hub if that can be reached, else from its folder."""
        manifest = run.manifest
        is_private = manifest.url.startswith(("http://127.", "http://[::1]"))
        if run.has_hub and (manifest.host == socket.gethostname() or not is_private):
            with suppress(CommandError):
                hub = HubReader(manifest.url, self._chosen.read_token if _is_ours(run) else None, TRY_SECONDS)
                return Found(hub.report(manifest.run_id), hub)
        if (report := _published(run)) is None:
            raise CommandError(
                f"{run} has no report yet, and its hub on {manifest.host} does not answer. Try again."
            )
        report = replace(report, notes=(*report.notes, f"As of {report.generated_at}, from {run.folder}"))
        return Found(report, has_no_hub=not run.has_hub or run.age_seconds > FRESH_SECONDS)


def _published(run: Run) -> Report | None:
    report = as_published(run)
    if report is not None and run.is_running and run.age_seconds > FRESH_SECONDS:
        return replace(report, state="unknown", summary=f"the hub is silent; last seen, {report.summary}")
    return report


def _is_ours(run: Run) -> bool:
    """Whether this user's hub wrote the URL and still runs. A folder may be another's, or a copy."""
    with suppress(OSError):
        folder, manifest = run.folder.stat(), (run.folder / MANIFEST).stat()
        is_private = folder.st_uid == manifest.st_uid == os.getuid() and not folder.st_mode & 0o077
        return is_private and run.is_locked is True
    return False
