"""Keeps a dictionary within a size, however many groups and tags a job goes through."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

MAX_ENTRIES = 1024


def put(entries: OrderedDict[K, V], key: K, value: V, limit: int = MAX_ENTRIES) -> V | None:
    """Stores the value as the most recent. Returns the value that had to make room for it, if any."""
    entries[key] = value
    entries.move_to_end(key)
    return entries.popitem(last=False)[1] if len(entries) > limit else None
