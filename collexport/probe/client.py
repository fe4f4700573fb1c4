"""One HTTP connection to the hub. It ignores proxy variables, which are meant for the job's own traffic."""

import http.client
import json
from time import monotonic_ns
from urllib.parse import urlsplit

from collexport.events import Batch
from collexport.probe.discovery import Address
from collexport.wire import INGEST_PATH, Reply, Request, encode_request

REPLY_SECONDS = 5.0
MAX_REPLY_BYTES = 32 * 2**20


class HubError(Exception):
    """The hub did not take a batch."""


class Client:
    def __init__(self, address: Address, first_reply_seconds: float) -> None:
        self.address = address
        url = urlsplit(address.url)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        self._connection = kind(url.hostname or "", url.port, timeout=max(first_reply_seconds, REPLY_SECONDS))
        self._path = url.path + INGEST_PATH
        self._headers = {
            "Authorization": f"Bearer {address.token}",
            "Content-Type": "application/octet-stream",
        }
        self._echo: tuple[int, int] | None = None

    def send(self, batch: Batch, logged: str) -> Reply:
        reused = self._connection.sock is not None
        try:
            return self._post(batch, logged)
        except (OSError, http.client.HTTPException, TypeError, ValueError) as error:
            self.close()
            if reused and isinstance(error, ConnectionError):  # a proxy or the hub closed an idle connection
                return self.send(batch, logged)
            raise HubError(str(error) or type(error).__name__) from error

    def close(self) -> None:
        self._connection.close()

    def abandon(self) -> None:
        """In a forked child: close our copy of the socket, without the locks that another thread held."""
        if self._connection.sock is not None:
            self._connection.sock.close()

    def _post(self, batch: Batch, logged: str) -> Reply:
        body = encode_request(Request(batch, monotonic_ns(), self._echo, logged))
        self._connection.request("POST", self._path, body, self._headers)
        response = self._connection.getresponse()
        received_ns = monotonic_ns()
        text = response.read(MAX_REPLY_BYTES)
        if response.status != 200:
            raise ValueError(f"HTTP {response.status}: {text[:200].decode(errors='replace')!r}")
        reply = Reply(**json.loads(text))
        self._echo = (reply.hub_ns, received_ns)
        self._connection.timeout = REPLY_SECONDS
        if self._connection.sock is not None:
            self._connection.sock.settimeout(REPLY_SECONDS)
        return reply
