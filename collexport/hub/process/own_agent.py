"""Runs the agent of the hub's node in the hub's own process, where it needs no connection."""

import socket
import time
from collections.abc import Callable, Sequence

from collexport.agent.agent import Agent, HubLink
from collexport.agent.parts import Part
from collexport.agent.uplink import Result, Uplink
from collexport.hub.api import limits, validation
from collexport.hub.jobs.ranks import IN_PROCESS
from collexport.hub.jobs.registry import Jobs
from collexport.protocol.local import Hello, HubError
from collexport.protocol.wire import Assignment


class _OwnHub:
    """Its methods run on the thread of the analysis."""

    def __init__(self, jobs: Jobs, on_orders: Callable[[], object]) -> None:
        self._jobs = jobs
        self._on_orders = on_orders

    def send(self, parts: Sequence[Part]) -> list[Result]:
        return list(map(self._take, parts))

    def release(self) -> None:
        """There is no connection to close."""

    def assignment(self, run_id: str, rank: int, problem: str) -> Assignment:
        return self._jobs.all[0].assignment(rank)

    def post_sums(self, assignment: Assignment, agent: str, take: Callable[[], bytes]) -> bytes:
        shard, now_ns = self._jobs.own_shard.shard, time.monotonic_ns()
        try:
            shard.listen(assignment.run_id, agent, self._on_orders, now_ns)
            return shard.take(validation.read_sums(take()), now_ns).encode()
        except limits.Refused as refusal:
            raise HubError(str(refusal)) from None

    def stop_listening(self) -> None:
        """An alert that comes later does no harm."""

    def _take(self, part: Part) -> Result:
        try:
            request = validation.read_request(part.encode(now_ns := time.monotonic_ns(), None))
            return self._jobs.reply(self._jobs.receive(request, now_ns, IN_PROCESS), request, now_ns)
        except limits.Refused as refusal:
            return HubError(str(refusal), "refused")
        except Exception as error:  # It must cost the other ranks nothing.
            return HubError(f"internal error in the hub: {error!r}")


async def run_agent(listener: socket.socket, jobs: Jobs) -> None:
    def open_link(hello: Hello, on_orders: Callable[[], object]) -> HubLink:
        return HubLink(Uplink(_OwnHub(jobs, on_orders)), list, jobs.executor)

    await Agent(listener, open_link).run(ends_with_ranks=False)
