"""Serves the hub's web page, and the extra data for `collexport status --watch`."""

import asyncio
import shlex
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from urllib.parse import urlencode

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import HTMLResponse, JSONResponse

from collexport.export import heat_map, job_list
from collexport.export.page import document
from collexport.export.text import duration
from collexport.hub.api.node_list import NodeList
from collexport.hub.jobs.job import Job
from collexport.hub.jobs.registry import Jobs
from collexport.reader_types import UnreadableInput
from collexport.recording.recorder import Archive
from collexport.recording.runs import Run
from collexport.report import moment_of

# A report is renewed four times a second, or in a very large job every few seconds.
STALLED_SECONDS = 30
TERMINAL_ROWS = 8
_HEADERS = {
    "Content-Security-Policy": document.policy(is_live=True),
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}


def routes(jobs: Jobs) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    node_list = NodeList(jobs.archive.root) if jobs.is_shared and jobs.archive else None

    @router.get("/")
    async def home(job: str | None = None, all: str | None = None) -> Response:
        """The page refreshes itself by requesting this route again."""
        found, missing = _find(jobs, job) if job else jobs.all[:], None
        if job and not found:
            run = await asyncio.to_thread(_recording_of, job, jobs.archive)  # The disk may be slow or dead.
            found, missing = _resumed(jobs, run), _not_found(job, run)
        if len(found) == 1 and all is None:
            (one,) = found
            address = _links(jobs).get(one.run_id) if jobs.is_shared else None
            shown, has_others = one.published, len(jobs.all) > 1 or node_list is not None
            draw = partial(document.job_page, shown.report, shown.history, _warning(one), has_others, address)
            return HTMLResponse(await asyncio.to_thread(draw), headers=_HEADERS)
        entries = [job_list.entry_of(each.report, each.silence_seconds) for each in found or jobs.all]
        nodes = node_list.latest() if node_list else ()
        page = document.overview_page(entries, _links(jobs), nodes, missing, "?all" if entries else None)
        return HTMLResponse(page, 404 if missing else 200, _HEADERS)

    @router.get("/page.json")
    async def watch_extras(job: str) -> Response:
        """Return what `status --watch` shows in addition to the report."""
        if len(found := jobs.find(job)) != 1:
            raise HTTPException(404, f"there is no job {job!r}")
        shown = found[0].published
        picture = await asyncio.to_thread(heat_map.heat_map, shown.report, shown.history, TERMINAL_ROWS)
        return JSONResponse({"heat": picture and asdict(picture), "warning": _warning(found[0])})

    return router


def _find(jobs: Jobs, name: str) -> list[Job]:
    """A job's first label leads to its latest attempt, even if other jobs have that label as their name."""
    return [job for job in jobs.all if job.first_label == name][-1:] or jobs.find(name)


def _links(jobs: Jobs) -> dict[str, str]:
    """Return the address of each run's page. That of an attempt which has a successor has its run id."""
    runs = jobs.all[:]
    labels = {job: label for label, job in {job.first_label: job for job in runs}.items()}
    return {job.run_id: f"?{urlencode({'job': labels.get(job, job.run_id)})}" for job in runs}


def _recording_of(name: str, archive: Archive | None) -> Run | None:
    """Return the newest run with this name, run id or label. The folders of older ones are not opened."""
    with suppress(OSError):
        for folder in sorted(archive.root.iterdir() if archive else (), reverse=True):
            with suppress(UnreadableInput):
                run = Run(folder)
                if run.is_called(name) or name == f"{run.manifest.job.name}-{run.manifest.run_id}":
                    return run if run.report else None  # That also reads the report off the hub's thread.
    return None


def _resumed(jobs: Jobs, run: Run | None) -> list[Job]:
    """Return the job that goes on with this run, which a restart of the hub has given a new id."""
    if run is None or run.has_ended:
        return []
    launch = run.manifest.job.name, run.manifest.job.launch
    return [job for job in jobs.all if (job.info.name, job.info.launch) == launch][-1:]


def _not_found(name: str, run: Run | None) -> str:
    if run is None:
        return f"This hub has no job {name!r}, or has forgotten it."
    command = f"collexport analyze {shlex.quote(str(run.folder))}"
    return (
        f"This hub no longer has the job {name!r}. For its report, run this on {run.manifest.host}: {command}"
    )


def _warning(job: Job) -> str | None:
    """Return a warning if the data is stale. Both ages are measured on the hub's own clocks."""
    if job_list.entry_of(job.report, job.silence_seconds).is_silent:
        return (
            f"Stale: the hub has not heard from this job for {duration(job.silence_seconds)}. "
            "Check whether it still runs, and whether its nodes can reach the hub."
        )
    if (seconds := time.time() - moment_of(job.report.generated_at).timestamp()) > STALLED_SECONDS:
        return f"Stale: the hub has not renewed this report for {duration(seconds)}."
    return None
