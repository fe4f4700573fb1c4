"""A request that a rank behind a proxy leaves open, so that the hub sees when the rank dies.

A proxy opens, pools and closes its connections as it likes, so the end of one that has carried batches
means nothing. But it breaks off a request in progress only if its client has gone.
"""

import asyncio
import time
from dataclasses import dataclass, field

from fastapi import Request

from collexport.hub.jobs.ranks import Member
from collexport.protocol.events import SECOND_NS

# Proxies give up on an answer after 15 s or more. So a lifeline is let go with the first batch after
# RENEW_NS, when its rank is there to open the next at once, and that of a silent rank a little later.
RENEW_NS = 5 * SECOND_NS
OVERDUE_SECONDS = 2.0


@dataclass
class _Lifeline:
    since_ns: int
    released: asyncio.Event = field(default_factory=asyncio.Event)


class Lifelines:
    def __init__(self) -> None:
        self._open: dict[str, _Lifeline] = {}  # by member

    async def hold(self, request: Request, member: Member, interval_ns: int) -> None:
        name = member.source.member
        self._release(name)
        line = self._open[name] = _Lifeline(time.monotonic_ns())
        member.closed_ns = None

        async def until_broken() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            if not line.released.is_set():
                member.closed_ns = time.monotonic_ns()
                line.released.set()

        watching = asyncio.create_task(until_broken())
        seconds = (RENEW_NS + interval_ns) / SECOND_NS + OVERDUE_SECONDS
        overdue = asyncio.get_running_loop().call_later(seconds, line.released.set)
        try:
            await line.released.wait()
        finally:
            watching.cancel()
            overdue.cancel()
            if self._open.get(name) is line:
                del self._open[name]

    def wants_new(self, name: str, now_ns: int) -> bool:
        if name in self._open and now_ns - self._open[name].since_ns >= RENEW_NS:
            self._release(name)
        return name not in self._open

    def release_all(self) -> None:
        for name in list(self._open):
            self._release(name)

    def _release(self, name: str) -> None:
        if line := self._open.pop(name, None):
            line.released.set()
