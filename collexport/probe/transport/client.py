"""Posts batches to the hub. It ignores proxy variables, which are meant for the job's own traffic."""

import http.client
import socket
import ssl
from collections import deque
from contextlib import suppress
from dataclasses import replace
from time import monotonic_ns
from urllib.parse import urlencode, urlsplit

from collexport.probe.transport.discovery import Address
from collexport.probe.transport.sigterm import sigterm
from collexport.protocol import wire
from collexport.protocol.events import Batch, RankIdentity
from collexport.settings import join_address

REPLY_SECONDS = 5.0
MAX_REPLY_BYTES = 32 * 2**20
# The hub answers the old liveness request before it asks for a new one, so this short wait is enough.
RELEASE_SECONDS = 0.2
# A restarted hub gets this many of the latest batches with events again. They hold the calls that are
# still open, without which it could not see a hang that began before it did.
KEPT_BATCHES = 4
# This is all that a hub of protocol 1 answers to a batch of a later one.
_NO_SUCH_ROUTE = b'{"detail":"Not Found"}'


class HubError(Exception):
    """The hub did not take a batch."""


class VersionMismatch(HubError):
    """The hub has another protocol. The message names both versions."""


class _UnknownRank(ValueError):
    """The hub has restarted, and lacks this rank's earlier batches."""


class Client:
    def __init__(self, address: Address, first_reply_seconds: float) -> None:
        self.address = address
        self.peer: tuple[str, int] | None = None  # the hub's numeric address, once it has been reached
        self._socket: socket.socket | None = None  # the latest; `http.client` may close it on its own
        url = urlsplit(address.url)
        host, seconds = url.hostname or "", max(first_reply_seconds, REPLY_SECONDS)
        tls = ssl.create_default_context() if url.scheme == "https" else None
        self._connection, self._liveness = (
            http.client.HTTPSConnection(host, url.port, timeout=seconds, context=tls)
            if tls
            else http.client.HTTPConnection(host, url.port, timeout=seconds)
            for _ in range(2)
        )
        self._prefix = url.path
        self._headers = {
            "Authorization": f"Bearer {address.token}",
            "Content-Type": "application/octet-stream",
            wire.VERSION_HEADER: wire.VERSION,
        }
        self._echo: tuple[int, int] | None = None
        self._kept: deque[Batch] = deque(maxlen=KEPT_BATCHES)

    def send(self, batch: Batch, logged: str, etag: str) -> wire.Reply:
        self._headers[wire.RANKS_HEADER] = etag
        reused = self._connection.sock is not None
        try:
            try:
                reply = self._post(batch, logged)
            except _UnknownRank:
                del self._headers[wire.CONTINUES_HEADER]
                for earlier in self._kept:
                    self._post(earlier, logged)
                reply = self._post(batch, logged)
        except (OSError, http.client.HTTPException, TypeError, ValueError) as error:
            self._disconnect()
            # A proxy or the hub has closed an idle connection.
            if reused and isinstance(error, (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError)):
                return self.send(batch, logged, etag)
            raise HubError(str(error) or type(error).__name__) from error
        if wire.LABEL_HEADER in self._headers and len(batch.columns[0]):
            self._kept.append(batch)
        return reply

    def close(self) -> None:
        self._disconnect()
        self._liveness.close()

    def abandon(self) -> None:
        """Close a forked child's copies of the sockets, without the locks that another thread held."""
        for connection in (self._connection, self._liveness):
            if connection.sock is not None:
                connection.sock.close()

    def _disconnect(self) -> None:
        sigterm.release(self._socket)
        self._connection.close()

    def _connect(self) -> None:
        """Use a short timeout: a loading hub is slow to answer, but only a firewall is slow to accept."""
        reply_seconds, self._connection.timeout = self._connection.timeout, REPLY_SECONDS
        try:
            self._connection.connect()
        finally:
            self._connection.timeout = reply_seconds
        self._socket = connection = self._connection.sock
        connection.settimeout(reply_seconds)
        self.peer = connection.getpeername()[:2]
        if not isinstance(connection, ssl.SSLSocket):
            sigterm.notify_on(connection)

    def _post(self, batch: Batch, logged: str) -> wire.Reply:
        if self._connection.sock is None:
            self._connect()
        self._headers[wire.FROM_HEADER] = join_address(*self._connection.sock.getsockname()[:2])
        batch = replace(batch, got_sigterm=sigterm.got_sigterm())
        body = wire.encode_request(wire.Request(batch, monotonic_ns(), self._echo, logged))
        self._connection.request("POST", self._prefix + wire.INGEST_PATH, body, self._headers)
        response = self._connection.getresponse()
        received_ns = monotonic_ns()
        text = response.read(MAX_REPLY_BYTES)
        hub_version = response.getheader(wire.VERSION_HEADER)
        is_first_protocol = (response.status, text, hub_version) == (404, _NO_SUCH_ROUTE, None)
        if is_first_protocol or (response.status == wire.MISMATCH_STATUS and hub_version):
            self._disconnect()
            raise VersionMismatch(wire.mismatch_message(wire.VERSION, hub_version or wire.FIRST_VERSION))
        if response.status == wire.UNKNOWN_RANK_STATUS and wire.CONTINUES_HEADER in self._headers:
            raise _UnknownRank(f"HTTP {response.status}")
        if response.status != 200:
            raise ValueError(f"HTTP {response.status}: {text[:200].decode(errors='replace')!r}")
        reply = wire.decode_reply(text)
        self._echo = (reply.hub_ns, received_ns)
        self._connection.timeout = REPLY_SECONDS
        if self._connection.sock is not None:
            self._connection.sock.settimeout(REPLY_SECONDS)
        if label := response.getheader(wire.LABEL_HEADER):
            self._headers |= {wire.LABEL_HEADER: label, wire.CONTINUES_HEADER: "1"}
        if response.getheader(wire.LIVENESS_HEADER):
            self._renew_liveness_request(batch.source)
        return reply

    def _renew_liveness_request(self, source: RankIdentity) -> None:
        """Leave a request open. When it breaks off, a hub behind a proxy knows that this rank has died."""
        connection, query = self._liveness, urlencode({"rank": source.rank, "member": source.member})
        try:
            if connection.sock is not None:
                connection.sock.settimeout(RELEASE_SECONDS)
                connection.getresponse().read(MAX_REPLY_BYTES)
        except (OSError, http.client.HTTPException):
            connection.close()
        connection.timeout = REPLY_SECONDS
        with suppress(OSError, http.client.HTTPException):  # The hub will ask again.
            connection.request("POST", f"{self._prefix}{wire.LIVENESS_PATH}?{query}", b"", self._headers)
            return
        connection.close()
