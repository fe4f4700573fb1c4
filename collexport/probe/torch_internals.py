"""Accessors for private torch APIs. docs/limits.md lists the versions of torch that they have run on."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
c10d: Any = distributed_c10d
_libraries: dict[str, torch.library.Library] = {}  # a freed library unregisters its kernels

# Our kernels sit at BackendSelect, which no thread-local state switches off, and pass on to the keys below.
KERNEL_KEY = "BackendSelect"
BELOW_KERNEL = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
META = _C.DispatchKey.Meta

# This is `Module.__call__`. Its only variables are its arguments, which live for as long as it runs.
MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__

backward_pass: Callable[[], int] = _C._current_graph_task_id
unbox_group: Callable[[Any], dist.ProcessGroup] = c10d.ProcessGroup.unbox
unbox_work: Callable[[Any], dist.Work] = c10d.Work.unbox
join_futures: Callable[[list[Any]], Any] = _C._collect_all


def untraced(function: F) -> F:
    """Keep Dynamo out of `function` and all that it calls, without importing Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


def operators(namespace: str) -> Iterator[tuple[str, Any, list[str]]]:
    """Yields the name, overload and argument names of each operator. They differ between releases."""
    for qualified in _C._dispatch_get_all_op_names():
        if qualified.startswith(f"{namespace}::"):
            name = qualified.removeprefix(f"{namespace}::")
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
            yield name, operator, [argument.name for argument in operator._schema.arguments]


def redispatch_of(operator: Any) -> Callable[..., Any]:
    """Returns what `operator.redispatch` calls, which saves a frame."""
    redispatch: Callable[..., Any] = operator._handle.redispatch_boxed
    return redispatch


def register(namespace: str, name: str, kernel: Callable[..., Any]) -> None:
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    _libraries[namespace].impl(name, kernel, KERNEL_KEY, with_keyset=True)


def global_ranks(group: dist.ProcessGroup) -> list[int] | None:
    """Returns None for a group that torch.distributed did not make, or no longer knows."""
    ranks = c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else list(ranks)


def uses_symmetric_memory() -> bool:
    """Checked on torch 2.11 to 2.16. Torch imports the module also where it does not use it."""
    names = getattr(sys.modules.get("torch.distributed._symmetric_memory"), "__dict__", {})
    return bool(names.get("_group_name_to_store") or names.get("_group_name_to_workspace_tensor"))


def sender_of(work: dist.Work) -> int:
    """Returns the group rank of the sender, for a finished receive from any source."""
    return work._source_rank()


def address_of(bound: object) -> int:
    """Returns the C++ object's address, which pybind11 stores first. It names a Work without holding it."""
    return ctypes.c_size_t.from_address(id(bound) + object.__basicsize__).value


def storage_address(tensor: torch.Tensor) -> int:
    """Avoids a Python storage object, after which freeing holds the GIL and can call the driver."""
    return int(_C._storage_address(tensor))


def current_stream(device: int) -> int:
    """Returns the stream's handle in the CUDA runtime, without calling the driver."""
    return int(_C._cuda_getCurrentRawStream(device))


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass ends, on the stream on which the pass began."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def nccl2_backend(group: dist.ProcessGroup) -> Any:
    """Returns None if the group has another backend for GPUs."""
    backend = group._get_backend(torch.device("cuda"))
    return backend if type(backend) is getattr(_C._distributed_c10d, "ProcessGroupNCCL2", None) else None


def nccl2_stream(library: ctypes.CDLL, backend: Any) -> int | None:
    """Returns the stream of asynchronous calls, or None if this torch lacks the C++ method that knows it."""
    if method := getattr(library, "_ZN4c10d5nccl216ProcessGroupNCCL18getOperationStreamEb", None):
        method.restype, method.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_bool)
    stream: int | None = method and method(address_of(backend), True)
    return stream


def loader_tasks(iterator: Any) -> tuple[int, int]:
    """Returns how many batches a DataLoader's workers have yet to make, and how many workers it has."""
    queues = {iterator._worker_result_queue, iterator._data_queue}  # these differ with `pin_memory`
    return iterator._tasks_outstanding - sum(queue.qsize() for queue in queues), iterator._num_workers


def reduce_op_number(boxed: Any) -> int | None:
    try:
        return int(boxed.op())
    except AttributeError:  # torch exposes it from 2.10 on
        return None


def reduce_op_name(number: int) -> str:
    return str(c10d.ReduceOp.RedOpType(number).name)


def backends(group: dist.ProcessGroup) -> dict[str, str]:
    """Returns the names of the group's backends, by device type."""
    config = c10d._world.pg_backend_config.get(group, "")
    return dict(pair.partition(":")[::2] for pair in config.split(","))


def device_of(group: dist.ProcessGroup) -> torch.device:
    """Returns the device on which a small tensor for this group's collectives belongs."""
    kinds = backends(group)
    if "cpu" in kinds or not any(kinds.values()):
        return torch.device("cpu")
    kind = next(iter(kinds))
    return group.bound_device_id or torch.device(kind, torch.get_device_module(kind).current_device())


def timeout_seconds(group: dist.ProcessGroup, device: torch.device) -> float | None:
    try:
        backend: Any = group._get_backend(device)
        return float(getattr(backend, "wrapped_pg", backend).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return None


def calls_so_far(group: Any) -> int:
    """Returns the backend's own count of calls, or 0 if it keeps none."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def store_of(group: dist.ProcessGroup) -> Any:
    return c10d._world.pg_map.get(group, (None, None))[1]


def library_of(backend: str) -> str:
    """`nccl2`, `nccl-lazy` and `nccl-legacy` are all `nccl`."""
    return "nccl" if backend.startswith("nccl") else backend


def executable_of(graph: Any) -> int:
    """A graph that keeps its template may not have been instantiated before its first replay."""
    try:
        return int(graph.raw_cuda_graph_exec())
    except RuntimeError:
        graph.instantiate()
        return int(graph.raw_cuda_graph_exec())
