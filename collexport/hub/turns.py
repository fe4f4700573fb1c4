"""Bounds the bodies that are in memory at once. The others wait, unread, in the kernel's buffers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from collexport.hub import limits
from collexport.hub.limits import Refused


class Busy(Refused):
    def __init__(self) -> None:
        super().__init__(
            503, "this hub has more batches than it can read. Give it a free core, or fewer jobs."
        )


class Turns:
    def __init__(self) -> None:
        self._free = {size: asyncio.Semaphore(count) for size, count in limits.BODIES_AT_ONCE.items()}

    @asynccontextmanager
    async def for_body(self, length: int) -> AsyncIterator[None]:
        limits.BODY_BYTES.check(length)
        free = next(free for size, free in self._free.items() if length <= size)
        try:
            # A time limit costs a task, so only those that have to wait get one.
            await asyncio.wait_for(free.acquire(), limits.TURN_SECONDS if free.locked() else None)
        except asyncio.TimeoutError:
            raise Busy from None
        try:
            yield
        finally:
            free.release()
