"""Lists links, addresses or routes, as in rtnetlink(7). /sys may show those of another namespace."""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = struct.Struct("IHHII")  # length, type, flags, sequence, port
_ATTRIBUTE = struct.Struct("HH")  # length, type
_DUMP_REQUEST = 0x301
_ERROR, _DONE = 2, 3
_TYPE_MASK = 0x3FFF
TIMEOUT_SECONDS = 2.0


class Table(NamedTuple):
    request: int
    header: struct.Struct


LINKS = Table(18, struct.Struct("xxHiI4x"))  # hardware type, index, flags
ADDRESSES = Table(22, struct.Struct("BBxxI"))  # family, prefix length, index
ROUTES = Table(26, struct.Struct("BBxxBxxB4x"))  # family, prefix length, table, type


def rows(table: Table) -> Iterator[tuple[tuple[int, ...], dict[int, bytes]]]:
    """Yield the header fields and the attributes of each row, or raise OSError."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.settimeout(TIMEOUT_SECONDS)
        empty = bytes(table.header.size)
        kernel.send(_HEADER.pack(_HEADER.size + len(empty), table.request, _DUMP_REQUEST, 1, 0) + empty)
        while True:
            data = kernel.recv(2**16)
            while data:
                length, kind, *_ = _HEADER.unpack_from(data)
                if kind == _DONE:
                    return
                if kind == _ERROR:
                    raise OSError("the kernel refuses to list the network's set-up")
                body, data = data[_HEADER.size : length], data[_aligned(length) :]
                yield table.header.unpack_from(body), attributes(body[table.header.size :])


def attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    while len(data) >= _ATTRIBUTE.size:
        length, kind = _ATTRIBUTE.unpack_from(data)
        found[kind & _TYPE_MASK], data = data[_ATTRIBUTE.size : length], data[_aligned(length) :]
    return found


def _aligned(length: int) -> int:
    return max(4, (length + 3) & ~3)
