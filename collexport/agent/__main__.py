"""Runs an agent as a process of its own. Its standard input is the socket to which the ranks connect.

Its arguments are the cores to move to, if any.
"""

import asyncio
import os
import signal
import socket
import sys
from contextlib import suppress

from collexport.agent.hub_client import HubClient
from collexport.agent.relay import Agent
from collexport.protocol.events import STOP_SIGNALS


def main() -> None:
    if os.fork():  # This leaves the job without a child process that it did not start itself.
        os._exit(0)
    for number in STOP_SIGNALS:  # A scheduler signals it with the job, whose end it must still report.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if cores := list(map(int, sys.argv[1:])):
        with suppress(OSError):  # A cgroup may allow none of them.
            os.sched_setaffinity(0, cores)
    asyncio.run(_run())
    os._exit(0)  # A thread may still be waiting for a driver that does not answer.


async def _run() -> None:
    await Agent(socket.socket(fileno=os.dup(0)), HubClient).run(ends_with_ranks=True)


if __name__ == "__main__":
    main()
