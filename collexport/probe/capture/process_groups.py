"""Identifies the process groups of one `init_process_group`, and counts their sequence numbers."""

import hashlib
import itertools
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable

import torch.distributed as dist

from collexport.probe import torch_internals, user_annotations
from collexport.probe.capture.sequence_numbers import SequenceNumbers
from collexport.protocol.events import NEW_GROUP_KEY, Group

# Some jobs make groups without end. Beyond this many names, the oldest is forgotten.
MAX_NAMES = 4096


class GroupCounter:
    """Holds what the kernels know of one group and one of its backends."""

    def __init__(self, record: Group, ranks: list[int], group: dist.ProcessGroup | None) -> None:
        self.index = record.index_on_rank
        self.ranks = ranks
        self.name = "" if group is None else group.group_name
        self.numbers = SequenceNumbers()
        self.lacks_future: set[int] = set()  # the operations whose Work has no future
        self.streams: dict[Hashable, int] = {}  # the backend's own, by channel
        self.searches: set[Hashable] = set()  # for those streams
        self._record = record
        self.group_id = id(group)

    def describe(self) -> Group:
        # Only the id is kept: if another thread held the group for a moment, its destructor might run there.
        if name := user_annotations.group_names.get(self.group_id):
            self._record = self._record._replace(label=name)
        return self._record


class GroupRegistry:
    """Holds the groups weakly, or their stores and threads would outlive `destroy_process_group`."""

    def __init__(self, world_size: int) -> None:
        self.has_seen_foreign_group = False  # a call on a group that torch.distributed did not make
        self._world = list(range(world_size))
        self._counters: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[GroupCounter, GroupCounter]]
        self._counters = weakref.WeakKeyDictionary()
        self._name_uses: Counter[str] = Counter()
        self._next_index = itertools.count().__next__
        # All ranks must call `new_group` in the same order, so those calls count as a group's collectives.
        record = Group(self._next_index(), NEW_GROUP_KEY, "world", None)
        self.new_group = GroupCounter(record, self._world, None)
        self._by_index = weakref.WeakValueDictionary({self.new_group.index: self.new_group})

    def counter(self, group: dist.ProcessGroup, on_host: bool) -> GroupCounter | None:
        """Under `cpu:gloo,cuda:nccl` each backend has an order of its own, and so a count of its own."""
        counters = self._counters.get(group) or self._add(group)
        return counters and counters[on_host]

    def describe(self, indices: Iterable[int]) -> list[Group]:
        return [counter.describe() for index in indices if (counter := self._by_index.get(index))]

    def _add(self, group: dist.ProcessGroup) -> tuple[GroupCounter, GroupCounter] | None:
        ranks = torch_internals.global_ranks(group)
        if ranks is None:
            self.has_seen_foreign_group = True
            return None
        # Members agree on a group's name, since it is their prefix in the store. But other groups
        # may have the same name, and it may be used again after this one is destroyed.
        name = hashlib.sha256(f"{group.group_name} {ranks}".encode()).hexdigest()[:16]
        self._name_uses[name] += 1
        record = Group(
            self._next_index(),
            key=f"{name}/{self._name_uses[name]}",
            label=_label(group.group_desc, has_all_ranks=ranks == self._world),
            ranks=None if ranks == self._world else ranks,
            unseen=torch_internals.calls_so_far(group),
        )
        if len(self._name_uses) > MAX_NAMES:
            del self._name_uses[next(iter(self._name_uses))]
        host = device = GroupCounter(record, ranks, group)
        if len(set(torch_internals.backends(group).values())) > 1:
            record = record._replace(index_on_rank=self._next_index(), key=f"{record.key}/device")
            device = GroupCounter(record, ranks, group)
        self._by_index.update({host.index: host, device.index: device})
        return self._counters.setdefault(group, (device, host))


def _label(description: str, has_all_ranks: bool) -> str:
    """DeepSpeed, for one, trains on an unnamed copy of the default group."""
    if description in ("", "undefined", "default_pg"):
        return "world" if has_all_ranks else "other"
    return description.removeprefix("mesh_")
