"""Runs the routes on an event loop, and has the analysis tick on its own thread."""

import asyncio
import gc
import resource
import socket
import sys
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn
from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from collexport.hub.api.http_protocol import Connection
from collexport.hub.jobs.registry import Jobs
from collexport.hub.process.gc_schedule import GcSchedule
from collexport.protocol.wire import VERSION, VERSION_HEADER

TICK_SECONDS = 0.25
# A closed connection means that its node has gone, so the hub never closes that of a silent one.
KEEP_ALIVE_SECONDS = 86400
# A shard makes few cycles, and a collection would visit the objects of all its connections.
SHARD_GC_THRESHOLD = 50_000
# A request needs the GIL several times, and the analysis would keep it for 5 ms each time.
SWITCH_SECONDS = 0.0005


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise them again, and so end the process before the jobs are closed."""
        yield


class _Servers:
    """Serves each application on its socket, also those that are added to `apps` later."""

    def __init__(self, apps: Mapping[socket.socket, FastAPI], on_closed: Callable[[object], None]) -> None:
        with suppress(OSError, ValueError):  # Each node takes a few descriptors, and 1024 is a common limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        sys.setswitchinterval(SWITCH_SECONDS)
        by_port = {listener.getsockname()[1]: app for listener, app in apps.items()}

        async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
            await by_port[scope["server"][1]](scope, receive, send)

        def note_closed(client: object) -> None:
            if not self._servers[0].should_exit:
                on_closed(client)

        self._config = uvicorn.Config(
            dispatch,
            interface="asgi3",
            http=partial(Connection, on_closed=note_closed),  # type: ignore[arg-type]
            proxy_headers=False,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            headers=[(VERSION_HEADER, VERSION)],
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        self._apps = apps
        self._served: set[socket.socket] = set()
        self._servers: list[_Server] = []
        self._tasks: list[asyncio.Task[None]] = []

    async def serve_for(self, seconds: float | None) -> bool:
        """Returns whether the first server still runs."""
        if new := [listener for listener in self._apps if listener not in self._served]:
            self._served.update(new)
            self._servers.append(_Server(self._config))
            self._tasks.append(asyncio.create_task(self._servers[-1].serve(new)))
        await asyncio.wait(self._tasks[:1], timeout=seconds)
        return not self._tasks[0].done()

    async def stop(self) -> None:
        for server in self._servers:
            server.should_exit = True
        await asyncio.gather(*self._tasks)


def run(
    jobs: Jobs,
    apps: Mapping[socket.socket, FastAPI],
    is_over: Callable[[], bool],
    agent: Callable[[], Coroutine[None, None, None]] | None = None,
) -> None:
    """Serve each application on its socket until `is_over` returns True. The caller handles signals.

    A socket that is added to `apps` later must have the port of an earlier one.
    """
    collections = GcSchedule()

    def on_closed(client: object) -> None:
        jobs.executor.submit(jobs.note_closed, client, time.monotonic_ns())

    def tick(now_ns: int) -> bool:
        jobs.tick(now_ns)
        collections.tick(sum(len(job.ranks.members) for job in jobs.all), now_ns)
        return is_over()

    async def main() -> None:
        servers, beside = _Servers(apps, on_closed), asyncio.create_task(agent()) if agent else None
        while await servers.serve_for(TICK_SECONDS):
            if beside and beside.done():  # Without it the hub is of no use, and rank 0 starts another.
                beside.result()
            if await jobs.run(partial(tick, time.monotonic_ns())):
                break
        jobs.liveness.release_all()
        await servers.stop()

    try:
        asyncio.run(main())
    finally:
        jobs.executor.submit(jobs.close).result()


def serve_forever(apps: Mapping[socket.socket, FastAPI]) -> None:
    """Serve a shard, whose process ends when Ray ends it."""

    async def main() -> None:
        await _Servers(apps, lambda client: None).serve_for(None)

    gc.freeze()
    gc.set_threshold(SHARD_GC_THRESHOLD)
    asyncio.SelectorEventLoop().run_until_complete(main())  # Ray may have made another kind the default.
