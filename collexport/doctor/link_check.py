"""Runs the steps of the link check, which every rank takes under a launcher."""

import os
import socket
from collections.abc import Callable, Sequence
from functools import partial

from collexport.doctor import link_findings, tcp_check
from collexport.doctor.coordinator import Coordinator, StoreUnavailable, call_with_timeout
from collexport.doctor.evaluation import Answers, Evaluator, RankSetup, StepResult
from collexport.doctor.launcher_env import Launch
from collexport.doctor.report import Checkup
from collexport.doctor.transfers import Transfers, default_backend
from collexport.network.host import Host
from collexport.network.interface_selection import BACKENDS, select_interfaces
from collexport.protocol.events import RankIdentity
from collexport.protocol.shared_memory_marker import NodeMarker
from collexport.protocol.wire import network_id
from collexport.settings import Settings

MAX_ERROR_LENGTH = 300


class LinkCheck:
    def __init__(self, launch: Launch, backend: str | None, seconds: float) -> None:
        self._launch = launch
        self._backend = backend or default_backend()
        self._seconds = seconds
        self._evaluator = Evaluator(launch.size, self._backend)
        self._transfers = Transfers(launch, self._backend)
        self._rails: Sequence[Sequence[int]] = ()

    def run(
        self, host: Host, settings: Settings, groups: Sequence[Sequence[int]], show: Callable[[Checkup], int]
    ) -> int:
        """Rank 0 calls `show`, and all ranks get its exit code. A rank that is cut off calls it by itself."""
        try:
            self._coordinator = Coordinator(self._launch, self._seconds)
            is_connected = self._check_setup(host, settings) and self._connect()
            if is_connected and self._pass_token() and self._measure_links():
                all(self._all_reduce(group) for group in (None, *groups))
            code, present = self._coordinator.decide(None, partial(self._finish, show))
        except StoreUnavailable as error:
            checkup = self._evaluator.conclude()
            checkup.error = f"rank {self._launch.rank} ({settings.node_name}) has given up: {error}"
            return show(checkup)
        self._coordinator.leave(present)
        return int(code)

    def _finish(self, show: Callable[[Checkup], int], answers: Answers) -> tuple[int, int]:
        return show(self._evaluator.conclude()), len(answers)

    def _check_setup(self, host: Host, settings: Settings) -> bool:
        rank, own = self._launch.rank, select_interfaces(host, BACKENDS)
        (tested,) = [choice for choice in own if choice.backend == self._backend]
        listener, marker = tcp_check.listen(tested.address), NodeMarker()
        source = RankIdentity(
            rank=rank,
            member="",
            node=settings.node_name,
            host=socket.gethostname(),
            pid=os.getpid(),
            clock="",
            capture="",
            memory=marker.token,
            is_node_given=settings.node is not None,
            network=network_id(),
        )
        address = listener.getsockname()[:2] if listener else None
        setup = RankSetup(vars(source), own, address, link_findings.megabits_of(tested.interface))
        try:
            plan = self._coordinator.decide(setup, self._evaluator.on_setup)
        finally:
            marker.release()
        if not plan:
            return False
        peers = {to: tuple(plan["listeners"][to]) for client, to in plan["pairs"] if client == rank}
        failures = tcp_check.failed_connections(peers, self._seconds)
        return bool(self._coordinator.decide(failures, self._evaluator.on_tcp_check))

    def _connect(self) -> bool:
        result = self._try(lambda: self._transfers.connect(self._coordinator.store_for_backend()))
        return bool(self._coordinator.decide(result, self._evaluator.on_connected))

    def _pass_token(self) -> bool:
        is_right, error = self._try(self._transfers.pass_token)
        result = StepResult([is_right, self._transfers.shifts], error)
        return bool(self._coordinator.decide(result, self._evaluator.on_token_passed))

    def _measure_links(self) -> bool:
        rounds, self._rails = self._coordinator.decide(None, lambda _: self._evaluator.plan_measurements())
        if not all(map(self._measure, rounds)):
            return False
        slow_pairs = self._coordinator.decide(None, lambda _: self._evaluator.links_to_remeasure())
        return all(self._measure([pair]) for pair in slow_pairs)

    def _measure(self, pairs: Sequence[Sequence[int]]) -> bool:
        result = StepResult()
        for source, destination in pairs:
            if self._launch.rank == source:
                is_rail = [source, destination] in map(list, self._rails)
                result = self._try(partial(self._transfers.measure, destination, is_rail))
            elif self._launch.rank == destination:
                result = self._try(partial(self._transfers.echo, source))
        return bool(self._coordinator.decide(result, partial(self._evaluator.on_measured, pairs=pairs)))

    def _all_reduce(self, group: Sequence[int] | None) -> bool:
        result = self._try(partial(self._transfers.check_all_reduce, group))
        return bool(self._coordinator.decide(result, partial(self._evaluator.on_all_reduce, group=group)))

    def _try(self, step: Callable[[], object]) -> StepResult:
        try:
            return StepResult(call_with_timeout(self._seconds, step))
        except Exception as error:
            return StepResult(error=str(error).strip().partition("\n")[0][:MAX_ERROR_LENGTH] or repr(error))
