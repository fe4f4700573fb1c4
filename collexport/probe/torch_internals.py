"""Every private part of torch that the probe touches. docs/limits.md says on which versions it has run."""

import ctypes
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
_c10d: Any = distributed_c10d
_libraries: dict[str, torch.library.Library] = {}  # their kernels go with them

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


def register(namespace: str, name: str, kernel: Callable[..., Any]) -> None:
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    _libraries[namespace].impl(name, kernel, KERNEL_KEY, with_keyset=True)


def global_ranks(group: dist.ProcessGroup) -> list[int] | None:
    """None for a group that torch.distributed did not make, or no longer knows."""
    ranks = _c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else list(ranks)


def sender_of(work: dist.Work) -> int:
    """The group rank that a finished receive from any source heard from."""
    return work._source_rank()


def address_of(bound: object) -> int:
    """Of the C++ object, which pybind11 keeps first in its own. That tells a Work without keeping it."""
    return ctypes.c_size_t.from_address(id(bound) + object.__basicsize__).value


def storage_address(tensor: torch.Tensor) -> int:
    """A storage that has once had a Python object is freed with the GIL held, which can call the driver."""
    return int(_C._storage_address(tensor))


def current_stream(device: int) -> int:
    """Returns the runtime's handle of it, and calls no driver."""
    return int(_C._cuda_getCurrentRawStream(device))


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Call back at the end of the running one. torch does so on the stream that the pass was begun on."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def nccl2_backend(group: dist.ProcessGroup) -> Any:
    """Returns None if the group has another backend for GPUs."""
    backend = group._get_backend(torch.device("cuda"))
    return backend if type(backend) is getattr(_C._distributed_c10d, "ProcessGroupNCCL2", None) else None


def nccl2_stream(library: ctypes.CDLL, backend: Any) -> int | None:
    """Returns the stream of its asynchronous calls, which only a C++ method tells. None if that has gone."""
    if method := getattr(library, "_ZN4c10d5nccl216ProcessGroupNCCL18getOperationStreamEb", None):
        method.restype, method.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_bool)
    stream: int | None = method and method(address_of(backend), True)
    return stream


def reduce_op_number(boxed: Any) -> int | None:
    try:
        return int(boxed.op())
    except AttributeError:  # torch 2.8 does not tell
        return None


def reduce_op_name(number: int) -> str:
    return str(_c10d.ReduceOp.RedOpType(number).name)


def backends(group: dist.ProcessGroup) -> dict[str, str]:
    """Their names, by device type."""
    config = _c10d._world.pg_backend_config.get(group, "")
    return dict(pair.partition(":")[::2] for pair in config.split(","))


def device_of(group: dist.ProcessGroup) -> torch.device:
    """Where a small tensor for this group's collectives belongs."""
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
    """By the backend's own count, where it keeps one."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def store_of(group: dist.ProcessGroup) -> Any:
    return _c10d._world.pg_map.get(group, (None, None))[1]


def watch_optimizers(before: Callable[..., None], after: Callable[..., None]) -> list[Any]:
    """Call these around every optimizer's step. Returns handles with `remove()`."""
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    return [
        register_optimizer_step_pre_hook(untraced(before)),
        register_optimizer_step_post_hook(untraced(after)),
    ]


