"""Lays out a rank's shared memory: a bounded queue of its events, and the metadata that they refer to.

A launcher kills all ranks moments after one dies, so the batch that matters most is never sent. The
node's agent maps this memory, and can read it after a death or during a silence.
"""

import json
import mmap
import os
import struct
import sysconfig
import threading
from array import array
from collections.abc import Callable
from typing import Any, Protocol

from collexport.protocol.events import CAPTURED_FIELDS, CallMetadata, metadata_from
from collexport.protocol.wire import parse_json

MAX_DESCRIPTIONS = 2048
# The native kernel describes a call with new shapes by the id of like metadata, and above it their number.
SHAPES_SHIFT = 40
BASE_MASK = (1 << SHAPES_SHIFT) - 1
SHAPE_SLOTS, SHAPE_SLOT_BYTES = 2048, 256
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

# Each record begins with its position in the stream plus one, which shows that it has been written.
_WIDTH = 1 + CAPTURED_FIELDS
_RECORD = struct.Struct(f"{_WIDTH}q")
# The memory begins with these words. Writers change the first two, and the reader the others.
DROPPED, HEAD, TAIL, SKIPPED = range(4)
_CURSOR_BYTES = 32
_SLOT_HEAD = struct.Struct("qq")  # number, length
# These are the number and the size of the slots for the rank itself, its groups, its metadata and shapes.
_SLOT_TABLES = ((1, 8192), (256, 1024), (MAX_DESCRIPTIONS, 512), (SHAPE_SLOTS, SHAPE_SLOT_BYTES))
RECORDS_AT = _CURSOR_BYTES + sum(slots * size for slots, size in _SLOT_TABLES)
SHAPES_AT = RECORDS_AT - SHAPE_SLOTS * SHAPE_SLOT_BYTES

EXIT_INFO = 1  # its number in `rank_info`, where 0 would be an empty slot


class Writer(Protocol):
    def put(self, *fields: int) -> None: ...


class MetadataSlots:
    """Stores numbered JSON values in fixed slots. New ones overwrite old ones; a long one is skipped."""

    def __init__(self, memory: mmap.mmap, offset: int, slots: int, size: int) -> None:
        self._memory, self._offset, self._slots, self._size = memory, offset, slots, size

    def put(self, number: int, value: object) -> None:
        text = json.dumps(value, separators=(",", ":")).encode()
        if len(text) <= self._size - _SLOT_HEAD.size:
            at = self._offset + number % self._slots * self._size
            self._memory[at : at + _SLOT_HEAD.size + len(text)] = _SLOT_HEAD.pack(number, len(text)) + text

    def get(self, number: int) -> Any:
        at = self._offset + number % self._slots * self._size
        slot = self._memory[at : at + self._size]
        found, length = _SLOT_HEAD.unpack_from(slot)
        try:
            return parse_json(slot[_SLOT_HEAD.size :][:length]) if found == number else None
        except ValueError:  # The slot is empty, or is being written.
            return None


