"""The protocol between the nodes' agents and the hub: its paths, headers and messages.

An agent posts a request for each of its ranks, one after the other in one body. Each is a 4-byte length, a
JSON header of that length, and the events as columns of little-endian 64-bit integers. A reply is JSON.
"""

import json
import math
import os
import socket
import struct
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from collexport.protocol.events import Batch, pack_ranks
from collexport.version import __version__

# Raise this with any change to what ranks and the hub exchange, the ring's layout included.
# It is part of each path, so that a hub never takes a batch of another protocol.
PROTOCOL = 4
VERSION = f"{__version__} (protocol {PROTOCOL})"
# Ranks and hubs of protocol 1 send no VERSION_HEADER, and all have this version.
FIRST_VERSION = "0.1.0 (protocol 1)"

INGEST_PATH = f"/ingest/v{PROTOCOL}"
LIVENESS_PATH = f"{INGEST_PATH}/liveness"
FOLLOW_PATH = f"{INGEST_PATH}/follow"
WATCH_PATH = f"{INGEST_PATH}/watch"
# An agent asks the hub for its shard, posts its sums there, and waits there for the hub's orders.
SHARD_PATH, SUMS_PATH, ORDERS_PATH = (f"{INGEST_PATH}/{name}" for name in ("shard", "sums", "orders"))
# A request to WATCH_PATH or ORDERS_PATH may stay open for this long. Proxies time out after 15 s or more.
WATCH_SECONDS = 10.0

# The hub takes each rank's first batch itself, so in a large job those come one after the other.
JOIN_SECONDS_PER_RANK = 0.001

VERSION_HEADER = "Collexport-Version"  # the sender's VERSION, on every batch and every response
AGENT_HEADER = "Collexport-Agent"  # an id of the agent's process
PARTS_HEADER = "Collexport-Parts"  # the length of each request in the body, if it has several
FROM_HEADER = "Collexport-From"  # the agent's end of its connection; behind a proxy the hub sees another
LIVENESS_HEADER = "Collexport-Liveness"  # the hub asks the agent to open a new liveness request
LABEL_HEADER = "Collexport-Label"  # the run's label on a shared hub; it outlives a restart of that
CONTINUES_HEADER = "Collexport-Continues"  # the hub should have these ranks' earlier batches
UNKNOWN_RANK_STATUS = 410  # the hub lacks the rank's earlier batches
MISMATCH_STATUS = 426  # the hub has another protocol
STATUSES_OF_PARTS = (400, 409, UNKNOWN_RANK_STATUS, 413, 429)  # one request in a body may be the reason

# This variable holds the path of the pipe on which `collexport run` listens for a HubAddress.
RUN_VARIABLE = "_COLLEXPORT_RUN"

# Any text in a batch is cut off here.
MAX_TEXT_LENGTH = 4000

LENGTH_PREFIX = struct.Struct("<I")
# The agent speaks for a rank of its own accord: with its status, with its key events, or about its end.
Relayed = Literal["status", "calls", "end"]


class Assignment(NamedTuple):
    """The hub asks for a node's sums, and says which shard takes them."""

    run_id: str
    url: str | None  # empty for the hub's own, and None while the shard is down
    token: str
    clock: str  # the hub's


class Observation(NamedTuple):
    """What an agent sees of a rank's process."""

    gone_ns: int | None
    exit_code: int | None  # negative for a signal
    got_sigterm: bool
    is_computing: bool


@dataclass(frozen=True)
class Request:
    batch: Batch
    sent_ns: int
    echo: tuple[int, int] | None  # the previous reply's `hub_ns`, and the rank's time when it came
    logged: str  # the id of the last message that this rank has logged
    etag: str = ""  # of the rank table that it has
    observation: Observation | None = None  # if so, the agent has read the batch from the rank's memory
    offset: tuple[int, int] | None = None  # to the hub's clock and its error, if the agent has measured them
    relayed: Relayed | None = None


@dataclass(frozen=True)
class Reply:
    hub_ns: int
    interval_seconds: float  # when to send the next batch
    wants_stack: bool
    wants_dense_samples: bool
    report: dict[str, Any]
    messages: list[tuple[str, int, str]]  # id, logging level and text, for the job's log
    # If `report` lacks its ranks, this is their etag, and the packed `rank_table` unless the rank has it.
    ranks: tuple[str, str | None] | None = None
    sample_seconds: float = 0.0  # the mean time between random samples, if the hub wants any
    wants_thread_dump: bool = False
    is_settled: bool = False  # the run is over, and the webhook has been told
    assignment: Assignment | None = None
    is_tracked: bool = True  # the hub wants each of this rank's batches, be it whole or abridged


class HubAddress(NamedTuple):
    """A rank sends this to `collexport run`, which then follows the job's log at the hub."""

    rank: int
    member: str
    url: str
    token: str


@dataclass(frozen=True)
class FollowResponse:
    """The hub answers `collexport run` with this."""

    report: dict[str, Any]
    messages: list[tuple[str, int, str]]  # as in a Reply
    is_settled: bool  # the run is over, and all messages and webhook posts are delivered


