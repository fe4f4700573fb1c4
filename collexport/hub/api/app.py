"""Builds the application and its routes for readers. Those take what the jobs have published."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib import resources
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from collexport.analysis.timeline.view import NoTimeline
from collexport.export import metrics, perfetto
from collexport.export.job_list import Entry, entry_of
from collexport.hub.api import auth, page
from collexport.hub.api.ingest import for_ranks as for_ranks
from collexport.hub.api.limits import Refused
from collexport.hub.jobs.job import Job
from collexport.hub.jobs.registry import Jobs
from collexport.report import SCHEMA_VERSION, Report, timestamp

_NOT_ONE_JOB: dict[int | str, dict[str, Any]] = {
    404: {"description": "No job matches."},
    409: {"description": "Several jobs match."},
}


@dataclass(frozen=True)
class JobList:
    jobs: list[Entry]


class _Application(FastAPI):
    """Calls the agents' plain routes directly, since the middleware would add half to their cost."""

    def __init__(self, routers: Sequence[APIRouter]) -> None:
        # FastAPI's documentation pages would load scripts from elsewhere, so only the schema is served.
        super().__init__(title="collexport", version=str(SCHEMA_VERSION), openapi_url=None)
        self.exception_handler(Refused)(_refuse)
        for router in routers:
            self.include_router(router)
        routes = (route for router in routers for route in router.routes)
        self._plain = {route.path: route.endpoint for route in routes if type(route) is Route}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or (endpoint := self._plain.get(scope["path"])) is None:
            await super().__call__(scope, receive, send)
            return
        try:
            response = await endpoint(request := Request(scope, receive))
        except Refused as refusal:
            response = await _refuse(request, refusal)
        await response(scope, receive, send)


async def _refuse(request: Request, refusal: Refused) -> Response:
    return PlainTextResponse(str(refusal), refusal.status, refusal.headers)


def application(*routers: APIRouter) -> FastAPI:
    return _Application(routers)


def for_readers(
    jobs: Jobs,
    token: str | None = None,
    is_on_loopback: bool = True,
    owner_uid: int | None = None,
    has_target_file: bool = False,
) -> APIRouter:
    """`owner_uid` is the user of a job's own hub. The metrics have no stacks, so all users may read them."""
    router = APIRouter(dependencies=[Depends(auth.readers_only(token, is_on_loopback, owner_uid))])
    router.include_router(page.routes(jobs))

    @router.get("/status", response_model=Report, responses=_NOT_ONE_JOB)
    async def status(job: str | None = None) -> Response:
        """The latest report. On a hub with several jobs, `job` is the name or the run id of one."""
        if job is None and not jobs.find(job):
            blank = Report(
                generated_at=timestamp(datetime.now()), state="starting", summary="no rank has reported yet"
            )
            return JSONResponse(blank.to_dict())
        return Response(_one_job(jobs, job).published.status(), media_type="application/json")

    @router.get("/trace", responses=_NOT_ONE_JOB)
    async def trace(job: str | None = None, step: int | None = None) -> Response:
        """A timeline for Perfetto, in the Chrome trace format, around the costliest step or a recent one."""
        shown = _one_job(jobs, job).published
        try:
            pieces = perfetto.pieces(shown.timeline.excerpt(step), shown.report)
        except NoTimeline as error:
            remedy = "Try again later" if step is None else "Give another step, or use `analyze --trace`"
            raise HTTPException(404, f"{error}. {remedy}.") from None
        headers = {"Content-Disposition": f'attachment; filename="collexport-{shown.report.run_id}.json"'}
        return StreamingResponse(_in_turns(pieces), media_type="application/json", headers=headers)

    @router.get("/jobs")
    async def listing() -> JobList:
        """Every run that the hub holds, the oldest first."""
        return JobList([entry_of(job.report, job.silence_seconds) for job in jobs.all[:]])

    @router.get("/openapi.json", include_in_schema=False)
    async def schema(request: Request) -> Response:
        return JSONResponse(request.app.openapi())

    for_all, scraping = APIRouter(), asyncio.Lock()
    # Anybody can add a target file, and would get the token if Prometheus sent one to such targets.
    scrapers_only = auth.readers_only(None if has_target_file else token, is_on_loopback)

    @for_all.get("/metrics", response_class=PlainTextResponse, dependencies=[Depends(scrapers_only)])
    async def scrape(request: Request) -> Response:
        """Prometheus metrics, in the classic text format."""
        if "x-prometheus-scrape-timeout-seconds" in request.headers:
            jobs.scraped_ns = time.monotonic_ns()
        async with scraping:  # A scrape updates which ranks have series of their own.
            body = await asyncio.to_thread(metrics.render, jobs.views())
        return Response(body, media_type=metrics.CONTENT_TYPE)

    @for_all.get("/runbooks", response_class=HTMLResponse)
    async def runbooks() -> Response:
        """What to do about each alert."""
        return HTMLResponse((resources.files("collexport.export") / "runbooks.html").read_bytes())

    @for_all.get("/healthz")
    async def healthz() -> dict[str, str]:
        """Whether the hub is up. It says nothing about the job."""
        return {"status": "ok"}

    for_all.include_router(router)
    return for_all


def _one_job(jobs: Jobs, name: str | None) -> Job:
    if len(found := jobs.find(name)) == 1:
        return found[0]
    if name is None and not found:
        raise HTTPException(404, "no rank has reported yet. Try again later.")
    choices = ", ".join(f"{j.info.name} (run {j.run_id})" for j in found or jobs.all) or "none"
    problem = "several jobs match" if found else f"there is no job {name!r}"
    raise HTTPException(409 if found else 404, f"{problem}. Choose one by its name or run id: {choices}")


async def _in_turns(pieces: Iterable[str]) -> AsyncIterator[str]:
    """Lets the hub take batches between two pieces. Sending one does not wait if the reader is fast."""
    for piece in pieces:
        yield piece
        await asyncio.sleep(0)
