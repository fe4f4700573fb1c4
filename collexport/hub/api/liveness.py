"""Detects the death of a node behind a proxy, through a request that its agent leaves open.

A proxy opens, pools and closes its connections as it likes, so the end of one that has carried batches means
nothing. But it breaks off a request in progress only if its client has gone.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from fastapi import Request

from collexport.protocol.events import SECOND_NS

# Proxies time out after 15 s or more. So a request is answered at the first batch after RENEW_NS, when its
# agent is awake to open the next at once. That of a silent agent is answered OVERDUE_SECONDS later.
RENEW_NS = 5 * SECOND_NS
OVERDUE_SECONDS = 2.0


async def until_broken(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


@dataclass
class _OpenRequest:
    since_ns: int
    released: asyncio.Event = field(default_factory=asyncio.Event)


class LivenessRequests:
    def __init__(self) -> None:
        self._open: dict[str, _OpenRequest] = {}  # by the agent's id

    async def hold(
        self, request: Request, note: Callable[[int | None], object], name: str, interval_ns: int
    ) -> None:
        """`note` gets None now, and later the time at which the request breaks off, if it does."""
        self._release(name)
        held = self._open[name] = _OpenRequest(time.monotonic_ns())
        note(None)

        async def watch() -> None:
            await until_broken(request)
            if not held.released.is_set():
                note(time.monotonic_ns())
                held.released.set()

        watching = asyncio.create_task(watch())
        seconds = (RENEW_NS + interval_ns) / SECOND_NS + OVERDUE_SECONDS
        overdue = asyncio.get_running_loop().call_later(seconds, held.released.set)
        try:
            await held.released.wait()
        finally:
            watching.cancel()
            overdue.cancel()
            if self._open.get(name) is held:
                del self._open[name]

    def wants_new(self, name: str, now_ns: int) -> bool:
        if name in self._open and now_ns - self._open[name].since_ns >= RENEW_NS:
            self._release(name)
        return name not in self._open

    def release_all(self) -> None:
        for name in list(self._open):
            self._release(name)

    def _release(self, name: str) -> None:
        if held := self._open.pop(name, None):
            held.released.set()
