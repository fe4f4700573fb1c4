"""Finds the user who owns a TCP socket of this node, in the kernel's tables."""

import ipaddress
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

# The kernel gives a table page by page, and can skip a row if another socket closes in between.
READS = 3
_LISTENING = "0A"

Address = tuple[str, int]


class _Socket(NamedTuple):
    local: Address
    remote: Address
    is_listening: bool
    uid: int


def client_uid(client: Address, server: Address) -> int | None:
    """Return who owns the client's end of a connection, or None if that end is not open on this node."""
    sockets = (each for _ in range(READS) for each in _sockets_on(client[1]))
    return next((each.uid for each in sockets if (each.local, each.remote) == (client, server)), None)


def listener_uids(port: int) -> set[int]:
    return {each.uid for each in _sockets_on(port) if each.is_listening}


def _sockets_on(port: int) -> Iterator[_Socket]:
    suffix = f":{port:04X}"
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/net/{table}") as file:
            for row in (row for row in file if suffix in row):
                _, local, remote, state, _, _, _, uid, _, inode, *_ = row.split()
                # A socket that its process has closed has no inode, and is listed as root's.
                if local.endswith(suffix) and inode != "0":
                    yield _Socket(_address(local), _address(remote), state == _LISTENING, int(uid))


def _address(text: str) -> Address:
    """The host is written as 32-bit words in the machine's own byte order."""
    host, port = text.split(":")
    words = (int(host[at : at + 8], 16) for at in range(0, len(host), 8))
    address = ipaddress.ip_address(struct.pack(f"={len(host) // 8}I", *words))
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)
