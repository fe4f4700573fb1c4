"""The names that the user has given to process groups."""

import sys
import weakref
from typing import TYPE_CHECKING

from collexport.settings import MAX_NAME_LENGTH

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

given_names: dict[int, str] = {}  # by the group's id()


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
    if id(group) not in given_names:
        weakref.finalize(group, given_names.pop, id(group), None)
    given_names[id(group)] = name
