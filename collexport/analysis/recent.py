"""A mapping for things that come and go without notice, such as a job's temporary process groups."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

MAX_ENTRIES = 1024


class Recent(dict[K, V]):
    """Keeps only the `MAX_ENTRIES` keys that were assigned last."""

    def __setitem__(self, key: K, value: V) -> None:
        self.pop(key, None)
        super().__setitem__(key, value)
        if len(self) > MAX_ENTRIES:
            del self[next(iter(self))]
