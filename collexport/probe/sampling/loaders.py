"""Follows the DataLoaders that have workers: when they start those, and how busy the workers are."""

import weakref
from collections import deque
from contextlib import suppress
from time import monotonic_ns
from typing import Any

from collexport.probe.torch_internals import loader_tasks

MAX_UNSENT = 1024


class Loaders:
    def __init__(self) -> None:
        # A proxy never makes our thread the last owner of an iterator, which would then end its workers.
        self._iterators: dict[int, Any] = {}
        self._starts: deque[int] = deque(maxlen=MAX_UNSENT)

    def note_start(self, iterator: object) -> None:
        self._starts.append(monotonic_ns())
        key = id(iterator)
        self._iterators[key] = weakref.proxy(iterator, lambda _: self._iterators.pop(key, None))

    def take_starts(self) -> list[int]:
        return [self._starts.popleft() for _ in range(len(self._starts))]

    def busy_share(self) -> float | None:
        """Returns the share of the workers that have a batch to make, for the busiest loader if any."""
        shares = []
        for iterator in list(self._iterators.values()):
            with suppress(AttributeError, ReferenceError):  # it is not set up yet, or is gone
                unfinished, workers = loader_tasks(iterator)
                shares.append(round(min(max(0, unfinished) / workers, 1.0), 2))
        return max(shares, default=None)


loaders = Loaders()