class RingView:
    """Reads a ring, in any process that has mapped its memory."""

    def __init__(self, memory: mmap.mmap) -> None:
        self.memory = memory
        self._words = memoryview(memory).cast("q")
        self.capacity = (len(memory) - RECORDS_AT) // _RECORD.size
        tables, offset = [], _CURSOR_BYTES
        for slots, size in _SLOT_TABLES:
            tables.append(MetadataSlots(memory, offset, slots, size))
            offset += slots * size
        self.rank_info, self.groups, self.descriptions, self._shapes = tables

    @property
    def dropped(self) -> int:
        return self._words[DROPPED] + self._words[SKIPPED]

    def metadata(self, id: int) -> CallMetadata | None:
        if not (fields := self.descriptions.get(id & BASE_MASK)):
            return None
        if id <= BASE_MASK:
            return metadata_from(fields)
        shapes = self._shapes.get(id >> SHAPES_SHIFT)
        return None if shapes is None else metadata_from(fields)._replace(id=id, shapes=shapes)

    def read(self, position: int, limit: int) -> list["array[int]"]:
        """Return the unbroken run of written records from `position` on, as one column per field."""
        # The stamps come first, since a writer may finish a record while it is being copied.
        stamps = self._copy(position, min(limit, self.capacity), _WIDTH)
        count, expected = len(stamps), range(position + 1, position + 1 + len(stamps))
        if stamps != array("q", expected):
            count = next(i for i, stamp in enumerate(stamps) if stamp != expected[i])
        values = self._copy(position, count)
        return [values[field::_WIDTH] for field in range(1, _WIDTH)]

    def _copy(self, position: int, count: int, step: int = 1) -> "array[int]":
        """Return every `step`-th word of these records."""
        first, records = position % self.capacity * _WIDTH, self._words[RECORDS_AT // 8 :]
        end = first + count * _WIDTH
        values = array("q", records[first:end:step].tobytes())
        values.frombytes(records[: max(0, end - len(records)) : step].tobytes())
        return values


class Ring(RingView):
    """A lock-free queue with any number of writers and one reader.

    It holds no Python objects, so it adds nothing to the garbage collections that it helps to measure.
    """

    def __init__(self, capacity: int, origin: int = 0, max_drains: int = 1) -> None:
        """A slot that a writer has claimed but not filled is skipped after `max_drains` drains."""
        size = RECORDS_AT + capacity * _RECORD.size
        self.fd = -1  # anonymous memory, which cannot be handed over
        try:
            self.fd = os.memfd_create("collexport")
            os.ftruncate(self.fd, size)
        except (AttributeError, OSError):
            self.close()
        super().__init__(mmap.mmap(self.fd, size))
        self._words[HEAD] = self._words[TAIL] = origin
        self._max_drains, self._hole, self._drains_at_hole = max_drains, -1, 0
        self._own_writer = writer = _Writer(self.memory, self._words, capacity)
        self.writer: Writer = _LockedWriter(writer) if IS_FREE_THREADED else writer

    @property
    def position(self) -> int:
        return self._words[TAIL]

    def hand_over(self, new_writer: Callable[[mmap.mmap, int], Writer]) -> Writer:
        """Returns the C++ writer, which Python must use too from now on: its own relies on the GIL."""
        if (own := self._own_writer).successor is None:
            own.successor = new_writer(self.memory, self.capacity)
        self.writer = own.successor
        return self.writer

    def close(self) -> None:
        """Give up the descriptor. The memory lasts for as long as somebody refers to it."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def count_as_dropped(self, records: int) -> None:
        self._words[SKIPPED] += records

    def drain(self) -> list["array[int]"]:
        """Take out the records from `position` on."""
        claimed = self._words[HEAD] - self.position
        columns = self.read(self.position, claimed)
        self._words[TAIL] += len(columns[0])
        if len(columns[0]) < claimed:
            # A slot is claimed but not written. Its writer may lack a core, or Ctrl-C may have hit it.
            self._drains_at_hole = self._drains_at_hole + 1 if self._hole == self.position else 0
            self._hole = self.position
            if self._drains_at_hole >= self._max_drains:
                self._words[TAIL] += 1
                self._words[SKIPPED] += 1
        return columns


class _Writer:
    """Writes records under the protection of the GIL. The writer in native/ring.h needs none."""

    def __init__(self, memory: mmap.mmap, words: memoryview, capacity: int) -> None:
        self._memory, self._words, self._capacity = memory, words, capacity
        self.successor: Writer | None = None

    def put(self, *fields: int) -> None:
        # No call, no loop and, in Python 3.10, no jump may come between here and advancing the head:
        # those are the only places where the interpreter changes threads.
        words = self._words
        position = words[HEAD]
        if self.successor is None and position - words[TAIL] < self._capacity:
            words[HEAD] = position + 1
            at = RECORDS_AT + position % self._capacity * _RECORD.size
            _RECORD.pack_into(self._memory, at, position + 1, *fields)
        elif self.successor is None:
            words[DROPPED] += 1
        else:
            self.successor.put(*fields)


class _LockedWriter:
    """Keeps the writers apart on a Python without the GIL. A signal handler may write in mid-write."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._lock = writer, threading.RLock()

    def put(self, *fields: int) -> None:
        with self._lock:
            self._writer.put(*fields)
