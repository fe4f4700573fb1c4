"""Takes in the ranks on the hub's own node, and watches their processes end."""

import asyncio
import os
import secrets
import socket
import time
from contextlib import suppress

from collexport.hub.api.limits import Refused
from collexport.hub.jobs.local_ranks import LocalRank
from collexport.hub.jobs.registry import Jobs

# A rank sends at once after connecting.
SEND_SECONDS = 0.5


def open_reception(listener: socket.socket, token: str, jobs: Jobs) -> None:
    loop = asyncio.get_running_loop()
    listener.setblocking(False)

    def on_exit(rank: LocalRank, pidfd: int) -> None:
        rank.note_exit(time.monotonic_ns())
        loop.remove_reader(pidfd)
        os.close(pidfd)

    def admit(fds: list[int]) -> None:
        rank = LocalRank(fds[0], fds[1] if len(fds) > 1 else None)
        jobs.adopt(rank, time.monotonic_ns())
        if rank.pidfd is not None:
            fds.remove(rank.pidfd)
            loop.add_reader(rank.pidfd, on_exit, rank, rank.pidfd)

    def on_visitor() -> None:
        fds: list[int] = []
        with suppress(OSError, Refused, TypeError, ValueError), listener.accept()[0] as line:
            line.settimeout(SEND_SECONDS)
            shown, fds, _, _ = socket.recv_fds(line, 256, 2)
            if fds and secrets.compare_digest(shown, token.encode()):
                admit(fds)
        for fd in fds:
            os.close(fd)

    loop.add_reader(listener, on_visitor)
