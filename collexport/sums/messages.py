"""Defines what agents, shards and the hub tell each other. All times are on the hub's clock.

Between an agent and its shard, a body is a series of blobs, each after its 4-byte length. The first is JSON,
and a table is its rows of little-endian 64-bit integers.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from collexport.protocol.events import SECOND_NS, CallMetadata, Event, Group
from collexport.protocol.wire import LENGTH_PREFIX
from collexport.sums import arrivals, counts
from collexport.sums.arrivals import NONE as NO_ARRIVALS
from collexport.sums.counts import TrafficSums
from collexport.sums.tables import Numbers

# A shard hands these on from the hub: the reply for untracked ranks, and the packed table of ranks.
REPLY, RANK_TABLE = "reply", "ranks"


# The analysis waits this long for a silent rank, since a GC pause silences the very rank that matters.
SILENT_RANK_WAIT_NS = 30 * SECOND_NS


class Order(NamedTuple):
    """The hub tracks this rank. Unless `until_ns` is 0, it also wants the rank's events of a period."""

    rank: int
    since_ns: int = 0
    until_ns: int = 0
    position: int = -1  # the hub needs no event before this one; -1 if it has had none
    wants_usual: bool = False  # how long the rank's transfers used to take


class Fetched(NamedTuple):
    """The answer to an Order. An event has the fields of Event, and the last arrival's rank and time."""

    rank: int
    until_ns: int
    position: int
    events: Sequence[Sequence[int]]
    usual: Sequence[
        Sequence[int]
    ] = ()  # an END of each kind of call, and how long such transfers used to take


class Vote(NamedTuple):
    """These ranks have made their calls in a collective with the same fingerprint."""

    collective: int
    fingerprint: int
    group: Group
    start: Event
    metadata: CallMetadata | None
    ranks: Sequence[int]


class NodeHeader(NamedTuple):
    run_id: str
    agent: str
    until_ns: int | None = None  # all its ranks' earlier arrivals have been sent; None if no rank reports
    traffic: Sequence[TrafficSums] = ()
    fetched: Sequence[Fetched] = ()
    votes: Sequence[Vote] = ()
    versions: Mapping[str, str] = {}  # of the documents that the agent has


class NodeSums(NamedTuple):
    """What has happened on a node since its agent last posted."""

    header: NodeHeader
    ranks: Numbers = np.zeros((counts.ROWS, 0), np.int64)
    arrivals: Numbers = NO_ARRIVALS  # at collectives with members on other nodes, and where hashes differ
    awaited: Numbers = NO_ARRIVALS[0]  # the collectives whose last arrivals the agent asks for
    notices: Sequence[bytes] = ()  # requests for the hub, about ranks that it does not track

    def encode(self) -> bytes:
        numbers = (table.tobytes() for table in (self.ranks, self.arrivals, self.awaited))
        return join_blobs([_json(self.header), *numbers, *self.notices])


class ShardAnswer(NamedTuple):
    hub_ns: int
    uncertainty_ns: int
    orders: Sequence[Order]
    polled: Sequence[int]  # the collectives on whose fingerprints all members are to vote
    versions: Mapping[str, str]  # of the documents that follow
    last_arrivals: Numbers
    documents: Sequence[bytes]

    def encode(self) -> bytes:
        return join_blobs([_json(self[:-2]), self.last_arrivals.tobytes(), *self.documents])

    @classmethod
    def decode(cls, body: bytes) -> "ShardAnswer":
        """Raises ValueError or TypeError."""
        header, last_arrivals, *documents = split_blobs(body)
        hub_ns, uncertainty_ns, orders, polled, versions = json.loads(header)
        table, orders = table_from(last_arrivals, arrivals.COUNT), [Order(*each) for each in orders]
        return cls(int(hub_ns), int(uncertainty_ns), orders, polled, dict(versions), table, documents)


@dataclass(frozen=True)
class RunOrders:
    """What the hub tells all shards about one run."""

    world_size: int
    interval_ns: int
    orders: Sequence[Order] = ()
    polled: Sequence[int] = ()
    last_arrivals: Numbers = field(default_factory=lambda: arrivals.NONE)  # of collectives that span shards
    documents: Mapping[str, tuple[str, bytes]] = field(default_factory=dict)  # the new ones, with versions


@dataclass(frozen=True)
class RunSums:
    """What one shard has merged of one run since the hub last asked."""

    ranks: Numbers
    arrivals: Numbers  # at collectives with members on other shards
    disagreeing: Numbers
    traffic: Sequence[TrafficSums]
    fetched: Sequence[Fetched]
    votes: Sequence[Vote]
    notices: Sequence[bytes]
    vanished: Mapping[int, int]  # when the connection of each such rank's node closed for good
    is_any_vanishing: bool  # a connection has closed, and its agent may still come back
    until_ns: int | None
    agents: int  # that the shard serves, for all runs
    versions: Mapping[str, str]  # of the documents that the shard has


def join_blobs(blobs: Iterable[bytes]) -> bytes:
    return b"".join([part for blob in blobs for part in (LENGTH_PREFIX.pack(len(blob)), blob)])


def split_blobs(body: bytes) -> list[bytes]:
    blobs, end = [], 0
    while end < len(body):
        begin = end + LENGTH_PREFIX.size
        if (end := begin + int.from_bytes(body[end:begin], "little")) > len(body):
            raise ValueError("it is cut off")
        blobs.append(body[begin:end])
    return blobs


def table_from(blob: bytes, rows: int) -> Numbers:
    return np.frombuffer(blob, np.int64).reshape(rows, -1)


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
