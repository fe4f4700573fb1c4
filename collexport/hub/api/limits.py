"""Bounds the bodies that are in memory at once. The others wait, unread, in the kernel's buffers.

What a hub takes at most. Each limit is above what a real job needs; docs/deployment.md lists them.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple


class Refused(Exception):
    """The request has no place here. The message says why, within the 200 bytes that a rank logs."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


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

HEAD_BYTES = Limit(64 * 2**10, "bytes of HTTP headers", 431, "Send fewer.")
# The largest queue that a rank may have takes 120 MiB.
BODY_BYTES = Limit(128 * 2**20, "bytes in a batch", 413, _SMALLER)
# That part is JSON, which takes up to twenty times as much once it is parsed.
DESCRIBING_BYTES = Limit(8 * 2**20, "bytes in a batch beside its events", 413, _SMALLER)
GROUPS = Limit(16_384, "process groups in a batch", 413, _SMALLER)
RANKS = Limit(131_072, "ranks in a job", 413, "Set COLLEXPORT_DISABLED=1 for this job.")
# Slurm allows a job's name 1,024.
NAME_LENGTH = Limit(
    2000, "characters in a job's or a node's name", 413, "Set COLLEXPORT_JOB or COLLEXPORT_NODE."
)
JOBS = Limit(256, "jobs", 409, "Use another hub, or unset COLLEXPORT_HUB.")
# A rank sends two, and a dozen when it has news or the hub is back.
BATCH_RATE = Limit(100, "batches a second from a rank", 429, "Keep the pace that its replies set.")

# Bodies that are read at the same time: up to which size, and how many. Each size has its own turns,
# so that a job with large or stalled batches does not hold up those with small ones.
BODIES_AT_ONCE = {64 * 2**10: 256, 2**20: 64, 8 * 2**20: 6, BODY_BYTES.most: 1}
# How long a body waits for its turn. A rank gives up after five.
TURN_SECONDS = 3
# How long a request may take to arrive. A rank may freeze in the middle of one.
ARRIVAL_SECONDS = 15
# In late batches that wait for their rank's present, over all jobs. They take 120 bytes each.
HELD_EVENTS = 2_000_000


class Busy(Refused):
    def __init__(self) -> None:
        super().__init__(
            503, "this hub has more batches than it can read. Give it a free core, or fewer jobs."
        )


class Turns:
    def __init__(self) -> None:
        self._free = {size: asyncio.Semaphore(count) for size, count in BODIES_AT_ONCE.items()}

    @asynccontextmanager
    async def for_body(self, length: int) -> AsyncIterator[None]:
        BODY_BYTES.check(length)
        free = next(free for size, free in self._free.items() if length <= size)
        try:
            # A time limit costs a task, so only those that have to wait get one.
            await asyncio.wait_for(free.acquire(), TURN_SECONDS if free.locked() else None)
        except asyncio.TimeoutError:
            raise Busy from None
        try:
            yield
        finally:
            free.release()
