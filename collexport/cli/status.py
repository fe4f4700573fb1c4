"""Show the live report. Exits with 0 if there is no finding, 1 if there is one, 2 if it cannot tell."""

import argparse
import http.client
import json
import os
import socket
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlencode

from collexport.cli import verdict
from collexport.cli.outcome import CommandError, settings
from collexport.recording.replay import as_published
from collexport.recording.runs import FRESH_SECONDS, Run, runs_in
from collexport.report import Report, parse_report
from collexport.settings import PREFIX, Settings

TIMEOUT_SECONDS = 10.0
# A hub that we only know from a run's folder may be behind a firewall, and its report is there anyway.
TRY_SECONDS = 2.0
# For this long after its end, a run is still what somebody who asks for the status means.
RECENT_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url",
        nargs="?",
        metavar="URL",
        help="the hub (default: COLLEXPORT_HUB, else that of your running job)",
    )
    verdict.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    chosen = settings()
    hub = arguments.url or chosen.hub
    return verdict.show(fetch(hub, arguments.job) if hub else _find(chosen, arguments.job), arguments)


def _find(chosen: Settings, job: str | None) -> Report:
    if os.environ.get(f"{PREFIX}LISTEN"):
        with suppress(CommandError):
            return fetch(chosen.listen, job)
    runs = (
        [run for run in runs_in(Path(chosen.recording_dir)) if run.is_called(job)]
        if chosen.recording_dir
        else []
    )
    running = [run for run in runs if run.is_running]
    if len(running) > 1:
        raise CommandError(
            f"several jobs are running. Choose one with --job: {', '.join(map(str, running))}."
        )
    if running:
        return _ask(running[0])
    try:
        return fetch(chosen.listen, job)
    except CommandError:
        if not runs:
            raise
    if job is None and runs[-1].age_seconds > RECENT_SECONDS:
        raise CommandError(f"no job is running. `collexport analyze` shows the last one, {runs[-1]}.")
    return _ask(runs[-1])


def _ask(run: Run) -> Report:
    """From its hub if that can be reached, else from its folder."""
    manifest = run.manifest
    is_private = manifest.url.startswith(("http://127.", "http://[::1]"))
    if run.has_hub and (manifest.host == socket.gethostname() or not is_private):
        with suppress(CommandError):
            return fetch(manifest.url, manifest.run_id, TRY_SECONDS)
    if (report := as_published(run)) is None:
        raise CommandError(
            f"{run} has no report yet, and its hub on {manifest.host} does not answer. Try again."
        )
    if run.is_running and run.age_seconds > FRESH_SECONDS:
        report = replace(report, state="unknown", summary=f"the hub is silent; last seen, {report.summary}")
    return replace(report, notes=(*report.notes, f"As of {report.generated_at}, from {run.folder}"))


def fetch(hub: str, job: str | None = None, seconds: float = TIMEOUT_SECONDS) -> Report:
    base = (hub if "://" in hub else f"http://{hub}").rstrip("/").removesuffix("/status")
    if not base.startswith(("http://", "https://")):
        raise CommandError(f"{hub!r} is no hub's URL. It must start with http:// or https://.")
    url = f"{base}/status" + (f"?{urlencode({'job': job})}" if job else "")
    # Proxy variables are meant for the way out of a cluster, and a hub is inside.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    foreign = CommandError(f"what answers at {base} is no collexport hub. The job's log has the hub's URL.")
    try:
        try:
            with opener.open(url, timeout=seconds) as response:
                return parse_report(json.load(response))
        except urllib.error.HTTPError as error:
            if error.code == 409 or (error.code == 404 and job):
                raise CommandError(f"{json.load(error)['detail']} (with --job).") from None
            raise foreign from None
    except (OSError, http.client.InvalidURL) as error:
        raise CommandError(
            f"no hub answers at {base} ({getattr(error, 'reason', error)}). Run this on rank 0's node while "
            "a job with collexport.enable() is running, or give the hub's URL."
        ) from None
    except (http.client.HTTPException, LookupError, TypeError, ValueError):
        raise foreign from None
