"""Tries plain TCP connections between the ranks, since a backend's own error does not name the peer."""

import socket
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

# The first rank of each node tries this many of the following nodes.
MAX_NODES = 64
CONNECT_SECONDS = 5.0


def listen(address: str) -> socket.socket | None:
    """Open a listening socket. Linux completes connections to it without a call to `accept`."""
    with suppress(OSError):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, 0), family=family, backlog=2 * MAX_NODES) if address else None
    return None


def pairs(networks: Sequence[str]) -> list[tuple[int, int]]:
    """Pair each rank with the next, and each node with the others. `networks` is indexed by rank."""
    size = len(networks)
    firsts = sorted({network: rank for rank, network in reversed(list(enumerate(networks)))}.values())
    ring = {(rank, (rank + 1) % size) for rank in range(size)}
    mesh = {
        (rank, firsts[(index + step) % len(firsts)])
        for index, rank in enumerate(firsts)
        for step in range(1, min(len(firsts), MAX_NODES + 1))
    }
    return sorted(pair for pair in ring | mesh if pair[0] != pair[1])


def failed_connections(peers: Mapping[int, tuple[str, int]], seconds: float) -> list[tuple[int, str]]:
    """Connect to each rank's address, and return the ranks for which that failed, with the errors."""

    def error_at(rank: int) -> str | None:
        try:
            socket.create_connection(peers[rank], min(seconds, CONNECT_SECONDS)).close()
        except OSError as error:
            return error.strerror or str(error)
        return None

    with ThreadPoolExecutor(MAX_NODES + 1) as pool:
        return [(rank, error) for rank, error in zip(peers, pool.map(error_at, peers), strict=True) if error]
