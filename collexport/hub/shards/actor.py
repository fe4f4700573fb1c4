"""Runs a shard in a process of its own, where Ray calls it for the hub."""

import socket
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from collexport.hub.api import app, sums
from collexport.hub.process import server
from collexport.hub.shards.shard import Shard
from collexport.protocol import wire
from collexport.settings import join_address
from collexport.sums.messages import RunOrders, RunSums


class ShardState(NamedTuple):
    url: str
    clock: str
    began_ns: int  # when the call came, on that clock
    ended_ns: int
    sums: dict[str, RunSums]


class ShardActor:
    """It listens for agents on a free port, at the address that its node has in the Ray cluster."""

    def __init__(self, token: str, version: str) -> None:
        import ray

        if version != wire.VERSION:
            raise RuntimeError(f"a Ray node has collexport {wire.VERSION}, but the hub has {version}")
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self._url = f"http://{join_address(host, listener.getsockname()[1])}"
        self._shard, self._clock = Shard(), wire.clock_id()
        apps = {listener: app.application(sums.routes(self._shard, token))}
        threading.Thread(target=server.serve_forever, args=(apps,), daemon=True).start()

    def collect(self) -> ShardState:
        sums = self._shard.collect(began_ns := time.monotonic_ns())
        return ShardState(self._url, self._clock, began_ns, time.monotonic_ns(), sums)

    def instruct(self, url: str, runs: Mapping[str, RunOrders], offset: tuple[int, int]) -> None:
        if url == self._url:  # Otherwise the offset is that of the process which this one has replaced.
            self._shard.instruct(runs, offset, time.monotonic_ns())
