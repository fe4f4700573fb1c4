"""Runs an agent as a process of its own. Its standard input is the socket to which the ranks connect.

Its arguments are the cores to move to, if any.
"""

import asyncio
import ctypes
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from collexport.agent.agent import Agent, HubLink
from collexport.agent.ingest_client import IngestClient
from collexport.agent.uplink import Uplink
from collexport.protocol.events import STOP_SIGNALS
from collexport.protocol.local import Hello

# An agent that has been stopped continues by itself after this long, or it might outlive its job.
WATCHDOG_SECONDS = 15
_SIGEVENT, _ITIMERSPEC = struct.Struct("Pii48x"), struct.Struct("4l")


def main() -> None:
    if os.fork():  # This leaves the job without a child process that it did not start itself.
        os._exit(0)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # Copies of the job's sockets would hide a rank's death.
    for number in STOP_SIGNALS:  # A scheduler signals it with the job, whose end it must still report.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if cores := list(map(int, sys.argv[1:])):
        with suppress(OSError):  # A cgroup may allow none of them.
            os.sched_setaffinity(0, cores)
    asyncio.run(_run())
    os._exit(0)  # A thread may still be waiting for a driver that does not answer.


async def _run() -> None:
    with suppress(AttributeError, OSError):
        library, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        if (
            library.timer_create(
                time.CLOCK_MONOTONIC, _SIGEVENT.pack(0, signal.SIGCONT, 0), ctypes.byref(timer)
            )
            == 0
        ):
            _put_off_watchdog(library, timer)
    await Agent(socket.socket(fileno=os.dup(0)), _open_link).run(ends_with_ranks=True)


def _open_link(hello: Hello, on_orders: Callable[[], object]) -> HubLink:
    client = IngestClient(hello, on_orders)
    return HubLink(Uplink(client), lambda: client.sockets)


def _put_off_watchdog(library: ctypes.CDLL, timer: ctypes.c_void_p) -> None:
    library.timer_settime(timer, 0, _ITIMERSPEC.pack(WATCHDOG_SECONDS, 0, WATCHDOG_SECONDS, 0), None)
    asyncio.get_running_loop().call_later(1, _put_off_watchdog, library, timer)


if __name__ == "__main__":
    main()
