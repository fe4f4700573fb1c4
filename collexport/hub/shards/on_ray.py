"""Runs the shards as Ray actors. Ray places, connects and restarts them. Only `serve --ray` imports this."""

import logging
import os
import secrets
import time
from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import Any

from collexport.hub.shards.actor import ShardActor, ShardState
from collexport.hub.shards.pool import Collected
from collexport.protocol.clock_sync import ClockOffset
from collexport.protocol.events import SECOND_NS
from collexport.protocol.wire import VERSION, clock_id
from collexport.sums.messages import RunOrders, RunSums

LOCAL = "local"
# This many are enough for the largest job that a hub takes.
DEFAULT_SHARDS = 8
# A shard reserves so little that Ray can restart it on any node with a CPU, but not on a head without.
CORE_SHARE = 0.01
START_SECONDS = 120
# A tick waits this long for the shards. What comes later goes into the next.
ANSWER_SECONDS = 0.1
# Ray notices a lost node only after many seconds.
DOWN_NS = 3 * SECOND_NS
# Ray reads these as it is imported.
_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # This keeps all its servers on loopback, also on Linux.
    "RAY_worker_niceness": "0",  # Otherwise any other process would starve the shards.
}
# The least that Ray accepts is 75 MB. By default it would take a third of the memory.
_LOCAL_OBJECT_BYTES = 256 * 2**20

_log = logging.getLogger("collexport")


class _RemoteShard:
    def __init__(self, number: int, actor: Any) -> None:
        self.url: str | None = None
        self.call: futures.Future[ShardState] | None = None
        self._number, self._actor = number, actor
        self._latest_url = self._clock = ""
        self._offset = ClockOffset()
        self._asked_ns = 0
        self._answered: list[int] = []

    def ask(self) -> "futures.Future[ShardState]":
        if self.call is None:
            self._asked_ns, self._answered = time.monotonic_ns(), (answered := list[int]())
            self.call = call = self._actor.collect.remote().future()
            call.add_done_callback(lambda _: answered.append(time.monotonic_ns()))
        assert self.call is not None
        return self.call

    def take_answer(self) -> dict[str, RunSums]:
        if not (call := self.ask()).done():
            if time.monotonic_ns() - self._asked_ns > DOWN_NS:
                self._note_down("it does not answer")
            return {}
        self.call = None
        if error := call.exception():
            self._note_down(str(error).partition("\n")[0])
            return {}
        state = call.result()
        if state.url != self._latest_url:
            self._offset = ClockOffset()
        if self.url is None and self._latest_url:
            _log.warning("collexport: shard %d is back, at %s", self._number, state.url)
        self.url = self._latest_url = state.url
        self._clock = state.clock
        self._offset.reply(self._asked_ns, state.began_ns)
        self._offset.request(state.ended_ns, min(self._answered, default=time.monotonic_ns()))
        return state.sums

    def instruct(self, runs: Mapping[str, RunOrders], own_clock: str) -> None:
        if self.url is not None:
            offset = (0, 0) if self._clock == own_clock else self._offset.estimate(time.monotonic_ns())
            self._actor.instruct.remote(self.url, runs, offset)

    def _note_down(self, why: str) -> None:
        if self.url is not None:
            _log.warning(
                "collexport: shard %d is down (%s). Its ranks are unknown meanwhile.", self._number, why
            )
        self.url = None


class RayShards:
    """The shards speak plain HTTP, so they have a token of their own, which the hub gives to its agents."""

    is_remote = True

    def __init__(self, address: str, count: int | None) -> None:
        """Returns once all shards listen. Raises ImportError without Ray, and ConnectionError."""
        if address == LOCAL:  # Without a token, any user of the machine could run code on it.
            os.environ.update(_LOCAL_ENVIRONMENT, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
        import ray

        self.token, self._clock = secrets.token_urlsafe(), clock_id()
        own: dict[str, Any] = {
            "include_dashboard": False,
            "num_gpus": 0,
            "object_store_memory": _LOCAL_OBJECT_BYTES,
        }
        try:
            ray.init(
                address, log_to_driver=False, logging_level=logging.ERROR, **(own if address == LOCAL else {})
            )
            count = count or max(1, min(DEFAULT_SHARDS, int(ray.cluster_resources().get("CPU", 0))))
            kind = ray.remote(ShardActor).options(
                num_cpus=CORE_SHARE, max_restarts=-1, scheduling_strategy="SPREAD"
            )
            self._shards = [_RemoteShard(number, kind.remote(self.token, VERSION)) for number in range(count)]
            for call in [shard.ask() for shard in self._shards]:
                call.result(START_SECONDS)
        except (OSError, ValueError, futures.TimeoutError, ray.exceptions.RayError) as error:
            raise ConnectionError(
                str(error).strip().rpartition("\n")[2] or "its shards do not start"
            ) from None
        self.collect(0)

    @property
    def urls(self) -> Sequence[str | None]:
        return [shard.url for shard in self._shards]

    def collect(self, now_ns: int) -> Collected:
        futures.wait([shard.ask() for shard in self._shards if shard.url], ANSWER_SECONDS)
        return [(number, shard.take_answer()) for number, shard in enumerate(self._shards)]

    def instruct(self, runs: Mapping[str, RunOrders], now_ns: int) -> None:
        for shard in self._shards:
            shard.instruct(runs, self._clock)
