"""Runs the routes and the analysis on one event loop."""

import asyncio
import socket
import time
from collections.abc import Callable, Mapping

import uvicorn
from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from collexport.hub.jobs import Jobs

TICK_SECONDS = 0.25
KEEP_ALIVE_SECONDS = 75


def run(
    jobs: Jobs, apps: Mapping[socket.socket, FastAPI], is_over: Callable[[], bool] = lambda: False
) -> None:
    """Serve each application on its socket, until a signal comes or `is_over` says so."""
    by_port = {listener.getsockname()[1]: app for listener, app in apps.items()}

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await by_port[scope["server"][1]](scope, receive, send)

    config = uvicorn.Config(
        dispatch,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)

    async def main() -> None:
        serving = asyncio.create_task(server.serve(list(apps)))
        while not serving.done():
            await asyncio.wait([serving], timeout=TICK_SECONDS)
            jobs.tick(time.monotonic_ns())
            server.should_exit |= is_over()
        await serving

    try:
        asyncio.run(main())
    finally:
        jobs.tracing.flush()
