"""Keeps the ranks in step, with timeouts. It uses the store, since the backend's links are under test."""

import json
import math
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from collexport.doctor.launcher_env import Launch
from collexport.settings import join_address

T = TypeVar("T")

POLL_SECONDS = 0.02
# A rank gets this long beyond a step's own timeout to report its result.
SLACK_SECONDS = 5
# A call that hangs with the GIL held also blocks its timeout. SIGALRM ends the process this much later.
BACKSTOP_SECONDS = 10


class StoreUnavailable(Exception):
    """The store or rank 0 does not answer. The message says which."""


class Coordinator:
    def __init__(self, launch: Launch, seconds: float) -> None:
        self._launch = launch
        self._seconds = seconds + SLACK_SECONDS
        self._store = self._use_store(self._connect, seconds)
        self._steps = 0

    def store_for_backend(self) -> Any:
        """Return a separate client, since a backend that hangs inside a client holds that client's lock."""
        return PrefixStore("backend", self._store.clone())

    def decide(self, answer: object, evaluate: Callable[[dict[int, Any]], object]) -> Any:
        """Rank 0 calls `evaluate` with the answers that come in time, and every rank gets what it returns."""
        self._steps += 1
        step = str(self._steps)
        self._use_store(lambda: self._post(step, answer), self._seconds)
        if self._launch.rank == 0:
            decision = json.dumps(evaluate(self._use_store(lambda: self._collect(step), self._seconds)))
            self._use_store(lambda: self._store.set(step, decision), self._seconds)
            return json.loads(decision)
        # This rank may have had nothing to do, while rank 0 first used up its own time and then waited.
        seconds = 2 * self._seconds
        if not self._use_store(lambda: _wait_until(lambda: self._store.check([step]), seconds), seconds):
            raise StoreUnavailable("rank 0 does not answer")
        return json.loads(self._use_store(lambda: self._store.get(step), self._seconds))

    def leave(self, present: int) -> None:
        """Wait until all ranks have read the last decision, since the first to exit may stop the store."""

        def wait_for_all() -> None:
            self._store.add("parted", 1)
            _wait_until(lambda: self._store.add("parted", 0) >= present, SLACK_SECONDS)
            self._store.add("gone", 1)
            if self._launch.rank == 0:
                _wait_until(lambda: self._store.add("gone", 0) >= present, SLACK_SECONDS)

        with suppress(StoreUnavailable):
            self._use_store(wait_for_all, SLACK_SECONDS)

    def _connect(self) -> Any:
        launch, seconds = self._launch, self._seconds - SLACK_SECONDS
        is_server = launch.rank == 0 and not launch.has_store
        # torch would print a stack trace for each try.
        if not (is_server or _wait_until(self._is_listening, seconds)):
            raise ConnectionError("nothing listens there, or the way is barred")
        timeout = timedelta(seconds=seconds)
        store = TCPStore(launch.host, launch.port, None, is_server, timeout, wait_for_workers=False)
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
        if not _wait_until(lambda: self._store.add(f"{step}/count", 0) == len(ranks), self._seconds):
            ranks = [rank for rank in ranks if self._store.check([f"{step}/{rank}"])]
        answers = self._store.multi_get([f"{step}/{rank}" for rank in ranks])
        return dict(zip(ranks, map(json.loads, answers), strict=True))

    def _use_store(self, call: Callable[[], T], seconds: float) -> T:
        try:
            return call_with_timeout(seconds + SLACK_SECONDS, call)
        except (OSError, RuntimeError) as error:
            address = join_address(self._launch.host, self._launch.port)
            reason = str(error).partition("\n")[0]
            raise StoreUnavailable(f"the store at {address} cannot be used ({reason})") from error


def call_with_timeout(seconds: float, call: Callable[[], T]) -> T:
    """After a TimeoutError the call still runs on its thread, so end the process with `os._exit`."""
    outcome = futures.Future[T]()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    signal.alarm(math.ceil(seconds) + BACKSTOP_SECONDS)
    threading.Thread(target=run, daemon=True).start()
    futures.wait([outcome], seconds)
    signal.alarm(0)
    if not outcome.done():
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()


def _wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := bool(condition())) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return holds
