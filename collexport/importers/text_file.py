"""Streams the text of a file that may be gzipped, huge or cut off."""

import codecs
import gzip
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from collexport.reader_types import UnreadableInput

# This holds for a file's unpacked size. The largest logs and traces that users bring have a few gigabytes.
MAX_BYTES = 32 * 2**30
BLOCK_BYTES = 2**18
HEAD_BYTES = 2**13


class TextFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_cut_off = False  # its gzip stream ends early, or is damaged from some point on

    def head(self) -> str:
        return next(self.blocks(size=HEAD_BYTES), "")

    def blocks(
        self, on_read: Callable[[int], None] = lambda _: None, size: int = BLOCK_BYTES
    ) -> Iterator[str]:
        """Yields the text in pieces. `on_read` gets the number of bytes that have been read from the disk."""
        decoder, total = None, 0
        for data, position in self._unpacked(size):
            if decoder is None:
                is_utf16 = data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
                decoder = codecs.getincrementaldecoder("utf-16" if is_utf16 else "utf-8-sig")("replace")
            if (total := total + len(data)) > MAX_BYTES:
                raise _too_large(self.path)
            on_read(position)
            yield decoder.decode(data)

    def _unpacked(self, size: int) -> Iterator[tuple[bytes, int]]:
        with open(self.path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            try:
                while data := stream.read1(size):  # `read` would lose all that comes before the damage
                    yield data, file.tell()
            except (EOFError, gzip.BadGzipFile, zlib.error):
                self.is_cut_off = True


def checked_size(path: Path) -> int:
    """Returns the file's size on disk, so that one which is too large is refused before any is read."""
    if (size := os.path.getsize(path)) > MAX_BYTES:
        raise _too_large(path)
    return size


def _too_large(path: Path) -> UnreadableInput:
    return UnreadableInput(
        f"{path} is too large: the limit is {MAX_BYTES >> 30} GiB unpacked. "
        "Give the end of a log, or traces of fewer steps."
    )
