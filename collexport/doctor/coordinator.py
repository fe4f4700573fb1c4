"""How the ranks take each step together. They talk through the store, since the links are in question."""

import json
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from collexport.doctor.launch import Launch
from collexport.doctor.timeout import within
from collexport.settings import join_address

T = TypeVar("T")

POLL_SECONDS = 0.02
# What a rank gets beyond a step's own limit, to say how the step went.
SLACK_SECONDS = 5


class StoreUnavailable(Exception):
    """The store or rank 0 does not answer. The message says which."""


class Coordinator:
    def __init__(self, launch: Launch, seconds: float) -> None:
        self._launch = launch
        self._seconds = seconds + SLACK_SECONDS
        self._store = self._ask(self._connect, seconds)
        self._steps = 0

    def store_for_backend(self) -> Any:
        """A client of its own, since a backend that hangs in one holds its lock."""
        return PrefixStore("backend", self._store.clone())

    def decide(self, answer: object, judge: Callable[[dict[int, Any]], object]) -> Any:
        """Rank 0 calls `judge` with the answers that come in time, and every rank gets what it returns."""
        self._steps += 1
        step = str(self._steps)
        self._ask(lambda: self._post(step, answer), self._seconds)
        if self._launch.rank == 0:
            decision = json.dumps(judge(self._ask(lambda: self._collect(step), self._seconds)))
            self._ask(lambda: self._store.set(step, decision), self._seconds)
            return json.loads(decision)
        # This rank may have had nothing to do, while rank 0 first used up its own time and then waited.
        if not self._ask(
            lambda: _until(lambda: self._store.check([step]), 2 * self._seconds), 2 * self._seconds
        ):
            raise StoreUnavailable("rank 0 does not answer")
        return json.loads(self._ask(lambda: self._store.get(step), self._seconds))

    def part(self, present: int) -> None:
        """The first rank to exit may take the store with it, before the others have read the last word."""

        def wait_for_all() -> None:
            self._store.add("parted", 1)
            _until(lambda: self._store.add("parted", 0) >= present, SLACK_SECONDS)
            self._store.add("gone", 1)
            if self._launch.rank == 0:
                _until(lambda: self._store.add("gone", 0) >= present, SLACK_SECONDS)

        with suppress(StoreUnavailable):
            self._ask(wait_for_all, SLACK_SECONDS)

    def _connect(self) -> Any:
        launch, patience = self._launch, self._seconds - SLACK_SECONDS
        serves = launch.rank == 0 and not launch.has_store
        # torch would print a stack trace for each try.
        if not (serves or _until(self._is_listening, patience)):
            raise ConnectionError("nothing listens there, or the way is barred")
        timeout = timedelta(seconds=patience)
        store = TCPStore(launch.host, launch.port, None, serves, timeout, wait_for_workers=False)
        # A launcher's store may have served an earlier checkup.
        return PrefixStore(f"collexport/doctor/{store.add(f'collexport/doctor/of/{launch.rank}', 1)}", store)

    def _is_listening(self) -> bool:
        with suppress(OSError), socket.create_connection((self._launch.host, self._launch.port), 2):
            return True
        return False

    def _post(self, step: str, answer: object) -> None:
        self._store.set(f"{step}/{self._launch.rank}", json.dumps(answer))
        self._store.add(f"{step}/count", 1)

    def _collect(self, step: str) -> dict[int, Any]:
        ranks = list(range(self._launch.size))
        if not _until(lambda: self._store.add(f"{step}/count", 0) == len(ranks), self._seconds):
            ranks = [rank for rank in ranks if self._store.check([f"{step}/{rank}"])]
        answers = self._store.multi_get([f"{step}/{rank}" for rank in ranks])
        return dict(zip(ranks, map(json.loads, answers), strict=True))

    def _ask(self, question: Callable[[], T], seconds: float) -> T:
        try:
            return within(seconds + SLACK_SECONDS, question)
        except (OSError, RuntimeError) as error:
            address = join_address(self._launch.host, self._launch.port)
            reason = str(error).partition("\n")[0]
            raise StoreUnavailable(f"the store at {address} cannot be used ({reason})") from error


def _until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := bool(condition())) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return holds
