"""Plain TCP connections to the ranks' addresses. A backend that cannot connect does not say to whom."""

import socket
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

# The first rank of each node tries this many of the following nodes.
MAX_NODES = 64
KNOCK_SECONDS = 5.0


def open_door(address: str) -> socket.socket | None:
    """The kernel answers for it."""
    with suppress(OSError):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, 0), family=family, backlog=2 * MAX_NODES) if address else None
    return None


def pairs(networks: Sequence[str]) -> list[tuple[int, int]]:
    """Each rank and the next, and each node and the others. `networks` is by rank."""
    size = len(networks)
    firsts = sorted({network: rank for rank, network in reversed(list(enumerate(networks)))}.values())
    ring = {(rank, (rank + 1) % size) for rank in range(size)}
    mesh = {
        (rank, firsts[(place + step) % len(firsts)])
        for place, rank in enumerate(firsts)
        for step in range(1, min(len(firsts), MAX_NODES + 1))
    }
    return sorted(pair for pair in ring | mesh if pair[0] != pair[1])


def knock(doors: Mapping[int, tuple[str, int]], seconds: float) -> list[tuple[int, str]]:
    """The ranks that do not answer, each with the error."""

    def error_at(rank: int) -> str | None:
        try:
            socket.create_connection(doors[rank], min(seconds, KNOCK_SECONDS)).close()
        except OSError as error:
            return error.strerror or str(error)
        return None

    with ThreadPoolExecutor(MAX_NODES + 1) as pool:
        return [(rank, error) for rank, error in zip(doors, pool.map(error_at, doors), strict=True) if error]
