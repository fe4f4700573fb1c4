"""Runs the routes and the analysis on one event loop."""

import asyncio
import gc
import resource
import socket
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn
from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from collexport.hub.api.http_protocol import Connection
from collexport.hub.jobs.registry import Jobs
from collexport.protocol.wire import VERSION, VERSION_HEADER

TICK_SECONDS = 0.25
# A closed connection means that its node has gone, so the hub never closes that of a silent one.
KEEP_ALIVE_SECONDS = 86400
# A full collection takes half a second with thousands of ranks, and by default would come every three.
GC_THRESHOLD, GC_THRESHOLD_PER_RANK = 700, 3


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise them again, and so end the process before the jobs are closed."""
        yield


def run(
    jobs: Jobs,
    apps: Mapping[socket.socket, FastAPI],
    is_over: Callable[[], bool],
    agent: Callable[[], Coroutine[None, None, None]] | None = None,
) -> None:
    """Serve each application on its socket until `is_over` returns True. The caller handles signals.

    A socket that is added to `apps` later must have the port of an earlier one.
    """
    with suppress(OSError, ValueError):  # Each rank takes a descriptor or two, and 1024 is a common limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    by_port = {listener.getsockname()[1]: app for listener, app in apps.items()}

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await by_port[scope["server"][1]](scope, receive, send)

    def on_closed(client: object) -> None:
        if not servers[0].should_exit:
            jobs.note_closed(client, time.monotonic_ns())

    config = uvicorn.Config(
        dispatch,
        interface="asgi3",
        http=partial(Connection, on_closed=on_closed),  # type: ignore[arg-type]
        proxy_headers=False,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        headers=[(VERSION_HEADER, VERSION)],
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    servers: list[_Server] = []

    async def main() -> None:
        beside = asyncio.create_task(agent()) if agent else None
        tasks: list[asyncio.Task[None]] = []
        served: set[socket.socket] = set()
        while not (tasks and (tasks[0].done() or is_over())):
            if new := [listener for listener in apps if listener not in served]:
                served.update(new)
                servers.append(_Server(config))
                tasks.append(asyncio.create_task(servers[-1].serve(new)))
            await asyncio.wait(tasks[:1], timeout=TICK_SECONDS)
            if beside and beside.done():  # Without it the hub is of no use, and rank 0 starts another.
                beside.result()
            jobs.tick(time.monotonic_ns())
            gc.set_threshold(GC_THRESHOLD + GC_THRESHOLD_PER_RANK * sum(len(job.ranks) for job in jobs.all))
        for server in servers:
            server.should_exit = True
        jobs.liveness.release_all()
        await asyncio.gather(*tasks)

    try:
        asyncio.run(main())
    finally:
        jobs.close()