def watch_coalescing(
    begin: Callable[[dist.ProcessGroup], None], end: Callable[[dist.ProcessGroup, Callable[[], Any]], Any]
) -> None:
    """`end` gets the function that launches the calls since `begin`, and returns their Work."""
    group_class = _c10d.ProcessGroup
    start, finish = group_class._start_coalescing, group_class._end_coalescing

    @untraced
    @functools.wraps(start)
    def start_and_tell(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        start(group, *args, **kwargs)
        begin(group)

    @untraced
    @functools.wraps(finish)
    def finish_inside(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        return end(group, functools.partial(finish, group, *args, **kwargs))

    group_class._start_coalescing, group_class._end_coalescing = start_and_tell, finish_inside


def watch_functional_batches(run: Callable[[dist.ProcessGroup, Callable[[], Any]], Any]) -> None:
    """`run` gets the function that makes a compiled batch of messages, where this torch has such batches."""
    if operator := getattr(torch.ops._c10d_functional, "batch_p2p_ops", None):

        @untraced
        def kernel(keyset: Any, *args: Any) -> Any:
            make = functools.partial(operator.default.redispatch, keyset & BELOW_KERNEL, *args)
            return make() if keyset.has(META) else run(_c10d._resolve_process_group(args[-1]), make)

        register("_c10d_functional", "batch_p2p_ops", kernel)


def watch_graphs(**wrappers: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Each keyword names a method of torch's graphs. Its wrapper gets the graph, and the call to make."""

    def wrapped(method: Callable[..., Any], wrapper: Callable[[Any, Callable[[], Any]], Any]) -> Any:
        @untraced
        @functools.wraps(method)
        def call(graph: Any, *args: Any, **kwargs: Any) -> Any:
            return wrapper(graph, functools.partial(method, graph, *args, **kwargs))

        return call

    for graph_class in filter(None, [torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)]):
        for name, wrapper in wrappers.items():
            setattr(graph_class, name, wrapped(getattr(graph_class, name), wrapper))


def keep_graph_templates(made: Callable[[Any, bool], None]) -> None:
    """Make each CUDAGraph with `keep_graph`, and tell `made` whether its maker has asked for that."""
    graph_class: Any = torch.cuda.CUDAGraph
    if not hasattr(graph_class, "raw_cuda_graph_exec"):
        return
    new, initialise = graph_class.__new__, graph_class.__init__

    def new_keeping(cls: type, keep_graph: bool = False, *args: Any, **kwargs: Any) -> Any:
        return new(cls, True, *args, **kwargs)

    def initialise_keeping(graph: Any, keep_graph: bool = False, *args: Any, **kwargs: Any) -> None:
        initialise(graph, True, *args, **kwargs)
        made(graph, bool(keep_graph))

    graph_class.__new__, graph_class.__init__ = staticmethod(new_keeping), initialise_keeping


def executable_of(graph: Any) -> int:
    """A graph that keeps its template may not have been instantiated before its first replay."""
    try:
        return int(graph.raw_cuda_graph_exec())
    except RuntimeError:
        graph.instantiate()
        return int(graph.raw_cuda_graph_exec())


def watch_default_group(callback: Callable[[dist.ProcessGroup | None], None]) -> None:
    """Call back with the default group, now and whenever it is made, and with None when it is destroyed.

    `init_process_group` itself cannot be wrapped: callers import it by name.
    """
    update = _c10d._update_default_pg

    @functools.wraps(update)
    def update_and_tell(group: dist.ProcessGroup | None) -> None:
        update(group)
        if isinstance(group, dist.ProcessGroup):  # as torch does next; a hook may ask for the ranks
            _c10d._world.pg_group_ranks.setdefault(group, {rank: rank for rank in range(group.size())})
        callback(group)

    _c10d._update_default_pg = update_and_tell
    if dist.is_initialized():
        callback(dist.group.WORLD)


def watch_rendezvous(callback: Callable[[set[str]], None]) -> None:
    """Call back with the backends before `init_process_group` waits for the job's store."""
    rendezvous = _c10d.rendezvous

    @functools.wraps(rendezvous)
    def tell_and_meet(*args: Any, **kwargs: Any) -> Any:
        callback(_backend_names(sys._getframe(1).f_locals.get("backend")))  # it is not passed on
        return rendezvous(*args, **kwargs)

    _c10d.rendezvous = tell_and_meet


def watch_connecting(
    connecting: Callable[[int, int, Any, set[str]], AbstractContextManager[None]],
    joining_again: Callable[[set[str]], None],
) -> None:
    """Make the default group inside `connecting(rank, size, store, backends)`. That is where the ranks meet.

    Call `joining_again(backends)` before a later group of all ranks is made.
    """
    make = _c10d._new_process_group_helper

    @functools.wraps(make)
    def make_and_tell(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 6:
            return make(*args, **kwargs)
        size, rank, _, backend, store, name = args
        if dist.is_initialized():
            if size == dist.get_world_size():
                joining_again(_backend_names(backend))
            return make(*args, **kwargs)
        prefixed = _c10d.PrefixStore(f"{name}/", store)  # as torch will wrap it
        with connecting(rank, size, prefixed, _backend_names(backend)):
            return make(*args, **kwargs)

    _c10d._new_process_group_helper = make_and_tell


def _backend_names(backend: object) -> set[str]:
    """From `gloo`, `cpu:gloo,cuda:nccl`, or torch's word for its own choice."""
    if backend == "undefined":
        backend = _c10d.Backend.default_device_backend_map.get(_C._get_accelerator().type)
    return {library_of(part.rpartition(":")[2]) for part in str(backend).lower().split(",")}


def library_of(backend: str) -> str:
    """`nccl2`, `nccl-lazy` and `nccl-legacy` are all `nccl`."""
    return "nccl" if backend.startswith("nccl") else backend


def watch_subgroups(
    making: Callable[[list[int] | None, int, float | None], AbstractContextManager[None]],
    made: Callable[[dist.ProcessGroup], None],
) -> None:
    """Run each `new_group` that all ranks must call inside `making(ranks, number, timeout)`.

    Call `made` with each new group of ours, from `new_group` or `split_group`, perhaps twice.
    """
    new_group, register = _c10d._new_group_with_tag, getattr(_c10d, "_register_pg_in_world", None)

    @functools.wraps(new_group)
    def new_group_and_tell(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(new_group).bind(*args, **kwargs).arguments
        ranks, timeout = given.get("ranks"), given.get("timeout")
        plain = ranks is None or (
            isinstance(ranks, (list, tuple, range)) and all(type(r) is int for r in ranks)
        )
        if given.get("use_local_synchronization") or not plain:
            group = new_group(*args, **kwargs)
        else:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else None
            with making(None if ranks is None else sorted(ranks), _c10d._world.group_count, seconds):
                group = new_group(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            made(group)
        return group

    _c10d._new_group_with_tag = new_group_and_tell
    if register is None:  # before torch 2.13
        _watch_split_group(made)
        return

    @functools.wraps(register)
    def register_and_tell(pg: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        register(pg, *args, **kwargs)
        if global_ranks(pg) is not None:  # else `new_group` or `init_process_group` is still at work
            made(pg)

    _c10d._register_pg_in_world = register_and_tell


def _watch_split_group(made: Callable[[dist.ProcessGroup], None]) -> None:
    split_group = _c10d.split_group

    @functools.wraps(split_group)
    def split_and_tell(*args: Any, **kwargs: Any) -> Any:
        if isinstance(group := split_group(*args, **kwargs), dist.ProcessGroup):
            made(group)
        return group

    for module in (_c10d, dist, dist.device_mesh):
        vars(module)["split_group"] = split_and_tell
