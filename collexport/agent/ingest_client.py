"""Posts a node's batches to the hub, and its sums to the shard that the hub names."""

import http.client
import json
import secrets
import socket
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from time import monotonic_ns
from urllib.parse import urlencode

from collexport.agent.connections import CLOSED_WHILE_IDLE, Endpoint
from collexport.agent.parts import Part
from collexport.agent.shard_client import ShardClient
from collexport.agent.uplink import UnknownRun
from collexport.protocol import wire
from collexport.protocol.local import REPLY_SECONDS, Failure, Hello, HubError
from collexport.settings import join_address

MAX_REPLY_BYTES = 32 * 2**20
# Batches are joined up to this size, since the hub reads only a few larger bodies at once.
MAX_JOINED_BYTES = 2**20
# The hub answers the old liveness request before it asks for a new one, so this short wait is enough.
RELEASE_SECONDS = 0.2
ASSIGNMENT_SECONDS = 1.0
# A restarted hub gets this many of each rank's latest batches with events again. They hold the calls that are
# still open, without which it could not see a hang that began before it did.
KEPT_BATCHES = 4
# This is all that a hub of protocol 1 answers to a batch of a later one.
_NO_SUCH_ROUTE = b'{"detail":"Not Found"}'


class _UnknownRank(HubError):
    """The hub has restarted, and lacks a rank's earlier batches."""


