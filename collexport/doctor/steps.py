"""The steps that each rank takes under a launcher."""

import os
import socket
from collections.abc import Callable, Sequence
from functools import partial

from collexport.doctor import links, tcp_check
from collexport.doctor.coordinator import Coordinator, StoreUnavailable
from collexport.doctor.evaluation import Attempt, Introduction, Judge
from collexport.doctor.launch import Launch
from collexport.doctor.report import Checkup
from collexport.doctor.timeout import within
from collexport.doctor.transfers import Transfers, default_backend
from collexport.network.host import Host
from collexport.network.interface_selection import BACKENDS, choices
from collexport.protocol.events import RankIdentity
from collexport.protocol.node_marker import NodeMarker
from collexport.protocol.wire import network_id
from collexport.settings import Settings

MAX_ERROR_LENGTH = 300


class Examination:
    def __init__(self, launch: Launch, backend: str | None, seconds: float) -> None:
        self._launch = launch
        self._backend = backend or default_backend()
        self._seconds = seconds
        self._judge = Judge(launch.size, self._backend)
        self._transfers = Transfers(launch, self._backend)

    def run(
        self, host: Host, settings: Settings, groups: Sequence[Sequence[int]], show: Callable[[Checkup], int]
    ) -> int:
        """Rank 0 calls `show`, and all ranks get its exit code. A rank that is cut off calls it by itself."""
        try:
            self._council = Coordinator(self._launch, self._seconds)
            if self._meet(host, settings) and self._connect() and self._pass_token() and self._measure_ring():
                all(self._sum(group) for group in (None, *groups))
            code, present = self._council.decide(None, lambda here: [show(self._judge.conclude()), len(here)])
        except StoreUnavailable as error:
            checkup = self._judge.conclude()
            checkup.doubt = f"rank {self._launch.rank} ({settings.node_name}) has given up: {error}"
            return show(checkup)
        self._council.part(present)
        return int(code)

    def _meet(self, host: Host, settings: Settings) -> bool:
        rank, own = self._launch.rank, choices(host, BACKENDS)
        (tested,) = [choice for choice in own if choice.backend == self._backend]
        door, mark = tcp_check.open_door(tested.address), NodeMarker()
        source = RankIdentity(
            rank=rank,
            member="",
            node=settings.node_name,
            host=socket.gethostname(),
            pid=os.getpid(),
            clock="",
            capture="",
            memory=mark.token,
            is_node_given=settings.node is not None,
            network=network_id(),
        )
        told = Introduction(
            vars(source), own, door.getsockname()[:2] if door else None, links.megabits_of(tested.interface)
        )
        try:
            plan = self._council.decide(told, self._judge.roll_call)
        finally:
            mark.release()
        if not plan:
            return False
        doors = {to: tuple(plan["doors"][to]) for knocker, to in plan["pairs"] if knocker == rank}
        return bool(self._council.decide(tcp_check.knock(doors, self._seconds), self._judge.knocks))

    def _connect(self) -> bool:
        attempt = self._try(lambda: self._transfers.connect(self._council.store_for_backend()))
        return bool(self._council.decide(attempt, self._judge.connection))

    def _pass_token(self) -> bool:
        is_right, error = self._try(self._transfers.pass_token)
        return bool(
            self._council.decide(Attempt([is_right, self._transfers.shifts], error), self._judge.token)
        )

    def _measure_ring(self) -> bool:
        """In rounds in which no rank has two links to serve."""
        size = self._launch.size
        ring = [(rank, (rank + 1) % size) for rank in range(size)] if size > 1 else []
        rounds = [ring[:-1:2], ring[1::2], ring[-1:] * (size % 2)]
        if not all(self._measure(pairs) for pairs in rounds if pairs):
            return False
        suspects = self._council.decide(None, lambda _: self._judge.suspects())
        return all(self._measure([pair]) for pair in suspects)

    def _measure(self, pairs: Sequence[Sequence[int]]) -> bool:
        attempt = Attempt()
        for source, destination in pairs:
            if self._launch.rank == source:
                attempt = self._try(partial(self._transfers.measure, destination))
            elif self._launch.rank == destination:
                attempt = self._try(partial(self._transfers.echo, source))
        return bool(self._council.decide(attempt, partial(self._judge.measurements, pairs=pairs)))

    def _sum(self, group: Sequence[int] | None) -> bool:
        attempt = self._try(partial(self._transfers.sum, group))
        return bool(self._council.decide(attempt, partial(self._judge.sums, group=group)))

    def _try(self, step: Callable[[], object]) -> Attempt:
        try:
            return Attempt(within(self._seconds, step))
        except Exception as error:
            return Attempt(error=str(error).strip().partition("\n")[0][:MAX_ERROR_LENGTH] or repr(error))
