"""Wraps functions of torch, most of them private, to learn of groups, batches, graphs and optimizer steps."""

import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from collexport.probe import torch_internals
from collexport.probe.log import contained
from collexport.probe.torch_internals import BELOW_KERNEL, META, c10d, untraced

# If rank 0 cannot reach its own store, the job's failure comes this much later than without us.
EARLY_STORE_SECONDS = 30


def watch_optimizers(before: Callable[[], None], after: Callable[[Any], None]) -> list[Any]:
    """Call these around each optimizer's step, `after` with the optimizer. Returns removable handles."""
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    @untraced
    def after_step(optimizer: Any, *_: object) -> None:
        with contained("counting steps"):
            after(optimizer)

    return [
        register_optimizer_step_pre_hook(untraced(lambda *_: before())),
        register_optimizer_step_post_hook(after_step),
    ]


def watch_loader_workers(started: Callable[[object], None]) -> None:
    """Call back with the iterator of a DataLoader, or of one like it, that has started its workers."""
    from torch.utils.data._utils import signal_handling

    register = vars(signal_handling)["_set_worker_pids"]

    def register_and_notify(*args: Any) -> None:
        register(*args)
        with contained("watching data loaders"):
            started(sys._getframe(1).f_locals["self"])

    vars(signal_handling)["_set_worker_pids"] = register_and_notify


