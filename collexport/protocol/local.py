"""The protocol between a rank and its node's agent, over a Unix socket.

Each message is a 4-byte length and a body, and may bring descriptors. A rank sends a Hello, and then batches
as `wire.encode_batch` makes them. The agent gives an Answer to each batch.
"""

import os
import socket
import struct
from array import array
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, Literal, NamedTuple

from collexport.protocol.wire import LENGTH_PREFIX, PROTOCOL, clock_id, namespace_id

# The hub gets this long to answer, unless it is still loading.
REPLY_SECONDS = 5.0
MAX_DESCRIPTORS = 3

# A rank writes these to a pipe, where no Python code can run any more. faulthandler's stack begins so:
SIGTERM_NOTICE = b"Stack (most recent call first):\n"
EXIT_NOTICE = b"\0exit "  # the exit code follows, as one byte
RELEASE_NOTICE = b"\0release"  # the process has gone on to another run, or to another hub

_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid

Failure = Literal["unreachable", "version", "refused", "other"]


class HubError(Exception):
    """The hub did not take a batch."""

    def __init__(self, reason: str, failure: Failure = "other") -> None:
        super().__init__(reason)
        self.failure: Failure = failure


class Hello(NamedTuple):
    hub_url: str
    hub_token: str
    first_reply_seconds: float
    job: dict[str, Any]  # the fields of JobInfo
    source: dict[str, Any]  # the fields of RankIdentity
    position: int  # the hub has the events before this one
    descriptors: Sequence[str]  # some of "ring", "process" and "notices", in the order in which they come


class Answer(NamedTuple):
    """Its descriptors are the agent's connections to the hub, which the rank only keeps open.

    So those close when the agent and its ranks have all gone, and not when the agent alone has.
    """

    reply: dict[str, Any] | None  # the fields of Reply
    error: tuple[str, Failure] | None
    agent_pid: int
    due_ns: int | None  # when all ranks of the node are to send their next batches


def node_key(node_name: str) -> str:
    """Return a text that is equal for the processes that one agent can watch."""
    memory = 0
    with suppress(OSError):
        memory = os.stat("/dev/shm").st_dev
    facts = PROTOCOL, node_name, memory, clock_id(), namespace_id("pid"), namespace_id("net")
    return sha256(ascii(facts).encode()).hexdigest()[:16]


def socket_name(*keys: str) -> str:
    """The keys may be secret, since every user can list the names."""
    return f"\0collexport/{os.getuid()}/agent/{sha256(ascii(keys).encode()).hexdigest()[:32]}"


def listen(name: str) -> socket.socket:
    """Raises OSError if another process has the name, so only one on a node gets it."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(name)
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def peer_uid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def framed(body: bytes) -> bytes:
    return LENGTH_PREFIX.pack(len(body)) + body


def send_with_descriptors(connection: socket.socket, data: bytes, descriptors: Sequence[int]) -> None:
    """A job may have made SIGPIPE fatal, and `socket.send_fds` ignores its flags."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] * bool(descriptors)
    if connection.sendmsg([data], rights, socket.MSG_NOSIGNAL) < len(data):
        raise ConnectionError("the message does not fit the socket")


class MessageReader:
    """Puts messages together. After a timeout, or on a socket that does not block, it can be asked again."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._data = bytearray()
        self._descriptors = array("i")

    def read(self) -> tuple[bytes, list[int]]:
        """Return the next message and its descriptors. Raises ConnectionError if the peer has gone."""
        while missing := self._missing_bytes():
            room = socket.CMSG_SPACE(MAX_DESCRIPTORS * self._descriptors.itemsize)
            data, ancillary, _, _ = self._connection.recvmsg(
                min(missing, 2**18), room, socket.MSG_CMSG_CLOEXEC
            )
            if not data:
                raise ConnectionResetError("the connection was closed")
            self._data += data
            for _, _, descriptors in ancillary:
                self._descriptors.frombytes(descriptors)
        message = bytes(self._data[LENGTH_PREFIX.size :]), self._descriptors.tolist()
        del self._data[:], self._descriptors[:]
        return message

    def _missing_bytes(self) -> int:
        has_length = len(self._data) >= LENGTH_PREFIX.size
        length: int = LENGTH_PREFIX.unpack_from(self._data)[0] if has_length else 0
        return LENGTH_PREFIX.size + length - len(self._data)