@dataclass(frozen=True)
class WatchResponse:
    """The hub answers the `collexport run` of any node with this."""

    stop_reason: str | None  # the summary of the finding for which all nodes are to end the job
    is_settled: bool  # the run is over, and its verdict is recorded, posted and printed


@dataclass(frozen=True)
class HubConfig:
    """Rank 0 passes this to the hub that it starts."""

    token: str
    ingest_fd: int
    agent_fd: int  # the socket for the ranks of the hub's own node
    listen: str
    linger_seconds: float
    owner_pid: int
    recording_dir: str | None
    recording_megabytes: float
    read_token: str | None
    webhook: str | None
    file_sd_dir: str | None
    torchrun_pid: int | None  # that process outlives the job's restarts
    public_url: str | None
    cores: list[int]  # those to move to; if there are none, the hub stays on rank 0's
    cpu_budget: float
    step_pid: int | None  # the hub must not outlive this process, which is that of its Slurm step


# Rank 0 may later send its hub a line with this prefix and a further address on which to accept ranks.
ALSO_LISTEN = "listen "


def clock_id() -> str:
    """Return an id of this process's monotonic clock. Each boot and each time namespace has its own."""
    return namespace_id("time") or f"{socket.gethostname()}/{os.getpid()}"


def network_id() -> str:
    """Return an id of this process's set of network interfaces, loopback included."""
    return namespace_id("net") or ""


def namespace_id(kind: str) -> str | None:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            boot = file.read().strip()
    except OSError:
        return None
    namespace = f"/proc/self/ns/{kind}"
    return f"{boot}/{os.readlink(namespace) if os.path.exists(namespace) else ''}"


def mismatch_message(rank_version: str, hub_version: str) -> str:
    """Keep this within the 200 bytes of a refusal that a rank logs."""
    return (
        f"the rank has collexport {rank_version}, but the hub has {hub_version}. "
        "Install the same version on both"
    )


def encode_request(request: Request) -> bytes:
    return encode_batch(**vars(request))


def encode_batch(batch: Batch, **other_fields: object) -> bytes:
    """Recordings hold this encoding too, so a record may only gain fields, at its end and with a default."""
    fields = {**vars(batch), "job": vars(batch.job), "source": vars(batch.source), "columns": None}
    fields["groups"] = [group._replace(ranks=pack_ranks(group.ranks)) for group in batch.groups]
    columns = (column if isinstance(column, array) else array("q", column) for column in batch.columns)
    return join_header({**other_fields, "batch": fields}, columns)


def join_header(fields: Mapping[str, object], columns: Iterable["bytes | array[int]"]) -> bytes:
    header = json.dumps(fields, separators=(",", ":"), default=list).encode()
    return b"".join([LENGTH_PREFIX.pack(len(header)), header, *columns])


def header_bytes(body: bytes) -> int:
    return int.from_bytes(body[: LENGTH_PREFIX.size], "little")


def encode_replies(replies: Sequence[Reply]) -> bytes:
    """The first reply has all fields, and each of its `others` only those that differ."""
    first, *rest = map(vars, replies)
    others = [{name: value for name, value in each.items() if value != first[name]} for each in rest]
    return json.dumps(first | {"others": others}, separators=(",", ":")).encode()


def decode_replies(body: bytes, count: int) -> list[Reply]:
    """Raises ValueError if `body` does not hold that many replies."""
    try:
        others = (first := json.loads(body)).pop("others", [])
        replies = [reply_from(first), *(reply_from(first | own) for own in others)]
    except (AttributeError, RecursionError, TypeError) as error:
        raise ValueError(f"its reply makes no sense: {error}") from None
    if len(replies) != count:
        raise ValueError(f"its reply makes no sense: it is for {len(replies)} batches, and not {count}")
    return replies


def reply_from(fields: Any) -> Reply:
    """Raises ValueError. It checks only the values that a rank keeps or logs."""
    try:
        reply = Reply(**fields)
        assignment = Assignment(*reply.assignment) if reply.assignment else None
        is_valid = (
            type(reply.hub_ns) is int
            and math.isfinite(reply.interval_seconds + reply.sample_seconds)
            and all([*map(type, message)] == [str, int, str] for message in reply.messages)
            and (reply.ranks is None or type(reply.ranks[0]) is str)
        )
    except (LookupError, OverflowError, TypeError) as error:
        raise ValueError(f"its reply makes no sense: {error}") from None
    if not is_valid:
        raise ValueError("its reply makes no sense: a field has the wrong type")
    messages = [(id, level, text) for id, level, text in reply.messages]
    return replace(reply, messages=messages, assignment=assignment)


def parse_json(text: bytes, max_length: int | None = None) -> Any:
    """Parse JSON, repair invalid Unicode, and cut each string at `max_length`. Raises ValueError."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {clean(name): clean(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(clean, value))
        if isinstance(value, str):
            # A name that is not valid UTF-8 comes with lone surrogates, which no output could encode.
            return value.encode(errors="backslashreplace").decode()[:max_length]
        return value

    try:
        return clean(json.loads(text))
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