def watch_coalescing(
    begin: Callable[[dist.ProcessGroup], None], end: Callable[[dist.ProcessGroup, Callable[[], Any]], Any]
) -> None:
    """`end` gets the function that launches the calls since `begin`, and returns their Work."""
    group_class = c10d.ProcessGroup
    start, finish = group_class._start_coalescing, group_class._end_coalescing

    @untraced
    @functools.wraps(start)
    def start_and_notify(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        start(group, *args, **kwargs)
        begin(group)

    @untraced
    @functools.wraps(finish)
    def finish_inside(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        return end(group, functools.partial(finish, group, *args, **kwargs))

    group_class._start_coalescing, group_class._end_coalescing = start_and_notify, finish_inside


def watch_functional_batches(run: Callable[[dist.ProcessGroup, Callable[[], Any]], Any]) -> None:
    """`run` gets the function that makes a compiled batch of messages, where this torch has such batches."""
    if operator := getattr(torch.ops._c10d_functional, "batch_p2p_ops", None):

        @untraced
        def kernel(keyset: Any, *args: Any) -> Any:
            make = functools.partial(operator.default.redispatch, keyset & BELOW_KERNEL, *args)
            return make() if keyset.has(META) else run(c10d._resolve_process_group(args[-1]), make)

        torch_internals.register("_c10d_functional", "batch_p2p_ops", kernel)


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
    """Make each CUDAGraph with `keep_graph`, and pass `made` whether the job itself has asked for that."""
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


def watch_default_group(callback: Callable[[dist.ProcessGroup | None], None]) -> None:
    """Call back with the default group, now and whenever it is made, and with None when it is destroyed.

    `init_process_group` itself cannot be wrapped: callers import it by name.
    """
    update = c10d._update_default_pg

    @functools.wraps(update)
    def update_and_notify(group: dist.ProcessGroup | None) -> None:
        update(group)
        if isinstance(group, dist.ProcessGroup):  # as torch does next; a hook may ask for the ranks
            c10d._world.pg_group_ranks.setdefault(group, {rank: rank for rank in range(group.size())})
        callback(group)

    c10d._update_default_pg = update_and_notify
    if dist.is_initialized():
        callback(dist.group.WORLD)


class Rendezvous(NamedTuple):
    """The arguments with which `init_process_group` waits for the job's store. -1 is an unknown number."""

    url: str
    rank: int
    size: int
    backends: set[str]
    group_name: str | None
    timeout_seconds: float | None

    @property
    def server(self) -> tuple[str, str] | None:
        """This is the host and the port of a TCPStore."""
        url = urlsplit(self.url)
        if url.scheme == "env":
            return os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
        return (url.hostname or "", url.netloc.rpartition(":")[2]) if url.scheme == "tcp" else None

    def open_store_early(self) -> Any:
        """Returns the default group's store if this rank is to host it, and would wait for all others first.

        torch's own store then shares this server. If it cannot be started, torch will say why.
        """
        is_hosted_by_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        is_host = self.rank == 0 and self.size > 1 and not is_hosted_by_agent
        if is_host and self.group_name and (server := self.server):
            with suppress(RuntimeError, TypeError, ValueError):
                if port := int(server[1]):
                    timeout = timedelta(seconds=EARLY_STORE_SECONDS)
                    use_libuv = os.environ.get("USE_LIBUV", "1") == "1"
                    store = torch._C._distributed_c10d.TCPStore(
                        server[0], port, None, True, timeout, False, multi_tenant=True, use_libuv=use_libuv
                    )
                    return c10d.PrefixStore(f"{self.group_name}/", c10d.PrefixStore("default_pg", store))
        return None


def watch_rendezvous(meeting: Callable[[Rendezvous], AbstractContextManager[None]]) -> None:
    """Let `init_process_group` wait for the job's store inside `meeting`."""
    rendezvous = c10d.rendezvous

    @functools.wraps(rendezvous)
    def notify_and_rendezvous(url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Iterator[Any]:
        backend, name = map(
            sys._getframe(1).f_locals.get, ("backend", "group_name")
        )  # these are not passed on
        results = rendezvous(url, rank, world_size, **kwargs)
        numbers = _or_variable(rank, "RANK"), _or_variable(world_size, "WORLD_SIZE")
        numbers = (-1, -1) if "?" in url else numbers  # a query can set these, and the store's options
        with meeting(
            Rendezvous(url, *numbers, _backend_names(backend), name, _seconds(kwargs.get("timeout")))
        ):
            result = next(results)
        return itertools.chain([result], results)

    c10d.rendezvous = notify_and_rendezvous


def _or_variable(number: int, variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if number == -1 and value.isdecimal() else int(number)


def _seconds(timeout: object) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else None


def watch_connecting(
    connecting: Callable[[int, int, Any, set[str], float | None], AbstractContextManager[None]],
    on_full_subgroup: Callable[[set[str]], None],
) -> None:
    """Make the default group inside `connecting(rank, size, store, backends, timeout)`, where the ranks meet.

    Call `on_full_subgroup(backends)` before a later group of all ranks is made.
    """
    make = c10d._new_process_group_helper

    @functools.wraps(make)
    def make_and_notify(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 6:
            return make(*args, **kwargs)
        size, rank, _, backend, store, name = args
        if dist.is_initialized():
            if size == dist.get_world_size():
                on_full_subgroup(_backend_names(backend))
            return make(*args, **kwargs)
        prefixed = c10d.PrefixStore(f"{name}/", store)  # as torch will wrap it
        with connecting(rank, size, prefixed, _backend_names(backend), _seconds(kwargs.get("timeout"))):
            return make(*args, **kwargs)

    c10d._new_process_group_helper = make_and_notify


def _backend_names(backend: object) -> set[str]:
    """Parses `gloo`, `cpu:gloo,cuda:nccl`, or `undefined`, which leaves the choice to torch."""
    if backend == "undefined":
        backend = c10d.Backend.default_device_backend_map.get(torch._C._get_accelerator().type)
    return {torch_internals.library_of(part.rpartition(":")[2]) for part in str(backend).lower().split(",")}


def watch_subgroups(
    making: Callable[[list[int] | None, int, float | None], AbstractContextManager[None]],
    made: Callable[[dist.ProcessGroup], None],
) -> None:
    """Run each `new_group` that all ranks must call inside `making(ranks, number, timeout)`.

    Call `made` with each new group of ours, from `new_group` or `split_group`, perhaps twice.
    """
    new_group, register_group = c10d._new_group_with_tag, getattr(c10d, "_register_pg_in_world", None)

    @functools.wraps(new_group)
    def new_group_and_notify(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(new_group).bind(*args, **kwargs).arguments
        ranks, timeout = given.get("ranks"), given.get("timeout")
        is_sequence = isinstance(ranks, (list, tuple, range))
        plain = ranks is None or (is_sequence and all(type(r) is int for r in ranks))
        if given.get("use_local_synchronization") or not plain:
            group = new_group(*args, **kwargs)
        else:
            with making(None if ranks is None else sorted(ranks), c10d._world.group_count, _seconds(timeout)):
                group = new_group(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            made(group)
        return group

    c10d._new_group_with_tag = new_group_and_notify
    if register_group is None:  # before torch 2.13
        _watch_split_group(made)
        return

    @functools.wraps(register_group)
    def register_and_notify(pg: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        register_group(pg, *args, **kwargs)
        # A group has no ranks yet while `new_group` or `init_process_group` is still making it.
        if torch_internals.global_ranks(pg) is not None:
            made(pg)

    c10d._register_pg_in_world = register_and_notify


def _watch_split_group(made: Callable[[dist.ProcessGroup], None]) -> None:
    split_group = c10d.split_group

    @functools.wraps(split_group)
    def split_and_notify(*args: Any, **kwargs: Any) -> Any:
        if isinstance(group := split_group(*args, **kwargs), dist.ProcessGroup):
            made(group)
        return group

    for module in (c10d, dist, dist.device_mesh):
        vars(module)["split_group"] = split_and_notify
