"""Serves the hub's web page, and the extra data for `collexport status --watch`."""

import time
from dataclasses import asdict

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import HTMLResponse, JSONResponse

from collexport.export import heat_map, job_list
from collexport.export.page import document
from collexport.export.text import duration
from collexport.hub.jobs.job import Job
from collexport.hub.jobs.registry import Jobs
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

    @router.get("/")
    async def home(job: str | None = None) -> Response:
        """The page refreshes itself by requesting this route again."""
        found = jobs.find(job) if job else jobs.all
        if len(found) == 1:
            (one,) = found
            page = document.job_page(one.report, one.snapshot.lost_time, _warning(one), len(jobs.all) > 1)
            return HTMLResponse(page, headers=_HEADERS)
        missing = f"This hub has no job {job!r}, or has forgotten it." if job and not found else None
        entries = [job_list.entry_of(each.report, each.silence_seconds) for each in found or jobs.all]
        return HTMLResponse(document.overview_page(entries, missing), 404 if missing else 200, _HEADERS)

    @router.get("/page.json")
    async def watch_extras(job: str) -> Response:
        """Return what `status --watch` shows in addition to the report."""
        if len(found := jobs.find(job)) != 1:
            raise HTTPException(404, f"there is no job {job!r}")
        picture = heat_map.heat_map(found[0].report, found[0].snapshot.lost_time, TERMINAL_ROWS)
        return JSONResponse({"heat": picture and asdict(picture), "warning": _warning(found[0])})

    return router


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
