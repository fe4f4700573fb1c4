"""The bounded queue between the threads that make events and the one that sends them."""

import mmap
import struct
from array import array

from collexport.events import CAPTURED_FIELDS

# Each record begins with its position in the stream, from 1, which shows that it has been written.
_WIDTH = 1 + CAPTURED_FIELDS
_RECORD = struct.Struct(f"{_WIDTH}q")


class Ring:
    """Plain records in a fixed block of memory: any number of writers, one reader, no lock.

    It holds no Python objects, so it adds nothing to the heap whose collection we measure.
    """

    def __init__(self, capacity: int) -> None:
        self.dropped = 0
        self._capacity = capacity
        self._memory = mmap.mmap(-1, capacity * _RECORD.size)
        self._head = 0
        self._tail = 0
        self._hole = -1

    def put(self, *fields: int) -> None:
        # No call and no loop may come between reading and advancing the head: those are the only
        # places where the interpreter changes threads.
        position = self._head
        if position - self._tail >= self._capacity:
            self.dropped += 1
            return
        self._head = position + 1
        _RECORD.pack_into(self._memory, position % self._capacity * _RECORD.size, position + 1, *fields)

    def drain(self) -> list["array[int]"]:
        """Take the records out, as one column per field."""
        count = self._head - self._tail
        first = self._tail % self._capacity
        wrapped = max(0, first + count - self._capacity)
        values = array("q", self._memory[first * _RECORD.size : (first + count) * _RECORD.size])
        values.frombytes(self._memory[: wrapped * _RECORD.size])

        stamps, expected = values[::_WIDTH], range(self._tail + 1, self._tail + 1 + count)
        if stamps == array("q", expected):
            self._tail += count
        else:
            count = next(i for i, stamp in enumerate(stamps) if stamp != expected[i])
            self._tail += count
            self._pass_hole()
        return [values[field : count * _WIDTH : _WIDTH] for field in range(1, _WIDTH)]

    def _pass_hole(self) -> None:
        """A slot is claimed but not written. Its writer gets until the next drain: Ctrl-C may have hit it."""
        if self._hole == self._tail:
            self._tail += 1
            self.dropped += 1
        else:
            self._hole = self._tail