class IngestClient:
    """`on_orders` is called, on another thread, when the hub has orders for this node."""

    def __init__(self, hello: Hello, on_orders: Callable[[], object] = lambda: None) -> None:
        self._endpoint = endpoint = Endpoint(hello.hub_url, hello.hub_token)
        seconds = max(hello.first_reply_seconds, REPLY_SECONDS)
        self._connection, self._liveness = endpoint.connection(seconds), endpoint.connection(seconds)
        self._prefix = endpoint.prefix
        self._headers = endpoint.headers | {wire.AGENT_HEADER: secrets.token_hex(8)}
        self._on_orders = on_orders
        self._shard: ShardClient | None = None
        self._echo: tuple[int, int] | None = None
        self._kept = defaultdict[str, deque[Part]](lambda: deque(maxlen=KEPT_BATCHES))  # on a shared hub

    @property
    def sockets(self) -> list[socket.socket]:
        own = [each.sock for each in (self._connection, self._liveness) if each.sock is not None]
        return own + (self._shard.sockets if self._shard else [])

    def send(self, parts: Sequence[Part]) -> list[wire.Reply | HubError]:
        """Returns what has become of each part. One that the hub refuses costs the others nothing."""
        results: list[wire.Reply | HubError] = []
        try:
            for joined in self._joined(parts):
                results += self._send_joined(joined)
        except HubError as error:
            results += [error] * (len(parts) - len(results))
        return results

    def release(self) -> None:
        self._connection.close()
        self._liveness.close()
        self._kept.clear()

    def assignment(self, run_id: str, rank: int, problem: str) -> wire.Assignment:
        query = urlencode({"run": run_id, "rank": rank, "problem": problem[:200]})
        connection = self._endpoint.connection(ASSIGNMENT_SECONDS)
        try:
            connection.request(
                "POST", f"{self._prefix}{wire.SHARD_PATH}?{query}", b"", self._endpoint.headers
            )
            response = connection.getresponse()
            text = response.read(MAX_REPLY_BYTES)
        except (OSError, http.client.HTTPException) as error:
            raise HubError(str(error)) from None
        finally:
            connection.close()
        if response.status != 200:
            raise (UnknownRun if response.status == wire.UNKNOWN_RANK_STATUS else HubError)(
                str(response.status)
            )
        return wire.Assignment(*json.loads(text))

    def post_sums(self, assignment: wire.Assignment, agent: str, take: Callable[[], bytes]) -> bytes:
        url = assignment.url or self._endpoint.url
        if self._shard is None or self._shard.key != (url, assignment.run_id):
            self.stop_listening()
            endpoint = Endpoint(url, assignment.token) if assignment.url else self._endpoint
            self._shard = ShardClient(endpoint, assignment.run_id, agent, self._on_orders)
        return self._shard.post(take)

    def stop_listening(self) -> None:
        if self._shard is not None:
            self._shard.close()
            self._shard = None

    def close(self) -> None:
        self.release()
        self.stop_listening()

    def _joined(self, parts: Sequence[Part]) -> Iterator[list[Part]]:
        joined: list[Part] = []
        for part in parts:
            is_alike = joined and (joined[0].member in self._kept) == (part.member in self._kept)
            if joined and not (is_alike and sum(len(p.events) for p in (*joined, part)) <= MAX_JOINED_BYTES):
                yield joined
                joined = []
            joined.append(part)
        yield joined

    def _send_joined(self, parts: list[Part]) -> Sequence[wire.Reply | HubError]:
        try:
            return self._post(parts)
        except HubError as error:
            if error.failure != "refused":
                raise
            if len(parts) > 1:
                return [result for part in parts for result in self._send_joined([part])]
            # The exit of a rank whose run the hub has long forgotten must not bring that run back.
            is_late_exit = parts[0].is_observation and parts[0].batch["farewell"]
            if not isinstance(error, _UnknownRank) or is_late_exit:
                return [error]
        for earlier in self._kept.pop(parts[0].member):
            self._post([earlier])
        return self._post(parts)

    def _post(self, parts: Sequence[Part]) -> list[wire.Reply]:
        reused = self._connection.sock is not None
        try:
            return self._request(parts)
        except (OSError, http.client.HTTPException, ValueError) as error:
            self._connection.close()
            if reused and isinstance(error, CLOSED_WHILE_IDLE):
                return self._post(parts)
            failure: Failure = "unreachable" if isinstance(error, OSError) else "other"
            raise HubError(str(error) or type(error).__name__, failure) from None

    def _connect(self) -> None:
        """Use a short timeout: a loading hub is slow to answer, but only a firewall is slow to accept."""
        reply_seconds, self._connection.timeout = self._connection.timeout, REPLY_SECONDS
        try:
            self._connection.connect()
        finally:
            self._connection.timeout = reply_seconds
        self._connection.sock.settimeout(reply_seconds)
        self._headers[wire.FROM_HEADER] = join_address(*self._connection.sock.getsockname()[:2])

    def _request(self, parts: Sequence[Part]) -> list[wire.Reply]:
        if self._connection.sock is None:
            self._connect()
        bodies = [part.encode(monotonic_ns(), self._echo) for part in parts]
        headers = self._headers | {wire.PARTS_HEADER: ",".join(str(len(body)) for body in bodies)}
        if continues := parts[0].member in self._kept:
            headers[wire.CONTINUES_HEADER] = "1"
        self._connection.request("POST", self._prefix + wire.INGEST_PATH, b"".join(bodies), headers)
        response = self._connection.getresponse()
        received_ns, text = monotonic_ns(), response.read(MAX_REPLY_BYTES)
        if response.status != 200:
            self._connection.close()
            raise _error_of(response, text, continues)
        replies = wire.decode_replies(text, len(parts))
        self._echo = (replies[0].hub_ns, received_ns)
        self._connection.timeout = REPLY_SECONDS
        if self._connection.sock is not None:
            self._connection.sock.settimeout(REPLY_SECONDS)
        if label := response.getheader(wire.LABEL_HEADER):
            self._headers[wire.LABEL_HEADER] = label
            for part in parts:
                is_wanted = not part.is_observation and 0 < len(part.events) <= MAX_JOINED_BYTES
                self._kept[part.member].extend([part] * is_wanted)
        if response.getheader(wire.LIVENESS_HEADER):
            self._renew_liveness_request(parts[0])
        return replies

    def _renew_liveness_request(self, part: Part) -> None:
        """Leave a request open. When it breaks off, a hub behind a proxy knows that this node has gone."""
        connection = self._liveness
        query = urlencode({"rank": part.rank, "member": part.member})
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


def _error_of(response: http.client.HTTPResponse, text: bytes, continues: bool) -> HubError:
    status, hub_version = response.status, response.getheader(wire.VERSION_HEADER)
    is_first_protocol = (status, text, hub_version) == (404, _NO_SUCH_ROUTE, None)
    if is_first_protocol or (status == wire.MISMATCH_STATUS and hub_version):
        return HubError(wire.mismatch_message(wire.VERSION, hub_version or wire.FIRST_VERSION), "version")
    kind = _UnknownRank if status == wire.UNKNOWN_RANK_STATUS and continues else HubError
    reason = f"HTTP {status}: {text[:200].decode(errors='replace')!r}"
    return kind(reason, "refused" if status in wire.STATUSES_OF_PARTS else "other")
