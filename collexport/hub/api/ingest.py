"""Serves the routes for the nodes' agents, and for `collexport run`."""

import asyncio
import time
from collections.abc import Callable
from urllib.parse import quote, unquote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.requests import ClientDisconnect

from collexport.hub.api import auth, validation
from collexport.hub.api.limits import BodySlots, Busy, Refused
from collexport.hub.jobs.job import Job
from collexport.hub.jobs.registry import Jobs, UnknownRank
from collexport.protocol import wire
from collexport.protocol.events import SECOND_NS

# `collexport run` may connect before the rank that it follows, and then waits this long for it.
FOLLOW_WAIT_SECONDS = 2.0
# A request that waits for news looks for it twice per batch, and at least this often.
MAX_WATCH_PAUSE_SECONDS = 2.0


def for_ranks(jobs: Jobs, token: str | None) -> APIRouter:
    router, slots = APIRouter(include_in_schema=False), BodySlots()

    async def ranks_only(request: Request) -> None:
        auth.check_rank(request, token)

    async def take(request: Request, connection: object) -> list[tuple[wire.Request, Job]]:
        length = request.headers.get("content-length", "")
        if not length.isdecimal():
            raise Refused(411, "a batch needs a Content-Length")
        label = unquote(request.headers.get(wire.LABEL_HEADER, ""))[: wire.MAX_TEXT_LENGTH] or None
        continues, taken = wire.CONTINUES_HEADER in request.headers, []
        async with slots.reserve(int(length)):
            # `request.body()` would keep the bytes in memory after the slot is released.
            body = b"".join([chunk async for chunk in request.stream()])
            now_ns = time.monotonic_ns()
            for part in validation.split_parts(body, request.headers.get(wire.PARTS_HEADER)):
                message = validation.read_request(part)
                taken.append((message, job := jobs.receive(message, now_ns, connection, label, continues)))
                job.ranks[message.batch.source.rank].agent = request.headers.get(wire.AGENT_HEADER, "")
        return taken

    async def ingest(request: Request) -> Response:
        auth.check_rank(request, token)
        connection = request.scope["client"] if auth.is_direct(request) else None
        try:
            taken = await take(request, connection)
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

        now_ns, job = time.monotonic_ns(), taken[0][1]
        headers = {wire.LABEL_HEADER: quote(job.label)} if jobs.is_shared else {}
        agent = request.headers.get(wire.AGENT_HEADER, "")
        if not (connection or job.is_leaving) and jobs.liveness.wants_new(agent, now_ns):
            headers[wire.LIVENESS_HEADER] = "1"
        replies = wire.encode_replies([jobs.reply(job, message, now_ns) for message, job in taken])
        return Response(replies, headers=headers, media_type="application/json")

    router.add_route(wire.INGEST_PATH, ingest, ["POST"])  # A plain route takes less CPU time.

    @router.post(wire.LIVENESS_PATH, dependencies=[Depends(ranks_only)])
    async def liveness(request: Request, rank: int, member: str) -> Response:
        if job := jobs.with_member(rank, member):
            await jobs.liveness.hold(request, job.ranks, job.ranks[rank].agent, job.interval_ns)
        return Response(status_code=204)

    @router.post(wire.FOLLOW_PATH, dependencies=[Depends(ranks_only)])
    async def follow(member: str, logged: str = "") -> Response:
        """A client that knows rank 0's `member` id belongs to that job, and takes over its log."""
        await _until(lambda: jobs.with_member(0, member), FOLLOW_WAIT_SECONDS)
        if (job := jobs.with_member(0, member)) is None:
            return PlainTextResponse("this hub does not know the rank", 404)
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
