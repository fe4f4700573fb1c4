"""Runs the routes and the analysis on one event loop."""

import asyncio
import socket
import time
from collections.abc import Callable, Mapping

import uvicorn
from fastapi import FastAPI
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from collexport.hub.jobs import Jobs

TICK_SECONDS = 0.25
# A closed connection means that its rank has gone, so we do not close that of a rank that is only silent.
KEEP_ALIVE_SECONDS = 86400


def run(
    jobs: Jobs,
    apps: Mapping[socket.socket, FastAPI],
    is_over: Callable[[], bool] = lambda: False,
    on_start: Callable[[], None] = lambda: None,
) -> None:
    """Serve each application on its socket, until a signal comes or `is_over` says so."""
    by_port = {listener.getsockname()[1]: app for listener, app in apps.items()}

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await by_port[scope["server"][1]](scope, receive, send)

    class Protocol(H11Protocol):
        def connection_lost(self, exc: Exception | None) -> None:
            jobs.note_closed(self.client, time.monotonic_ns())
            super().connection_lost(exc)

    config = uvicorn.Config(
        dispatch,
        interface="asgi3",
        http=Protocol,
        proxy_headers=False,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)

    async def main() -> None:
        on_start()
        serving = asyncio.create_task(server.serve(list(apps)))
        while not serving.done():
            await asyncio.wait([serving], timeout=TICK_SECONDS)
            jobs.tick(time.monotonic_ns())
            server.should_exit |= is_over()
        await serving

    try:
        asyncio.run(main())
    finally:
        jobs.close()
