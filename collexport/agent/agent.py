"""Takes the batches of a node's ranks, posts them to the hub as one, and hands the replies back."""

import asyncio
import json
import os
import random
import socket
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from time import monotonic_ns
from typing import NamedTuple

from collexport.agent.gpu_monitor import GpuMonitor
from collexport.agent.parts import Part
from collexport.agent.uplink import Result, Uplink
from collexport.agent.watched_rank import WatchedRank
from collexport.protocol import local
from collexport.protocol.events import SECOND_NS
from collexport.protocol.local import Answer, Hello, HubError

ROUND_SECONDS = 0.25
# The first batch of a round waits this long for those of the other ranks.
GATHER_NS = SECOND_NS // 10
# After one rank has gone, the others may be killed any moment, so their unsent events go out for this long.
ENDING_NS = 3 * SECOND_NS


class HubLink(NamedTuple):
    """The way to the hub."""

    uplink: Uplink
    sockets: Callable[[], list[socket.socket]]  # those whose end the hub takes for the end of the node
    executor: Executor | None = None  # the hub's thread, if the agent runs in the hub's own process


class Agent:
    def __init__(
        self, listener: socket.socket, open_link: Callable[[Hello, Callable[[], object]], HubLink]
    ) -> None:
        """`open_link` also gets a function that any thread calls when the hub has orders."""
        self._listener = listener
        self._open_link = open_link
        self._link: HubLink | None = None
        self._has_orders = False
        self._ranks: dict[tuple[str, int], WatchedRank] = {}  # by `member` and `origin`
        self._connections: set[asyncio.Task[None]] = set()
        self._unnamed: set[socket.socket] = set()  # the connections whose Hello is still to come
        self._gpus = GpuMonitor()
        self._news = asyncio.Event()
        self._exchange_lock = asyncio.Lock()
        self._interval_ns = SECOND_NS // 2
        self._phase = random.random()  # so that the nodes do not all post at once
        self._ending_ns = -ENDING_NS

    async def run(self, ends_with_ranks: bool) -> None:
        self._listener.setblocking(False)
        asyncio.get_running_loop().add_reader(self._listener, self._accept)
        self._accept()
        while self._ranks or self._unnamed or not ends_with_ranks:
            await self._wait_for_news(ROUND_SECONDS)
            await self._gather()
            try:
                await self._exchange()
            except Exception as error:  # In the hub's process, it would take the verdict with it.
                self._fail_pending(HubError(f"internal error in the agent: {error!r}"))
            for name in [name for name, rank in self._ranks.items() if rank.is_done(monotonic_ns())]:
                self._ranks.pop(name).close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                connection.setblocking(False)
                self._unnamed.add(connection)
                self._connections.add(task := asyncio.create_task(self._serve(connection)))
                task.add_done_callback(self._connections.discard)

    async def _serve(self, connection: socket.socket) -> None:
        reader, rank, handed = local.MessageReader(connection), None, list[socket.socket]()
        with connection, suppress(OSError):
            try:
                if local.peer_uid(connection) != os.getuid():
                    return
                rank = self._admit(*await _read(connection, reader))
            finally:
                self._unnamed.remove(connection)
            while True:
                part = Part.of((await _read(connection, reader))[0])
                if rank not in self._ranks.values():  # Its exit has overtaken this batch.
                    break
                result = rank.submit(part, monotonic_ns())
                self._news.set()
                message = self._answer(await result)
                async with self._exchange_lock:  # Otherwise its sockets may be closed at any moment.
                    sockets = self._link.sockets() if self._link else []
                    fds, handed = [each.fileno() for each in sockets] * (sockets != handed), sockets
                    local.send_with_descriptors(connection, message[:1], fds)
                await asyncio.get_running_loop().sock_sendall(connection, message[1:])
        if rank is not None:
            rank.is_connected = False
            self._news.set()

    def _admit(self, body: bytes, fds: list[int]) -> WatchedRank:
        hello = Hello(*json.loads(body))
        on_orders = partial(asyncio.get_running_loop().call_soon_threadsafe, self._note_orders)
        self._link = self._link or self._open_link(hello, on_orders)
        named = dict(zip(hello.descriptors, fds, strict=False))
        rank = WatchedRank(hello, named, self._gpus, self._news.set, monotonic_ns())
        if earlier := self._ranks.get(name := (hello.source["member"], hello.source["origin"])):
            earlier.close()
        self._ranks[name] = rank
        return rank

    @property
    def _is_remote(self) -> bool:
        return self._link is not None and self._link.executor is None

    def _note_orders(self) -> None:
        self._has_orders = True
        self._news.set()

    def _answer(self, result: Result) -> bytes:
        due_ns = None
        if self._is_remote:
            soonest_ns = monotonic_ns() + self._interval_ns // 2
            due_ns = soonest_ns + (int(self._phase * self._interval_ns) - soonest_ns) % self._interval_ns
        if isinstance(result, HubError):
            answer = Answer(None, (str(result), result.failure), os.getpid(), None)
        else:
            answer = Answer(vars(result), None, os.getpid(), due_ns)
        return local.framed(json.dumps(answer).encode())

    async def _wait_for_news(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self._news.set)
        await self._news.wait()
        self._news.clear()
        timer.cancel()

    async def _gather(self) -> None:
        deadline_ns, ranks = monotonic_ns() + GATHER_NS, self._ranks.values()
        while self._is_remote and (now_ns := monotonic_ns()) < deadline_ns:
            is_urgent = any(rank.has_news or (rank.pending and rank.farewell) for rank in ranks)
            is_any_awaited = any(rank.is_awaited(now_ns, self._interval_ns) for rank in ranks)
            if is_urgent or not (is_any_awaited and any(rank.pending for rank in ranks)):
                return
            await self._wait_for_news((deadline_ns - now_ns) / SECOND_NS)

    async def _exchange(self) -> None:
        now_ns, ranks = monotonic_ns(), list(self._ranks.values())
        if any(rank.has_news or (rank.pending and rank.farewell == "failed") for rank in ranks):
            self._ending_ns = now_ns
        is_ending = now_ns - self._ending_ns < ENDING_NS
        parts = [(rank, rank.pending[0]) for rank in ranks if rank.pending]
        parts += [(r, seen) for r in ranks if (seen := r.observation(now_ns, self._interval_ns, is_ending))]
        if not (parts or self._has_orders) or (link := self._link) is None:
            return
        self._has_orders, loop = False, asyncio.get_running_loop()
        async with self._exchange_lock:
            results = await loop.run_in_executor(link.executor, link.uplink.exchange, [p for _, p in parts])
        for (rank, part), result in zip(parts, results, strict=True):
            rank.take_result(part, result, monotonic_ns())
        if not results:
            return
        if not isinstance(last := results[-1], HubError):
            self._interval_ns = int(min(max(last.interval_seconds, 0.5), 30) * SECOND_NS)
        elif last.failure == "unreachable":
            # The ranks that have come since would time out before they heard why.
            self._fail_pending(last)

    def _fail_pending(self, error: HubError) -> None:
        for rank in self._ranks.values():
            if rank.pending:
                rank.take_result(rank.pending[0], error, monotonic_ns())


async def _read(connection: socket.socket, reader: local.MessageReader) -> tuple[bytes, list[int]]:
    loop = asyncio.get_running_loop()
    while True:
        with suppress(BlockingIOError):
            return reader.read()
        is_readable = asyncio.Event()
        loop.add_reader(connection, is_readable.set)
        try:
            await is_readable.wait()
        finally:
            loop.remove_reader(connection)
