"""Opens connections to a hub or a shard. They ignore proxy variables, which are for the job's traffic."""

import http.client
import ssl
from urllib.parse import urlsplit

from collexport.protocol import wire

# A proxy or the server has closed a connection that was not in use.
CLOSED_WHILE_IDLE = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError)


class Endpoint:
    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self._parts = urlsplit(url)
        self._tls = ssl.create_default_context() if self._parts.scheme == "https" else None
        self.prefix = self._parts.path
        self.headers = {
            "Authorization": f"Bearer {token}",
            "Content-Type": "application/octet-stream",
            wire.VERSION_HEADER: wire.VERSION,
        }

    def connection(self, seconds: float) -> http.client.HTTPConnection:
        host, port = self._parts.hostname or "", self._parts.port
        if self._tls:
            return http.client.HTTPSConnection(host, port, timeout=seconds, context=self._tls)
        return http.client.HTTPConnection(host, port, timeout=seconds)
