"""Finds the user's jobs: at the hub that was named, or through the recording folder."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from collexport.cli.hub_client import HubClient, HubUnreachable, Unauthorized
from collexport.cli.output import CommandError
from collexport.export.job_list import Entry, entry_of
from collexport.network.socket_owners import listener_uids
from collexport.recording.replay import as_published
from collexport.recording.runs import FRESH_SECONDS, MANIFEST, Run, runs_in
from collexport.report import Report
from collexport.settings import PREFIX, Settings, split_address

# A hub that we only know from a run's folder may be behind a firewall, and its report is there anyway.
TIMEOUT_SECONDS = 2.0
# `status` still shows a run for this long after its end.
RECENT_SECONDS = 600
# Among thousands of old runs, a folder's time finds the recent ones quickly. This allows for clock skew.
CHANGED_SECONDS = 3600


@dataclass(frozen=True)
class FoundJob:
    report: Report
    hub: HubClient | None = None  # This is None if the report comes from the run's folder.
    has_no_hub: bool = False  # This is true if no hub updates the report in that folder any more.


class JobFinder:
    def __init__(self, url: str | None, settings: Settings) -> None:
        self._url = url or settings.hub
        self._settings = settings
        self._hub = HubClient(self._url or settings.listen, settings.read_token)
        self._asks_hub_first = bool(os.environ.get(f"{PREFIX}LISTEN"))

    def find(self, job: str | None) -> FoundJob:
        if self._url:
            return self._from_hub(job)
        if self._asks_hub_first:
            with suppress(CommandError):
                return self._from_hub(job)
        runs = self._recent_runs(job) or self._runs(job)
        running = [run for run in runs if run.is_running]
        if len(running) > 1:
            raise CommandError(
                f"several jobs are running. Choose one with --job: {', '.join(map(str, running))}."
            )
        if running:
            return self._from_run(running[0])
        try:
            return self._from_hub(job)
        except CommandError as error:
            if not runs or (job is None and isinstance(error, Unauthorized)):
                raise
        if job is None and runs[-1].age_seconds > RECENT_SECONDS:
            raise CommandError(f"no job is running. `collexport analyze` shows the last one, {runs[-1]}.")
        return self._from_run(runs[-1])

    def final_report(self, run_id: str) -> Report | None:
        """Returns the recorded report of a run that has ended, whose hub may have exited since."""
        return next((run.report for run in self._recent_runs(run_id) if run.has_ended), None)

    def entries(self) -> list[Entry]:
        if self._url:
            return self._hub.jobs()
        runs = self._recent_runs(None)
        recorded = [
            entry_of(report, round(max(0.0, run.age_seconds), 3))
            for run in runs
            if (report := _recorded_report(run))
        ]
        from_hub = []
        if (self._asks_hub_first or not any(run.is_running for run in runs)) and not self._is_neighbours():
            with suppress(CommandError if recorded else HubUnreachable):
                from_hub = self._hub.jobs()
        return list({entry.run_id: entry for entry in [*recorded, *from_hub]}.values())

    def _from_hub(self, job: str | None) -> FoundJob:
        if self._is_neighbours():
            raise CommandError(
                f"no job of yours was found, and another user listens at {self._hub.base}. "
                "Run this on rank 0's node while your job is running, or give the hub's URL."
            )
        return FoundJob(self._hub.report(job), self._hub)

    def _is_neighbours(self) -> bool:
        """Returns whether another user has the port that we would try unasked. It must not get our token."""
        return not self._url and bool(listener_uids(split_address(self._settings.listen)[1]) - {os.geteuid()})

    def _recent_runs(self, job: str | None) -> list[Run]:
        runs = self._runs(job, changed_since=time.time() - CHANGED_SECONDS)
        return [run for run in runs if run.is_running or run.age_seconds <= RECENT_SECONDS]

    def _runs(self, job: str | None, changed_since: float = 0.0) -> list[Run]:
        folder = self._settings.recording_dir
        return [run for run in runs_in(Path(folder), changed_since) if run.is_called(job)] if folder else []

    def _from_run(self, run: Run) -> FoundJob:
        """Returns the run's report from its hub if that can be reached, or else from its folder."""
        manifest = run.manifest
        is_private = manifest.url.startswith(("http://127.", "http://[::1]"))
        if run.has_hub and (manifest.host == socket.gethostname() or not is_private):
            with suppress(CommandError):
                token = self._settings.read_token if _may_get_token(run) else None
                hub = HubClient(manifest.url, token, TIMEOUT_SECONDS)
                return FoundJob(hub.report(manifest.run_id), hub)
        if (report := _recorded_report(run)) is None:
            raise CommandError(
                f"{run} has no report yet, and its hub on {manifest.host} does not answer. Try again."
            )
        report = replace(report, notes=(*report.notes, f"As of {report.generated_at}, from {run.folder}"))
        return FoundJob(report, has_no_hub=not run.has_hub or run.age_seconds > FRESH_SECONDS)


def _recorded_report(run: Run) -> Report | None:
    report = as_published(run)
    if report is not None and run.is_running and run.age_seconds > FRESH_SECONDS:
        return replace(report, state="unknown", summary=f"the hub is silent; last seen, {report.summary}")
    return report


def _may_get_token(run: Run) -> bool:
    """Returns whether this user's hub wrote the URL and still runs. A folder may be foreign, or a copy."""
    with suppress(OSError):
        folder, manifest = run.folder.stat(), (run.folder / MANIFEST).stat()
        is_private = folder.st_uid == manifest.st_uid == os.getuid() and not folder.st_mode & 0o077
        return is_private and run.is_locked is True
    return False
