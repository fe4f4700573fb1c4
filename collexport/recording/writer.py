"""Writes the files of one run's folder, and keeps their total size within the cap."""

import fcntl
import gzip
import json
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from collexport.recording.retention import EventFile, Retention
from collexport.recording.runs import MANIFEST, UNFINISHED, Manifest, manifest_bytes, segment_name

# The events are split over this many segment files, so that some can be deleted. A small file compresses
# badly, so under a small cap there are fewer.
SEGMENTS, FEWEST_SEGMENTS, SMALL_BYTES = 32, 8, 250_000
_GZIP = 16 + zlib.MAX_WBITS


class RunWriter:
    """Creates the folder, and locks it to show that its hub runs. Every method may raise OSError."""

    def __init__(self, path: Path, manifest: Manifest, cap_bytes: int) -> None:
        self._path = path
        self._cap_bytes = cap_bytes
        self._segment_bytes = max(cap_bytes // SEGMENTS, min(SMALL_BYTES, cap_bytes // FEWEST_SEGMENTS))
        self._closed: list[EventFile] = []
        self.retention = Retention()
        self.now_ns = self._begin_ns = (
            0  # the time of the latest tick, and that at which the open segment began
        )
        self._sizes = {MANIFEST: len(text := manifest_bytes(manifest))}
        self._number = 0
        path.mkdir(mode=0o700, parents=True)  # stacks and names are nobody else's business
        try:
            _write(path / MANIFEST, text)
        except OSError:
            (path / MANIFEST).unlink(missing_ok=True)  # pruning would not know it for ours
            path.rmdir()
            raise
        self._file: BinaryIO | None = None  # the open segment
        self._deflater = zlib.compressobj()
        self.open()

    def open(self) -> None:
        """Takes the lock. After `close`, this lets the recording go on in a new segment."""
        self._lock = os.open(self._path / MANIFEST, os.O_RDWR)
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def append(self, record: bytes) -> None:
        if self._file is None:
            self._file = open(self._path / segment_name(self._number), "xb", opener=_for_owner)  # noqa: SIM115
            self._deflater = zlib.compressobj(level=4, wbits=_GZIP)
            self._begin_ns = self.now_ns
        self._file.write(self._deflater.compress(record))
        if self._file.tell() >= self._segment_bytes:
            self._end_segment()
            self._make_room()

    def flush(self) -> None:
        """Makes all that has been appended so far survive the death of this process."""
        if self._file is not None:
            self._file.write(self._deflater.flush(zlib.Z_SYNC_FLUSH))
            self._file.flush()

    def replace(self, name: str, content: object) -> int:
        """Replaces a JSON file so that no reader sees only a part of it, and returns its size."""
        unfinished, text = (
            self._path / (name + UNFINISHED),
            content if isinstance(content, bytes) else json.dumps(content).encode(),
        )
        self._sizes[name] = _write(unfinished, gzip.compress(text, 4) if name.endswith(".gz") else text)
        unfinished.replace(self._path / name)
        self._make_room()
        return self._sizes[name]

    def close(self) -> None:
        try:
            self._end_segment()
        finally:
            os.close(self._lock)

    def _end_segment(self) -> None:
        if (file := self._file) is not None:
            self._file, self._number = None, self._number + 1
            with file:
                file.write(self._deflater.flush())
                self._closed.append(EventFile(Path(file.name), file.tell(), self._begin_ns, self.now_ns))

    def _make_room(self) -> None:
        """Leaves room for the open segment, which may outgrow its share, and for a copy of each JSON file."""
        room = self._cap_bytes - 2 * self._segment_bytes - 2 * sum(self._sizes.values())
        while len(self._closed) > 1 and sum(file.size for file in self._closed) > room:
            self._closed.remove(file := self.retention.least_needed(self._closed, room))
            file.path.unlink(missing_ok=True)


def _write(path: Path, content: bytes) -> int:
    with open(path, "wb", opener=_for_owner) as file:
        return file.write(content)


def _for_owner(path: str, flags: int) -> int:
    """The folder's mode alone would not protect a file that is moved out of it."""
    return os.open(path, flags, 0o600)
