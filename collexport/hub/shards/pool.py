"""Says what the hub needs of its shards, and provides those that run in its own process."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from collexport.hub.shards.shard import Shard
from collexport.sums.messages import RunOrders, RunSums

Collected = Sequence[tuple[int, Mapping[str, RunSums]]]  # each with the number of its shard


class Shards(Protocol):
    is_remote: bool
    token: str

    @property
    def urls(self) -> Sequence[str | None]:
        """An empty one is the hub's own, and None stands for a shard that is down."""

    def collect(self, now_ns: int) -> Collected: ...

    def instruct(self, runs: Mapping[str, RunOrders], now_ns: int) -> None: ...


class OwnShard:
    """Without Ray, the hub's own routes serve the one shard."""

    is_remote, token, urls = False, "", ("",)

    def __init__(self) -> None:
        self.shard = Shard()

    def collect(self, now_ns: int) -> Collected:
        return [(0, self.shard.collect(now_ns))]

    def instruct(self, runs: Mapping[str, RunOrders], now_ns: int) -> None:
        self.shard.instruct(runs, (0, 0), now_ns)
