"""Every private part of torch that the probe touches. Checked on torch 2.13."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
_c10d: Any = distributed_c10d

# Kernels sit at BackendSelect, which no thread-local state switches off, and pass on to the keys below.
KERNEL_KEY = "BackendSelect"
BELOW_KERNEL = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
META = _C.DispatchKey.Meta

backward_pass: Callable[[], int] = _C._current_graph_task_id
unbox_group: Callable[[Any], dist.ProcessGroup] = _c10d.ProcessGroup.unbox
unbox_work: Callable[[Any], dist.Work] = _c10d.Work.unbox
join_futures: Callable[[list[Any]], Any] = _C._collect_all


def untraced(function: F) -> F:
    """Keep Dynamo out of `function` and all that it calls, without importing Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


def operators(namespace: str) -> Iterator[tuple[str, Any, list[str]]]:
    """Name, overload and argument names of each operator. They differ between releases."""
    for qualified in _C._dispatch_get_all_op_names():
        if qualified.startswith(f"{namespace}::"):
            name = qualified.removeprefix(f"{namespace}::")
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
            yield name, operator, [argument.name for argument in operator._schema.arguments]


def global_ranks(group: dist.ProcessGroup) -> list[int] | None:
    """None for a group that torch.distributed did not make, or no longer knows."""
    ranks = _c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else list(ranks)


def sender_of(work: dist.Work) -> int:
    """The group rank that a finished receive from any source heard from."""
    return work._source_rank()


def store_of(group: dist.ProcessGroup) -> Any:
    return _c10d._world.pg_map.get(group, (None, None))[1]


def watch_default_group(callback: Callable[[dist.ProcessGroup | None], None]) -> None:
    """Call back with the default group, now and whenever it is made, and with None when it is destroyed.

    `init_process_group` itself cannot be wrapped: callers import it by name.
    """
    update = _c10d._update_default_pg

    @functools.wraps(update)
    def update_and_tell(group: dist.ProcessGroup | None) -> None:
        update(group)
        callback(group)

    _c10d._update_default_pg = update_and_tell
    if dist.is_initialized():
        callback(dist.group.WORLD)
