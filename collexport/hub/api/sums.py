"""Serves a shard's routes, on which the agents post their sums and wait for the hub's orders."""

import asyncio
import time
from functools import partial

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from collexport.hub.api import auth, validation
from collexport.hub.api.limits import BodySlots, Refused
from collexport.hub.api.liveness import until_broken
from collexport.hub.shards.shard import Shard
from collexport.protocol import wire


def routes(shard: Shard, token: str | None) -> APIRouter:
    router, slots = APIRouter(include_in_schema=False), BodySlots()

    async def take(request: Request) -> Response:
        auth.check_rank(request, token)
        try:
            async with slots.body_of(request) as body:
                sums = validation.read_sums(body)
        except ClientDisconnect:
            raise Refused(400, "the sums are cut off") from None
        return Response(shard.take(sums, time.monotonic_ns()).encode(), media_type="application/octet-stream")

    async def wait_for_orders(request: Request) -> Response:
        """Answers 200 when there are orders, and 204 after a while. A request that breaks off is a sign."""
        auth.check_rank(request, token)
        run_id, agent = request.query_params.get("run", ""), request.query_params.get("agent", "")
        loop, closed = asyncio.get_running_loop(), None
        has_orders: asyncio.Future[None] = loop.create_future()
        alert = partial(loop.call_soon_threadsafe, _resolve, has_orders)
        shard.listen(run_id, agent, alert, time.monotonic_ns())
        broken = asyncio.create_task(until_broken(request))
        try:
            either = [has_orders, broken]
            await asyncio.wait(either, timeout=wire.WATCH_SECONDS, return_when="FIRST_COMPLETED")
            closed = (time.monotonic_ns(), auth.is_direct(request)) if broken.done() else None
        finally:
            broken.cancel()
            shard.stop_listening(run_id, agent, alert, closed)
        return Response(status_code=200 if has_orders.done() else 204)

    router.add_route(wire.SUMS_PATH, take, ["POST"])
    router.add_route(wire.ORDERS_PATH, wait_for_orders, ["POST"])
    return router


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
