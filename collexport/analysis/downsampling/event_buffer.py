"""Keeps one rank's recent events, packed to a fifth of their size, and reads them by their number."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from collexport.protocol.events import CallMetadata, Event, Group

Numbers = NDArray[np.int64]

# A table has a row for each field of Event, and one that says how far back the call's START is.
PHASE, TIME, FLAGS, BACKWARD, CALL, OPERATION, GROUP, DESCRIPTION, NBYTES, PEER, TAG, SEQUENCE = range(12)
BACK = len(Event._fields)
# This many events are unpacked at once.
PAGE = 32
_TYPES = (np.uint8, np.uint16, np.uint32, np.uint64)
_LIMITS = np.array([1, 2**8, 2**16, 2**32], np.uint64)


class Block:
    """The events of one batch. Each field takes only as many bytes as the range of its values needs."""

    def __init__(self, first: int, table: Numbers, descriptions: Mapping[int, CallMetadata]) -> None:
        self.first = first
        self.descriptions = descriptions
        self.times_ns = table[TIME].copy()
        self._least = table.min(axis=1, keepdims=True)
        spreads = (table.max(axis=1) - self._least[:, 0]).view(np.uint64)
        spreads[TIME] = 0
        widths = _LIMITS.searchsorted(spreads, "right").tolist()
        self._rows = [
            (row, (table[row] - self._least[row, 0]).astype(_TYPES[width - 1]))
            for row, width in enumerate(widths)
            if width
        ]

    def __len__(self) -> int:
        return len(self.times_ns)

    def table(self, part: slice) -> Numbers:
        times_ns = self.times_ns[part]
        table = np.zeros((BACK + 1, len(times_ns)), np.int64)
        for row, values in self._rows:
            table[row] = values[part]
        table += self._least
        table[TIME] = times_ns
        return table


class EventBuffer:
    """One rank's events, numbered from 0 as they come. Their times are on the common clock."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.end = 0  # the number of the next event
        self.groups = OrderedDict[int, Group]()
        self.call_kinds: set[Hashable] = set()  # the kinds of call that the rank has made
        self.partners: set[int] = set()  # the ranks with which it has exchanged messages
        self.open: dict[int, tuple[int, int]] = {}  # by call, the number and time of its START
        self._pages: dict[int, list[int]] = {}  # the unpacked events, by number

    @property
    def first(self) -> int:
        return self.blocks[0].first if self.blocks else self.end

    def append(self, table: Numbers, descriptions: Mapping[int, CallMetadata]) -> None:
        self.blocks.append(Block(self.end, table, descriptions))
        self.end += table.shape[1]

    def forget(self, before_ns: int) -> int:
        """Drops older events, except the last, where a long segment may have begun. Returns how many went."""
        first = self.first
        while len(self.blocks) > 1 and self.blocks[1].times_ns[0] < before_ns:
            del self.blocks[0]
        return self.first - first

    def number_at(self, time_ns: int) -> int:
        """Returns the number of the first event after that time."""
        for block in self.blocks:
            if block.times_ns[-1] > time_ns:
                return block.first + int(block.times_ns.searchsorted(time_ns, "right"))
        return self.end

    def __getitem__(self, number: int) -> list[int]:
        """The number must be in `range(first, end)`. The page that this unpacks stays until `repack`."""
        if number not in self._pages:
            block = self.blocks[bisect_right(self.blocks, number, key=attrgetter("first")) - 1]
            at = (number - block.first) // PAGE * PAGE
            self._pages.update(enumerate(block.table(slice(at, at + PAGE)).T.tolist(), block.first + at))
        return self._pages[number]

    def repack(self) -> None:
        self._pages.clear()

    def find(self, sequence: int) -> Iterator[tuple[list[int], CallMetadata | None]]:
        """Yields the events with this sequence number, on any group."""
        for block in self.blocks:
            table = block.table(slice(None))
            for event in table[:, table[SEQUENCE] == sequence].T.tolist():
                yield event, block.descriptions.get(event[DESCRIPTION])
