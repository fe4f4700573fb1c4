"""Posts a node's sums to its shard, and keeps a request open there that is answered when there are orders."""

import http.client
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlencode

from collexport.agent.connections import CLOSED_WHILE_IDLE, Endpoint
from collexport.protocol import wire
from collexport.protocol.local import HubError

# The ranks wait for their replies meanwhile.
REPLY_SECONDS = 3.0
RETRY_SECONDS = 1.0
MAX_ANSWER_BYTES = 64 * 2**20


class ShardClient:
    """`on_orders` is called on a thread of its own."""

    def __init__(self, endpoint: Endpoint, run_id: str, agent: str, on_orders: Callable[[], object]) -> None:
        self.key = endpoint.url, run_id
        self._endpoint = endpoint
        self._connection = endpoint.connection(REPLY_SECONDS)
        self._listening = endpoint.connection(wire.WATCH_SECONDS + 2 * REPLY_SECONDS)
        self._orders_path = (
            f"{endpoint.prefix}{wire.ORDERS_PATH}?{urlencode({'run': run_id, 'agent': agent})}"
        )
        self._closed = threading.Event()
        self._thread: threading.Thread | None = threading.Thread(
            target=self._listen, args=(on_orders,), daemon=True
        )

    @property
    def sockets(self) -> list[socket.socket]:
        """The shard takes the end of this connection for the end of the node."""
        return [sock] if (sock := self._listening.sock) is not None and sock.fileno() >= 0 else []

    def post(self, take: Callable[[], bytes]) -> bytes:
        try:
            if not (is_reused := self._connection.sock is not None):
                self._connection.connect()
            body = take()
            try:
                response = self._request(body)
            except CLOSED_WHILE_IDLE:
                if not is_reused:
                    raise
                self._connection.close()
                response = self._request(body)
            answer = response.read(MAX_ANSWER_BYTES)
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            raise HubError(f"{self._endpoint.url}: {error or type(error).__name__}", "unreachable") from None
        if response.status != 200:
            self._connection.close()
            raise HubError(f"HTTP {response.status}")
        if self._thread is not None:
            self._thread.start()
            self._thread = None
        return answer

    def close(self) -> None:
        self._closed.set()
        self._connection.close()

    def _request(self, body: bytes) -> http.client.HTTPResponse:
        self._connection.request("POST", self._endpoint.prefix + wire.SUMS_PATH, body, self._endpoint.headers)
        return self._connection.getresponse()

    def _listen(self, on_orders: Callable[[], object]) -> None:
        """It ends only between two requests, where a closed connection means nothing."""
        while not self._closed.is_set():
            status = None
            with suppress(OSError, http.client.HTTPException):
                self._listening.request("POST", self._orders_path, b"", self._endpoint.headers)
                (response := self._listening.getresponse()).read()
                status = response.status
            if status == 200:
                on_orders()
            elif status != 204:
                self._listening.close()
                self._closed.wait(RETRY_SECONDS)
        self._listening.close()
