"""The process groups of one `init_process_group`, and their sequence numbers."""

import hashlib
import itertools
import weakref
from collections import Counter
from collections.abc import Iterable

import torch.distributed as dist

from collexport.events import Group
from collexport.probe import torch_internals

# Some jobs use a new tag for each message. Beyond this many, the oldest count is forgotten.
MAX_CHANNELS = 4096


class GroupCounter:
    """We count for ourselves: gloo's sequence numbers include send and recv, so they differ between ranks."""

    def __init__(self, index: int, ranks: list[int]) -> None:
        self.index = index
        self.ranks = ranks
        self.next_collective = itertools.count().__next__
        self.lacks_future: set[int] = set()  # operations
        self._channels: dict[tuple[int, int, int], itertools.count[int]] = {}

    def next_message(self, operation: int, peer: int, tag: int) -> int:
        channel = (operation, peer, tag)
        counter = self._channels.pop(channel, None) or itertools.count()
        self._channels[channel] = counter  # at the end, as the most recently used
        if len(self._channels) > MAX_CHANNELS:
            del self._channels[next(iter(self._channels))]
        return next(counter)


class Groups:
    """Holds no group alive: that would keep its store and its threads beyond `destroy_process_group`."""

    def __init__(self, world_size: int) -> None:
        self._world = list(range(world_size))
        self._counters: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupCounter]
        self._counters = weakref.WeakKeyDictionary()
        self._described: dict[int, Group] = {}
        self._name_uses: Counter[str] = Counter()
        self._next_index = itertools.count().__next__

    def counter(self, group: dist.ProcessGroup) -> GroupCounter | None:
        return self._counters.get(group) or self._add(group)

    def describe(self, indices: Iterable[int]) -> list[Group]:
        return [self._described[index] for index in indices]

    def _add(self, group: dist.ProcessGroup) -> GroupCounter | None:
        ranks = torch_internals.global_ranks(group)
        if ranks is None:
            return None
        # Members agree on a group's name, since it is their prefix in the store. But other groups
        # may have the same name, and it may be used again after this one is destroyed.
        name = hashlib.sha256(f"{group.group_name} {ranks}".encode()).hexdigest()[:16]
        self._name_uses[name] += 1
        counter = GroupCounter(self._next_index(), ranks)
        self._described[counter.index] = Group(
            counter.index,
            key=f"{name}/{self._name_uses[name]}",
            label=_label(group.group_desc),
            ranks=None if ranks == self._world else ranks,
        )
        return self._counters.setdefault(group, counter)


def _label(description: str) -> str:
    if description == "default_pg":
        return "world"
    return "other" if description in ("", "undefined") else description.removeprefix("mesh_")
