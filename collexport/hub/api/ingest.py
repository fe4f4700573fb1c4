"""Serves the routes for ranks, and for the `collexport run` that follows their log."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote, unquote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.requests import ClientDisconnect

from collexport.hub.api import auth, validation
from collexport.hub.api.limits import BodySlots, Busy, Refused
from collexport.hub.jobs.job import Job
from collexport.hub.jobs.registry import Jobs, UnknownRank
from collexport.protocol import wire
from collexport.protocol.endings import EXIT_PATH
from collexport.protocol.events import SECOND_NS

# A failing rank waits this long for the verdict, so that the job's log and the webhook get it.
VERDICT_WAIT_SECONDS = 1.1
# `collexport run` may connect before the rank that it follows, and then waits this long for it.
FOLLOW_WAIT_SECONDS = 2.0
# A request that waits for news looks for it twice per batch, and at least this often.
MAX_WATCH_PAUSE_SECONDS = 2.0


def for_ranks(jobs: Jobs, token: str | None) -> APIRouter:
    router, slots = APIRouter(include_in_schema=False), BodySlots()

    async def ranks_only(request: Request) -> None:
        auth.check_rank(request, token)

    async def take(request: Request, connection: object) -> tuple[wire.Request, Job]:
        length = request.headers.get("content-length", "")
        if not length.isdecimal():
            raise Refused(411, "a batch needs a Content-Length")
        label = unquote(request.headers.get(wire.LABEL_HEADER, ""))[: wire.MAX_TEXT_LENGTH] or None
        async with slots.reserve(int(length)):
            # `request.body()` would keep the bytes in memory after the slot is released.
            message = validation.read_request(b"".join([chunk async for chunk in request.stream()]))
            continues = wire.CONTINUES_HEADER in request.headers
            return message, jobs.receive(message, time.monotonic_ns(), connection, label, continues)

    async def ingest(request: Request) -> Response:
        auth.check_rank(request, token)
        connection = request.scope["client"] if auth.is_direct(request) else None
        try:
            message, job = await take(request, connection)
        except UnknownRank:
            return PlainTextResponse("this hub lacks the rank's earlier batches", wire.UNKNOWN_RANK_STATUS)
        except ClientDisconnect:
            return PlainTextResponse("the batch is cut off", 400)
        except Busy as refusal:
            jobs.note_busy(time.monotonic_ns())
            jobs.note_refused(connection, str(refusal))
            # Keeping the connection would mean reading the body, for which the hub has no time.
            return PlainTextResponse(str(refusal), refusal.status, {"Connection": "close"})
        except Refused as refusal:
            jobs.note_refused(connection, str(refusal))
            raise
        job.ranks[message.batch.source.rank].client = request.scope["client"]
        farewell = message.batch.farewell
        if farewell and farewell.outcome == "failed":
            await _until(lambda: job.has_ended and jobs.notifier.is_idle, VERDICT_WAIT_SECONDS)

        now_ns = time.monotonic_ns()
        headers = {wire.LABEL_HEADER: quote(job.label)} if jobs.is_shared else {}
        if not (connection or farewell) and jobs.liveness.wants_new(message.batch.source.member, now_ns):
            headers[wire.LIVENESS_HEADER] = "1"
        reply = job.reply(message, now_ns, request.headers.get(wire.RANKS_HEADER, ""))
        return JSONResponse(vars(reply), headers=headers)

    router.add_route(wire.INGEST_PATH, ingest, ["POST"])  # A plain route takes less CPU time.

    @router.post(wire.LIVENESS_PATH, dependencies=[Depends(ranks_only)])
    async def liveness(request: Request, rank: int, member: str) -> Response:
        if job := jobs.with_member(rank, member):
            await jobs.liveness.hold(request, job.ranks[rank], job.interval_ns)
        return Response(status_code=204)

    @router.post(EXIT_PATH, dependencies=[Depends(ranks_only)])
    async def exit_code(request: Request, rank: int, member: str) -> Response:
        if request.headers.get("content-length") != "1":
            raise Refused(400, "an exit code is one byte")
        with suppress(ClientDisconnect):
            (code,) = await request.body()
            await _until(lambda: jobs.with_member(rank, member), FOLLOW_WAIT_SECONDS)
            if job := jobs.with_member(rank, member):
                job.note_exit_code(rank, code, time.monotonic_ns())
        return Response(status_code=204)

    @router.post(wire.FOLLOW_PATH, dependencies=[Depends(ranks_only)])
    async def follow(member: str, logged: str = "", is_stopping: bool = False) -> Response:
        """A client that knows rank 0's `member` id belongs to that job, and takes over its log."""
        await _until(lambda: jobs.with_member(0, member), FOLLOW_WAIT_SECONDS)
        if (job := jobs.with_member(0, member)) is None:
            return PlainTextResponse("this hub does not know the rank", 404)
        for tracked in job.ranks.values() if is_stopping else ():  # A proxy drops the ranks' own notices.
            tracked.has_sigterm_notice |= not tracked.has_left
        return JSONResponse(vars(job.follow_response(logged, jobs.notifier.is_idle, time.monotonic_ns())))

    @router.post(wire.WATCH_PATH, dependencies=[Depends(ranks_only)])
    async def watch(rank: int, member: str, stop_on: str, waits: bool) -> Response:
        """With `waits`, the answer comes only when there is news, so that thousands of nodes can ask."""
        await _until(lambda: jobs.with_member(rank, member), FOLLOW_WAIT_SECONDS)
        if (job := jobs.with_member(rank, member)) is None:
            return PlainTextResponse("this hub does not know the rank", 404)
        deadline = time.monotonic() + wire.WATCH_SECONDS * waits
        while True:
            answer = job.watch_response(stop_on.split(","), jobs.notifier.is_idle, time.monotonic_ns())
            if answer.stop_reason or job.has_ended or time.monotonic() >= deadline:
                return JSONResponse(vars(answer))
            await asyncio.sleep(min(MAX_WATCH_PAUSE_SECONDS, job.interval_ns / SECOND_NS / 2))

    @router.post("/ingest/v{protocol:int}{rest:path}", dependencies=[Depends(ranks_only)])
    async def other_protocol(request: Request, protocol: int) -> Response:
        if protocol == wire.PROTOCOL:
            return Response(status_code=404)
        version = request.headers.get(wire.VERSION_HEADER, wire.FIRST_VERSION)
        return PlainTextResponse(wire.mismatch_message(version, wire.VERSION), wire.MISMATCH_STATUS)

    return router


async def _until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
