"""Runs the agent of the hub's node in the hub's own process, where it hands batches over directly."""

import socket
import time
from collections.abc import Sequence

from collexport.agent.agent import Agent
from collexport.agent.parts import Part
from collexport.hub.api import limits, validation
from collexport.hub.jobs.ranks import IN_PROCESS
from collexport.hub.jobs.registry import Jobs
from collexport.protocol.local import HubError
from collexport.protocol.wire import Reply


class _OwnHub:
    is_remote = False

    def __init__(self, jobs: Jobs) -> None:
        self.sockets: list[socket.socket] = []
        self._jobs = jobs

    async def exchange(self, parts: Sequence[Part]) -> list[Reply | HubError]:
        return list(map(self._take, parts))

    def _take(self, part: Part) -> Reply | HubError:
        try:
            request = validation.read_request(part.encode(now_ns := time.monotonic_ns(), None))
            return self._jobs.reply(self._jobs.receive(request, now_ns, IN_PROCESS), request, now_ns)
        except limits.Refused as refusal:
            return HubError(str(refusal), "refused")
        except Exception as error:  # It must cost the other ranks nothing.
            return HubError(f"internal error in the hub: {error!r}")


async def run_agent(listener: socket.socket, jobs: Jobs) -> None:
    await Agent(listener, lambda _: _OwnHub(jobs)).run(ends_with_ranks=False)
