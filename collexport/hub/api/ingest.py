"""Serves the routes for the nodes' agents, and for `collexport run`."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from urllib.parse import quote, unquote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.requests import ClientDisconnect

from collexport.hub.api import auth, sums, validation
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
    router.routes += sums.routes(jobs.own_shard.shard, token).routes

    async def ranks_only(request: Request) -> None:
        auth.check_rank(request, token)

    def answer(request: Request, body: bytes, connection: object, arrived_ns: int) -> tuple[Job, bytes]:
        label = unquote(request.headers.get(wire.LABEL_HEADER, ""))[: wire.MAX_TEXT_LENGTH] or None
        continues, taken = wire.CONTINUES_HEADER in request.headers, []
        for part in validation.split_parts(body, request.headers.get(wire.PARTS_HEADER)):
            message = validation.read_request(part)
            taken.append((message, job := jobs.receive(message, arrived_ns, connection, label, continues)))
            if tracked := job.ranks.get(message.batch.source.rank):
                tracked.agent = request.headers.get(wire.AGENT_HEADER, "")
        now_ns = time.monotonic_ns()
        return taken[0][1], wire.encode_replies([jobs.reply(job, message, now_ns) for message, job in taken])

    async def take(request: Request, connection: object) -> tuple[Job, bytes]:
        async with slots.body_of(request) as body:
            return await jobs.run(partial(answer, request, body, connection, time.monotonic_ns()))

    async def ingest(request: Request) -> Response:
        auth.check_rank(request, token)
        connection = request.scope["client"] if auth.is_direct(request) else None
        try:
            job, replies = await take(request, connection)
        except UnknownRank:
            return PlainTextResponse("this hub lacks the rank's earlier batches", wire.UNKNOWN_RANK_STATUS)
        except ClientDisconnect:
            return PlainTextResponse("the batch is cut off", 400)
        except Busy as refusal:
            jobs.executor.submit(jobs.note_busy, time.monotonic_ns())
            jobs.executor.submit(jobs.note_refused, connection, str(refusal))
            # Keeping the connection would mean reading the body, for which the hub has no time.
            return PlainTextResponse(str(refusal), refusal.status, {"Connection": "close"})
        except Refused as refusal:
            await jobs.run(partial(jobs.note_refused, connection, str(refusal)))
            raise

        headers = {wire.LABEL_HEADER: quote(job.label)} if jobs.is_shared else {}
        agent = request.headers.get(wire.AGENT_HEADER, "")
        if not (connection or job.is_leaving) and jobs.liveness.wants_new(agent, time.monotonic_ns()):
            headers[wire.LIVENESS_HEADER] = "1"
        return Response(replies, headers=headers, media_type="application/json")

    router.add_route(wire.INGEST_PATH, ingest, ["POST"])  # A plain route takes less CPU time.

    @router.post(wire.LIVENESS_PATH, dependencies=[Depends(ranks_only)])
    async def liveness(request: Request, rank: int, member: str) -> Response:
        if (job := jobs.with_member(rank, member)) and (tracked := job.ranks.get(rank)):
            note = partial(job.ranks.note_liveness, tracked.agent)
            await jobs.liveness.hold(
                request, lambda ns: jobs.executor.submit(note, ns), tracked.agent, job.interval_ns
            )
        return Response(status_code=204)

    @router.post(wire.SHARD_PATH, dependencies=[Depends(ranks_only)])
    async def shard(run: str, rank: int, problem: str = "") -> Response:
        """An agent asks again whenever its shard has failed it. `problem` says why it was out of reach."""
        if (job := next((job for job in jobs.all[:] if job.run_id == run), None)) is None:
            return PlainTextResponse("this hub does not know the run", wire.UNKNOWN_RANK_STATUS)
        assignment = job.assignment(rank)
        if assignment.url and problem.startswith(assignment.url):
            jobs.executor.submit(job.note_unreachable_shard, rank, problem)
        return JSONResponse(assignment)

    @router.post(wire.FOLLOW_PATH, dependencies=[Depends(ranks_only)])
    async def follow(member: str, logged: str = "") -> Response:
        """A client that knows rank 0's `member` id belongs to that job, and takes over its log."""
        await _until(lambda: jobs.with_member(0, member), FOLLOW_WAIT_SECONDS)
        if (job := jobs.with_member(0, member)) is None:
            return PlainTextResponse("this hub does not know the rank", 404)
        answer = await jobs.run(
            lambda: job.follow_response(logged, jobs.notifier.is_idle, time.monotonic_ns())
        )
        return JSONResponse(vars(answer))

    @router.post(wire.WATCH_PATH, dependencies=[Depends(ranks_only)])
    async def watch(rank: int, member: str, stop_on: str, waits: bool) -> Response:
        """With `waits`, the answer comes only when there is news, so that thousands of nodes can ask."""
        await _until(lambda: jobs.with_member(rank, member), FOLLOW_WAIT_SECONDS)
        if (job := jobs.with_member(rank, member)) is None:
            return PlainTextResponse("this hub does not know the rank", 404)
        deadline, kinds = time.monotonic() + wire.WATCH_SECONDS * waits, stop_on.split(",")
        while True:
            answer = await jobs.run(
                lambda: job.watch_response(kinds, jobs.notifier.is_idle, time.monotonic_ns())
            )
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
