"""Callbacks for groups and collectives, with the interface of PyTorch's former `torch.distributed._hooks`.

They work without `enable()`, and then start no process and open no port. Each registration returns
a handle with `remove()`. A hook that raises is logged once and harms nothing.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from collexport.probe.capture import callbacks
from collexport.probe.capture.callbacks import CollectiveStatus, Fingerprint, Handle
from collexport.probe.lifecycle import watch

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
else:
    ProcessGroup = Any

__all__ = [
    "COLLECTIVE_HOOK_TYPE",
    "PG_HOOK_TYPE",
    "CollectiveStatus",
    "Fingerprint",
    "Handle",
    "register_collective_end_hook",
    "register_collective_start_hook",
    "register_process_group_hook",
]

COLLECTIVE_HOOK_TYPE = Callable[[CollectiveStatus], object]
PG_HOOK_TYPE = Callable[[ProcessGroup, str], object]


def register_process_group_hook(hook: PG_HOOK_TYPE) -> Handle:
    """Call `hook(pg, pg_name)` for each new group that this rank belongs to, before its maker returns."""
    watch()
    return callbacks.on_process_group.add(hook)


def register_collective_start_hook(hook: COLLECTIVE_HOOK_TYPE) -> Handle:
    """Call `hook(status)` for each call's start. Collective hooks run in order, on one background thread."""
    watch()
    return callbacks.on_start.add(hook)


def register_collective_end_hook(hook: COLLECTIVE_HOOK_TYPE) -> Handle:
    """Call `hook(status)` for each call's end."""
    watch()
    return callbacks.on_end.add(hook)
