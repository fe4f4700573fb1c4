"""Finds out which members of a group share memory with a given member."""

import os
import secrets
import sys
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from collexport.probe.log import error_text, warn
from collexport.protocol.shared_memory_marker import SHARED_MEMORY, TOKEN_BYTES

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def same_node(group: "ProcessGroup | None" = None, source_rank: int = 0) -> list[bool]:
    """Return, for each member of `group`, whether it shares memory with the member `source_rank`.

    This is a collective, and needs no `enable()`. `source_rank` counts within the group. A rank outside
    the group may pass what `new_group` gave it, and gets an empty list.
    """
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized():
        raise RuntimeError("collexport.same_node() is a collective: call init_process_group first.")
    import torch

    from collexport.probe.torch_internals import device_of

    group = dist.group.WORLD if group is None else group
    if (rank := dist.get_rank(group)) < 0:
        return []
    size, device = dist.get_world_size(group), device_of(group)
    if source_rank not in range(size):
        raise ValueError(
            f"source_rank={source_rank!r} is not allowed: the group has members 0 to {size - 1}."
        )

    with ExitStack() as cleanup:
        # The segment's name, and then the token in it.
        secret = secrets.token_bytes(2 * TOKEN_BYTES)
        if rank == source_rank:
            _write(secret, cleanup)
        shown = torch.tensor(list(secret), dtype=torch.uint8, device=device)
        dist.broadcast(shown, dist.get_global_rank(group, source_rank), group)
        answers = torch.zeros(size, dtype=torch.int32, device=device)
        answers[rank] = rank == source_rank or _can_read(bytes(shown.tolist()))
        dist.all_reduce(answers, group=group)
        return [bool(answer) for answer in answers.tolist()]  # this waits for the device, before the cleanup


def _write(secret: bytes, cleanup: ExitStack) -> None:
    """This avoids `multiprocessing.shared_memory`, whose tracker is a process, and warns at exit."""
    try:
        with open(os.open(_path(secret), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as segment:
            cleanup.callback(_remove, secret)
            segment.write(secret[TOKEN_BYTES:])
    except Exception as error:  # the others are waiting for this rank
        warn(f"same_node could not write to {SHARED_MEMORY} ({error_text(error)}), so no rank shares it.")


def _can_read(secret: bytes) -> bool:
    try:
        try:
            fd = os.open(_path(secret), os.O_RDONLY)
        except OSError:
            return False
        with open(fd, "rb") as segment:
            return segment.read(TOKEN_BYTES) == secret[TOKEN_BYTES:]
    except Exception as error:
        warn(f"same_node could not read {SHARED_MEMORY} ({error_text(error)}), so this rank counts as apart.")
        return False


def _remove(secret: bytes) -> None:
    with suppress(OSError):
        os.unlink(_path(secret))


def _path(secret: bytes) -> str:
    return f"{SHARED_MEMORY}/collexport-{secret[:TOKEN_BYTES].hex()}"
