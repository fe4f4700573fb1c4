"""What ranks and the hub say to each other.

A request is a 4-byte length, a JSON header of that length, and the events as columns of
little-endian 64-bit integers. A reply is JSON. Each side passes over the fields that it does not know.
"""

import json
import os
import socket
import struct
from array import array
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from collexport.protocol.events import Batch, Event
from collexport.protocol.json_codec import reader

INGEST_PATH = "/ingest/v1"
LIFELINE_PATH = f"{INGEST_PATH}/lifeline"
FOLLOW_PATH = f"{INGEST_PATH}/follow"

# These are headers because a rank or a hub of another release ignores those.
FROM_HEADER = "Collexport-From"  # the rank's end of its connection; behind a proxy the hub sees another
LIFELINE_HEADER = "Collexport-Lifeline"  # the hub asks for a new one
LABEL_HEADER = "Collexport-Label"  # a shared hub's for the run, which the rank keeps through a restart
CONTINUES_HEADER = "Collexport-Continues"  # the rank takes it that the hub has its earlier batches
RANKS_HEADER = "Collexport-Ranks"  # the edition of the table of ranks that the rank has
FORGOTTEN = 410  # the status if it has not

# The path of the pipe on which `collexport run` listens for a Sighting.
RUN_VARIABLE = "_COLLEXPORT_RUN"

# Any text in a batch is cut off here.
MAX_TEXT_LENGTH = 4000

_LENGTH = struct.Struct("<I")
_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid


@dataclass(frozen=True)
class Request:
    batch: Batch
    sent_ns: int
    echo: tuple[int, int] | None  # the previous reply's `hub_ns`, and the rank's time when it came
    logged: str  # the id of the last message that this rank has logged


@dataclass(frozen=True)
class Reply:
    hub_ns: int
    interval_seconds: float  # when to send the next batch
    wants_stack: bool
    wants_dense_samples: bool
    report: dict[str, Any]
    messages: list[tuple[str, int, str]]  # id, logging level and text, for the job's log
    # Where `report` lacks its ranks: their edition, and them as in `rank_table` unless the rank has those.
    ranks: tuple[str, str | None] | None = None
    slices: tuple[int, int, int] | None = None  # the fields of Slices, if the hub wants no other events


class HubAddress(NamedTuple):
    """What a rank tells `collexport run`."""

    rank: int
    member: str
    url: str
    token: str


@dataclass(frozen=True)
class FollowResponse:
    """What the hub tells `collexport run`."""

    report: dict[str, Any]
    messages: list[tuple[str, int, str]]  # as in a Reply
    is_settled: bool  # the run is over, and nothing remains to be said or sent


@dataclass(frozen=True)
class HubConfig:
    """What rank 0 tells the hub that it starts."""

    token: str
    ingest_fd: int
    hand_over_fd: int | None
    listen: str
    linger_seconds: float
    owner_pid: int
    recording_dir: str | None
    recording_megabytes: float
    read_token: str | None
    webhook: str | None
    file_sd_dir: str | None
    agent_pid: int | None  # of torchrun, which outlives the job's restarts


# Rank 0 may later send its hub a line with this and an address, on which to take ranks as well.
ALSO_LISTEN = "listen "


def hand_over_name(ingest_url: str) -> str:
    """The Unix socket at which a job's own hub takes the memory of the ranks on its node."""
    return f"\0collexport/{os.getuid()}/ranks/{ingest_url.rpartition(':')[2]}"


def peer_uid(connection: socket.socket) -> int:
    return int(
        _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[
            1
        ]
    )


def clock_id() -> str:
    """A name for this process's monotonic clock: each boot and each time namespace has its own."""
    return _namespace_id("time") or f"{socket.gethostname()}/{os.getpid()}"


def network_id() -> str:
    """A name for this process's set of network interfaces, loopback included."""
    return _namespace_id("net") or ""


def _namespace_id(kind: str) -> str | None:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            boot = file.read().strip()
    except OSError:
        return None
    namespace = f"/proc/self/ns/{kind}"
    return f"{boot}/{os.readlink(namespace) if os.path.exists(namespace) else ''}"


def encode_request(request: Request) -> bytes:
    return encode_batch(**vars(request))


def decode_request(body: bytes) -> Request:
    """Raises ValueError if `body` is no request."""
    header, events = _split(body)
    request: Request = reader(Request, MAX_TEXT_LENGTH)(header)
    return replace(request, batch=_with_events(request.batch, events))


def decode_reply(body: bytes) -> Reply:
    """Raises ValueError if `body` is no reply."""
    reply: Reply = reader(Reply)(_parse(body))
    return reply


def encode_batch(batch: Batch, **beside: object) -> bytes:
    """Recordings hold this too. So a record may only gain fields, at its end and with a default."""
    described = {**vars(batch), "job": vars(batch.job), "source": vars(batch.source), "columns": None}
    for name in ("device", "errors"):  # a hub from before these refuses what it does not know
        if not described[name]:
            del described[name]
    header = json.dumps({**beside, "batch": described}, separators=(",", ":")).encode()
    return b"".join([_LENGTH.pack(len(header)), header, *(array("q", c).tobytes() for c in batch.columns)])


def decode_batch(body: bytes, type: type[Batch] = Batch) -> dict[str, Any]:
    """The arguments that `encode_batch` was given. Raises ValueError if `body` is no batch."""
    header, events = _split(body)
    return {**header, "batch": _with_events(reader(type, MAX_TEXT_LENGTH)(header["batch"]), events)}


def header_bytes(body: bytes) -> int:
    return int.from_bytes(body[: _LENGTH.size], "little")


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _split(body: bytes) -> tuple[dict[str, Any], memoryview]:
    """The header, and the bytes of the columns."""
    end = _LENGTH.size + header_bytes(body)
    if end > len(body):
        raise ValueError("it ends within its header")
    header = _parse(body[_LENGTH.size : end])
    if not (isinstance(header, dict) and isinstance(header.get("batch"), dict)):
        raise ValueError("its header has no batch")
    header["batch"]["columns"] = []
    return header, memoryview(body)[end:]


def _with_events(batch: Batch, events: memoryview) -> Batch:
    if not 0 <= batch.source.rank < batch.job.world_size:
        raise ValueError("the rank is outside the job")
    columns = [array("q") for _ in Event._fields]
    if len(events) % (len(columns) * columns[0].itemsize):
        raise ValueError("the columns differ in length")
    size = len(events) // len(columns)
    for i, column in enumerate(columns):
        column.frombytes(events[i * size : (i + 1) * size])
    return replace(batch, columns=columns)
