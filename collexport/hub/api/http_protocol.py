"""Limits a request's headers, its duration and its read-ahead, none of which uvicorn bounds."""

import asyncio
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from collexport.hub.api import limits

# Thousands of ranks may be waiting for a body slot, each with its first read in memory.
FIRST_READ_BYTES = 16 * 2**10
LATER_READ_BYTES = 256 * 2**10


class Connection(HttpToolsProtocol):
    """An HTTP connection that calls `on_closed` with the peer's address, unless the hub has aborted it."""

    def __init__(self, *arguments: Any, on_closed: Callable[[object], None], **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._on_closed = on_closed
        self._is_aborted = False
        self._head_bytes: int | None = 0  # None within a body
        self._overdue: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._read_at_once(FIRST_READ_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timing()
        if not self._is_aborted:
            self._on_closed(self.client)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) >= limits.HTTP_HEADER_BYTES.most:
            text = str(refusal := limits.HTTP_HEADER_BYTES.refusal())
            head = f"HTTP/1.1 {refusal.status} Too Large\r\nConnection: close\r\nContent-Length: {len(text)}"
            self.transport.write(f"{head}\r\n\r\n{text}".encode())
            self._abort()

    def on_message_begin(self) -> None:
        self._overdue = self.loop.call_later(limits.ARRIVAL_SECONDS, self._abort)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._head_bytes = None
        self.flow.pause_reading()  # It resumes when the route asks for the body, or has answered.
        self._read_at_once(LATER_READ_BYTES)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._head_bytes = 0
        self._stop_timing()
        self._read_at_once(FIRST_READ_BYTES)

    def _read_at_once(self, size: int) -> None:
        self.transport.max_size = size  # type: ignore[attr-defined]  # of asyncio's own transports

    def _stop_timing(self) -> None:
        if self._overdue is not None:
            self._overdue.cancel()

    def _abort(self) -> None:
        self._is_aborted = True
        self.transport.abort()
