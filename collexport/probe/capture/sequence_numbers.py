"""Numbers the calls of one group. collexport/native/sequence_numbers.h does the same without the GIL."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from collexport.protocol.events import MAX_TAGS, NO_PEER

ChannelKey = tuple[int, int, int]  # operation, peer and tag
COLLECTIVES: ChannelKey = (0, NO_PEER, 0)
ALL_MESSAGES: ChannelKey = (1, NO_PEER, 0)  # hooks number a group's messages together


class SequenceNumbers:
    """Counts from 0 on each channel. gloo's own numbers include messages, so they differ between ranks."""

    def __init__(self) -> None:
        self._untagged: dict[ChannelKey, int] = {}
        self._tagged = OrderedDict[ChannelKey, int]()  # the least recently used first
        self._native: Any = None
        self._lock = threading.RLock()  # a signal's handler may make a call too

    def take(self, channel: ChannelKey, count: int = 1) -> int:
        """Returns the first of the next `count` numbers."""
        with self._lock:
            if self._native is not None:
                first: int = self._native.take(channel, count)
            elif not channel[2]:
                self._untagged[channel] = (first := self._untagged.get(channel, 0)) + count
            else:
                self._tagged[channel] = (first := self._tagged.get(channel, 0)) + count
                self._tagged.move_to_end(channel)
                if len(self._tagged) > MAX_TAGS:
                    self._tagged.popitem(last=False)
            return first

    def hand_over(self, new_native: Callable[[], Any]) -> Any:
        """Returns the C++ object that counts for both kernels from now on."""
        with self._lock:
            if self._native is None:
                native = new_native()
                for channel, count in (self._untagged | self._tagged).items():
                    native.take(channel, count)
                self._native = native
            return self._native


Count = tuple[SequenceNumbers, ChannelKey]
