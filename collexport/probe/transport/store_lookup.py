"""Reads and writes the keys in the job's c10d store through which ranks find their hub."""

import select
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_PREFIX = "collexport/"
CONNECT_SECONDS = 2.0
# `check` ignores the store's timeout when the server is frozen, so nobody waits for it without a bound.
RELEASE_SECONDS = 1.0


class StoreLookup:
    """It is used at the start and after a hub has failed. Methods return None if the store is unreachable."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._clone: Any = None
        self._watch_socket: socket.socket | None = None
        self._in_use = threading.Lock()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        self.server: tuple[str, int] | None = (store.host, store.port) if hasattr(store, "host") else None
        self.path: str = getattr(store, "path", "")

    @property
    def is_gone(self) -> bool:
        return self._store is None

    def publish(self, topic: str, value: str) -> bool:
        return bool(self._use(lambda store: store.set(_PREFIX + topic, value) is None))

    def read(self, topic: str) -> str | None:
        key = _PREFIX + topic
        # `get` alone would block until the key exists.
        return self._use(lambda store: store.get(key).decode() if store.check([key]) else None)

    def agree(self, topic: str, proposal: str) -> str | None:
        """Return the proposal of the first rank that made one, so that no rank waits for another."""
        return self._use(lambda store: store.compare_set(_PREFIX + topic, "", proposal).decode())

    def is_first(self, topic: str) -> bool | None:
        """Return True on only one rank of the job."""
        return self._use(lambda store: bool(store.add(f"{_PREFIX}first/{topic}", 1) == 1))

    @contextmanager
    def on_training_thread(self) -> Iterator[None]:
        """Inside `init_process_group` the job's own client is idle, and quicker than a new one."""
        self._clone = self._store
        try:
            yield
        finally:
            self.close_connections()

    def close_connections(self) -> None:
        """Free the store server's connections until the next operation."""
        with self._in_use:
            self._disconnect()

    def release(self) -> None:
        """Drop the store for good. A reference that outlives the group makes the next `init` fail."""
        self._store = None
        if self._in_use.acquire(timeout=RELEASE_SECONDS):
            self._disconnect()
            self._in_use.release()

    def _use(self, operation: Callable[[Any], T]) -> T | None:
        with self._in_use:
            if self._store is None:
                return None
            try:
                self._require_server()
                if self._clone is None:
                    # The job's own client has one lock, which `new_group` holds while it waits.
                    self._clone = self._store.clone()
                return operation(self._clone)
            except TimeoutError:  # Many ranks are connecting at once.
                return None
            except (AttributeError, OSError, RuntimeError):
                self._store = None
                self._disconnect()
                return None

    def _require_server(self) -> None:
        """Asking a TCPStore whose server has gone prints a C++ stack trace, so look before asking."""
        if self.server is None:
            return
        if self._watch_socket is None:
            self._watch_socket = socket.create_connection(self.server, CONNECT_SECONDS)
        poller = select.poll()
        poller.register(self._watch_socket, select.POLLIN)
        if poller.poll(0):
            raise ConnectionError("the store has gone")

    def _disconnect(self) -> None:
        self._clone = None
        if self._watch_socket is not None:
            self._watch_socket.close()
            self._watch_socket = None
