"""Streams the events of a trace, and finds the few other keys that matter, which may come before or after."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import ijson

from collexport.importers.text_file import TextFile

# The other keys lie within this many bytes of either end. The groups of 100,000 ranks fit.
EDGE_BYTES = 4 * 2**20
_SIGNATURE = re.compile(
    r'\s*\{.*?"(?:traceEvents|schemaVersion|distributedInfo|deviceProperties)"\s*:', re.DOTALL
)
# Kineto does not escape the control characters in a name.
_WITHOUT_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)


def is_trace(head: str) -> bool:
    return bool(_SIGNATURE.match(head))


class TraceStream:
    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        self.is_cut_off = False  # it ends early, or is no valid JSON from some point on
        self._blocks = TextFile(path).blocks(on_read)
        self._head, self._tail, self._tail_bytes = bytearray(), deque[bytes](), 0

    def events(self) -> Iterator[Any]:
        """Fractions come as Decimals. With floats, the parser would refuse the 64-bit ids of calls."""
        try:
            yield from ijson.items(self, "traceEvents.item")
        except (ijson.JSONError, ArithmeticError, ValueError):
            self.is_cut_off = True

    def value_of(self, key: str) -> Any:
        """Returns the value of a top-level key, or None. Call this after the events have been read."""
        for data in (self._head, b"".join(self._tail)):
            if match := re.search(rb'(?<!\\)"%s"\s*:\s*' % key.encode(), data):
                with suppress(ValueError, RecursionError):
                    return json.JSONDecoder().raw_decode(data[match.end() :].decode(errors="replace"))[0]
        return None

    def read(self, size: int) -> bytes:
        """The parser calls this, and takes any number of bytes."""
        data = next(filter(None, self._blocks), "").encode().translate(_WITHOUT_CONTROLS) if size else b""
        if len(self._head) < EDGE_BYTES:
            self._head += data
            return data
        self._tail.append(data)
        self._tail_bytes += len(data)
        while self._tail_bytes > EDGE_BYTES:
            self._tail_bytes -= len(self._tail.popleft())
        return data
