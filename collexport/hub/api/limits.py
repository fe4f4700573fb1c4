"""Declares the limits on what a hub accepts. Each is above what a real job needs, and the docs list them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from starlette.requests import Request


class Refused(Exception):
    """The hub rejects a request. The message gives the reason, within the 200 bytes that a rank logs."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


class Limit(NamedTuple):
    most: int
    what: str
    status: int
    remedy: str

    def refusal(self) -> Refused:
        return Refused(self.status, f"this hub takes at most {self.most:,} {self.what}. {self.remedy}")

    def check(self, amount: int) -> None:
        if amount > self.most:
            raise self.refusal()


_SMALLER = "Lower COLLEXPORT_QUEUE_SIZE."
_BUSY = "this hub has more batches than it can read. Give it a free core, or fewer jobs."

HTTP_HEADER_BYTES = Limit(64 * 2**10, "bytes of HTTP headers", 431, "Send fewer.")
# The largest queue that a rank may have takes 120 MiB.
BODY_BYTES = Limit(128 * 2**20, "bytes in a batch", 413, _SMALLER)
# The metadata is JSON, which takes up to twenty times as much memory once it is parsed.
METADATA_BYTES = Limit(8 * 2**20, "bytes in a batch beside its events", 413, _SMALLER)
GROUPS = Limit(16_384, "process groups in a batch", 413, _SMALLER)
RANKS = Limit(131_072, "ranks in a job", 413, "Set COLLEXPORT_DISABLED=1 for this job.")
# Slurm allows 1,024 characters in a job's name.
NAME_LENGTH = Limit(
    2000, "characters in a job's or a node's name", 413, "Set COLLEXPORT_JOB or COLLEXPORT_NODE."
)
JOBS = Limit(256, "jobs", 409, "Use another hub, or unset COLLEXPORT_HUB.")
# A rank sends two a second, and a dozen after an urgent event or a restart of the hub.
BATCH_RATE = Limit(100, "batches a second from a rank", 429, "Keep the pace that its replies set.")

# Each restart of an agent counts.
AGENTS = Limit(2 * RANKS.most, "agents of a job on one shard", 429, "Find out why they keep restarting.")
# The hub takes them four times a second.
UNMERGED_SUMS = Limit(32_768, "sums that wait for the hub", 503, "Give the hub a free core.")
# A shard keeps this many orders for an agent that does not come for them.
WAITING_ORDERS = 256

# This maps a maximum size to how many such bodies are read at once. Each size has its own slots, so that a
# job with large or stalled batches does not hold up those with small ones.
BODIES_AT_ONCE = {64 * 2**10: 256, 2**20: 64, 8 * 2**20: 6, BODY_BYTES.most: 1}
# A body waits this long for a slot. A rank gives up after five seconds.
SLOT_WAIT_SECONDS = 3
# A request may take this long to arrive. A rank may freeze in the middle of one.
ARRIVAL_SECONDS = 15
# All jobs' batch buffers together hold at most this many events, of 120 bytes each.
HELD_EVENTS = 2_000_000


class Busy(Refused):
    """A body has waited too long for a slot."""


class BodySlots:
    """Bounds the request bodies in memory. The others wait, unread, in the socket buffers."""

    def __init__(self) -> None:
        self._free = {size: asyncio.Semaphore(count) for size, count in BODIES_AT_ONCE.items()}

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytes]:
        if not (header := request.headers.get("content-length", "")).isdecimal():
            raise Refused(411, "the request needs a Content-Length")
        BODY_BYTES.check(length := int(header))
        free = next(free for size, free in self._free.items() if length <= size)
        try:
            # A timeout costs a task, so only a request that has to wait gets one.
            await asyncio.wait_for(free.acquire(), SLOT_WAIT_SECONDS if free.locked() else None)
        except asyncio.TimeoutError:
            raise Busy(503, _BUSY) from None
        try:
            # `request.body()` would keep the bytes in memory after the slot is released.
            yield b"".join([chunk async for chunk in request.stream()])
        finally:
            free.release()
