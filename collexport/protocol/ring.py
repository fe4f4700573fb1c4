"""A rank's shared memory: the bounded queue of its events, and the notes that explain them.

A launcher kills all ranks moments after one dies, so the batch that matters most is never sent.
A hub on the same node maps this memory, and can read it after a death or during a silence.
"""

import json
import mmap
import os
import struct
from array import array
from typing import Any, Protocol

from collexport.protocol.events import CAPTURED_FIELDS
from collexport.protocol.json_codec import parse_json

MAX_DESCRIPTIONS = 2048

# Each record begins with its position in the stream plus one, which shows that it has been written.
_WIDTH = 1 + CAPTURED_FIELDS
_RECORD = struct.Struct(f"{_WIDTH}q")
# The memory begins with these words. Writers change the first two, and the reader the others.
DROPPED, HEAD, TAIL, SKIPPED = range(4)
_CURSOR_BYTES = 32
_NOTE_HEAD = struct.Struct("qq")  # number, length
# Slots and their size, of the boards for the rank itself, its groups and its descriptions.
_BOARDS = ((2, 8192), (256, 1024), (MAX_DESCRIPTIONS, 512))
RECORDS_AT = _CURSOR_BYTES + sum(slots * size for slots, size in _BOARDS)

IDENTITY, FAREWELL = range(2)  # the notes on the board `about`


class Writer(Protocol):
    def put(self, *fields: int) -> None: ...


class MetadataSlots:
    """Numbered JSON notes in fixed slots. Later ones overwrite earlier ones; a long one is left out."""

    def __init__(self, memory: mmap.mmap, offset: int, slots: int, size: int) -> None:
        self._memory, self._offset, self._slots, self._size = memory, offset, slots, size

    def put(self, number: int, note: object) -> None:
        text = json.dumps(note, separators=(",", ":")).encode()
        if len(text) <= self._size - _NOTE_HEAD.size:
            at = self._offset + number % self._slots * self._size
            self._memory[at : at + _NOTE_HEAD.size + len(text)] = _NOTE_HEAD.pack(number, len(text)) + text

    def get(self, number: int) -> Any:
        at = self._offset + number % self._slots * self._size
        slot = self._memory[at : at + self._size]
        found, length = _NOTE_HEAD.unpack_from(slot)
        try:
            return parse_json(slot[_NOTE_HEAD.size :][:length]) if found == number else None
        except ValueError:  # empty, or being written
            return None


class RingView:
    """What any process that has the memory can read."""

    def __init__(self, memory: mmap.mmap) -> None:
        self.memory = memory
        self._words = memoryview(memory).cast("q")
        self.capacity = (len(memory) - RECORDS_AT) // _RECORD.size
        boards, offset = [], _CURSOR_BYTES
        for slots, size in _BOARDS:
            boards.append(MetadataSlots(memory, offset, slots, size))
            offset += slots * size
        self.about, self.groups, self.descriptions = boards

    @property
    def dropped(self) -> int:
        return self._words[DROPPED] + self._words[SKIPPED]

    def read(self, position: int, limit: int) -> list["array[int]"]:
        """The unbroken run of written records from `position` on, as one column per field."""
        # Twice, since a writer may finish a record while it is being copied.
        stamps = self._copy(position, min(limit, self.capacity))[::_WIDTH]
        count, expected = len(stamps), range(position + 1, position + 1 + len(stamps))
        if stamps != array("q", expected):
            count = next(i for i, stamp in enumerate(stamps) if stamp != expected[i])
        values = self._copy(position, count)
        return [values[field::_WIDTH] for field in range(1, _WIDTH)]

    def _copy(self, position: int, count: int) -> "array[int]":
        first = position % self.capacity
        at, wrapped = RECORDS_AT + first * _RECORD.size, max(0, first + count - self.capacity)
        values = array("q", self.memory[at : at + count * _RECORD.size])
        values.frombytes(self.memory[RECORDS_AT : RECORDS_AT + wrapped * _RECORD.size])
        return values


class Ring(RingView):
    """Any number of writers, one reader, no lock.

    It holds no Python objects, so it adds nothing to the heap whose collection we measure.
    """

    def __init__(self, capacity: int, origin: int = 0, patience: int = 1) -> None:
        """A writer that has claimed a slot gets `patience` drains to fill it."""
        size = RECORDS_AT + capacity * _RECORD.size
        self.fd = -1  # anonymous memory, which cannot be handed over
        try:
            self.fd = os.memfd_create("collexport")
            os.ftruncate(self.fd, size)
        except (AttributeError, OSError):
            self.close()
        super().__init__(mmap.mmap(self.fd, size))
        self._words[HEAD] = self._words[TAIL] = origin
        self._patience, self._hole, self._drains_at_hole = patience, -1, 0
        self.writer: Writer = _Writer(self.memory, self._words, capacity)

    @property
    def position(self) -> int:
        return self._words[TAIL]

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
            if self._drains_at_hole >= self._patience:
                self._words[TAIL] += 1
                self._words[SKIPPED] += 1
        return columns


class _Writer:
    """It relies on the GIL. collexport/native/ring_writer.h has the one that does not."""

    def __init__(self, memory: mmap.mmap, words: memoryview, capacity: int) -> None:
        self._memory, self._words, self._capacity = memory, words, capacity

    def put(self, *fields: int) -> None:
        # No call, no loop and, in Python 3.10, no jump may come between reading and advancing the head:
        # those are the only places where the interpreter changes threads.
        words = self._words
        position = words[HEAD]
        if position - words[TAIL] < self._capacity:
            words[HEAD] = position + 1
            at = RECORDS_AT + position % self._capacity * _RECORD.size
            _RECORD.pack_into(self._memory, at, position + 1, *fields)
        else:
            words[DROPPED] += 1
