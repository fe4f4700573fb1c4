"""Implements `name_group` and `expect_wait`, with which the user's script annotates its job.

`import collexport` loads this module, so it must not import torch.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from collexport.settings import MAX_NAME_LENGTH

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

group_names: dict[int, str] = {}  # by the group's id()
open_blocks: list[None] = []  # one entry for each `with expect_wait()` that is open, on any thread
on_change: list[Callable[[], None]] = []  # called when such a block begins or ends


def name_group(group: "ProcessGroup | int | None", name: str) -> None:
    """Give a process group the name that reports, metrics and spans use. None means the default group.

    A rank outside the group may pass what `new_group` gave it, which does nothing.
    """
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(
            f"name={name!r} is not allowed: it must be a name of 1 to {MAX_NAME_LENGTH} characters."
        )
    dist = sys.modules.get("torch.distributed")
    if dist is not None and group is None:
        group = dist.group.WORLD
    if dist is not None and isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        return
    if dist is None or not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group={group!r} is no process group. For a DeviceMesh, pass mesh.get_group(dimension)."
        )
    if id(group) not in group_names:
        weakref.finalize(group, group_names.pop, id(group), None)
    group_names[id(group)] = name


@contextmanager
def expect_wait() -> Iterator[None]:
    """While this rank is inside, the others' waiting for it is neither a hang nor a straggler's cost."""
    open_blocks.append(None)
    try:
        _notify()
        yield
    finally:
        open_blocks.pop()
        _notify()


def _notify() -> None:
    for callback in on_change[:]:
        callback()
