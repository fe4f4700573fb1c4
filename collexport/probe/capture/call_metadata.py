"""Describes a call's arguments and call site. Calls repeat, so events carry only the id of that metadata."""

import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist

from collexport.probe import torch_internals
from collexport.probe.capture.call_site import Location, format_frame, user_location
from collexport.probe.capture.process_groups import GroupCounter
from collexport.probe.log import as_handled
from collexport.probe.sampling.thread_stats import ThreadId, this_thread
from collexport.protocol.events import POINT_TO_POINT, TORCH_THREAD, CallMetadata, Group, Operation
from collexport.protocol.ring import MAX_DESCRIPTIONS, Ring

# Operators whose name in c10d's OpType is not simply their own in capitals.
_OP_TYPES = {
    "recv_any_source_": "RECVANYSOURCE",
    "monitored_barrier_": "BARRIER",
    "allgather_into_tensor_coalesced_": "ALLGATHER_COALESCED",
}
# In these operations, each rank may pass different sizes.
_FREE_SHAPES = {Operation.ALLTOALL, Operation.BARRIER, Operation.GATHER, Operation.SCATTER, Operation.OTHER}
# This many evicted entries are kept until their events have been sent. That is about a full queue of the
# default size, and a batch with all of them is still within the hub's limits.
MAX_UNSENT = 14_000
# With this much of an exception's text, the metadata still fits its slot in shared memory.
MAX_HANDLED_LENGTH = 160
_next_id = itertools.count().__next__
on_expiry: list[Callable[[int], None]] = []  # called with the latest id that was evicted


class OperatorLayout:
    """Holds the operation that a c10d operator performs, and the positions of its arguments."""

    def __init__(self, name: str, arguments: list[str]) -> None:
        def position(*names: str) -> int | None:
            return next((i for i, argument in enumerate(arguments) if argument in names), None)

        matches = [operation for operation in Operation if operation.name.lower() in name]
        self.operation = int(max(matches, key=lambda operation: len(operation.name), default=Operation.OTHER))
        self.op_type = _OP_TYPES.get(name, name.rstrip("_").upper())
        self.is_message = self.operation in POINT_TO_POINT
        self.is_barrier = self.operation == Operation.BARRIER
        self.returns_work = name != "monitored_barrier_"
        self.group = arguments.index("process_group")
        self.peer = position("dst", "src")
        self.tag = position("tag")
        # What this rank puts in; but only the root of a scatter has an input.
        self.payload = 0 if self.operation == Operation.SCATTER else self.group - 1
        self._async_op = position("async_op")
        self.reduce_op = position("reduce_op")
        self._root = position("root_rank")
        self._timeout = position("timeout")
        self._splits = position("output_split_sizes")
        self.has_free_shapes = self.operation in _FREE_SHAPES and self._splits is None
        # An all-gather into a list may be uneven, but all ranks must expect the same.
        self._shaped_by_outputs = name == "allgather_"

    def blocks(self, args: tuple[Any, ...]) -> bool:
        return not self.returns_work or not _given(args, self._async_op, True)

    def signature(self, args: tuple[Any, ...], payload: list[torch.Tensor]) -> tuple[Any, ...]:
        """Returns the dtypes, shapes (None if they may differ), reduce operation, root and timeout."""
        shaped: list[torch.Tensor] | None = tensors(args[0]) if self._shaped_by_outputs else payload
        even = self._splits is not None and not (args[self._splits] or args[self._splits + 1])
        if self.operation in _FREE_SHAPES and not even:
            shaped = None
        return (
            () if self.is_barrier else tuple([tensor.dtype for tensor in payload]),
            None if shaped is None else tuple([tensor.shape for tensor in shaped]),
            None if self.reduce_op is None else torch_internals.reduce_op_number(args[self.reduce_op]),
            _given(args, self._root, None),
            _given(args, self._timeout, -1),
        )


@dataclass(frozen=True, slots=True)
class CallInfo:
    """A call's metadata, together with what only this process needs to know of it."""

    metadata: CallMetadata
    counter: GroupCounter
    backend: str
    nbytes: int
    thread: ThreadId = field(default_factory=this_thread)


class MetadataCache:
    """Caches the metadata of the latest MAX_DESCRIPTIONS distinct calls, and copies it to shared memory."""

    def __init__(self, ring: Ring | None = None) -> None:
        self.on_new: Callable[[], None] = lambda: None
        self._ring = ring
        self._by_key: dict[tuple[Any, ...], CallInfo] = {}
        self._by_id: dict[int, tuple[tuple[Any, ...], CallInfo]] = {}
        self._evicted: dict[int, CallInfo] = {}  # by id, while a queued event may refer to it
        self._expiring: list[int] = []  # the ids that were evicted before the previous batch

    def for_call(
        self,
        layout: OperatorLayout,
        args: tuple[Any, ...],
        payload: list[torch.Tensor],
        group: dist.ProcessGroup,
        counter: GroupCounter,
    ) -> CallInfo:
        location, signature = user_location(sys._getframe(2)), layout.signature(args, payload)
        on_host = not payload or payload[0].is_cpu
        key = (layout, counter, signature, on_host, location, threading.get_ident(), sys.exc_info()[0])
        if known := self._by_key.get(key):
            return known

        dtypes, shapes, reduce_op, root, timeout_ms = signature
        device = payload[0].device if payload else torch.device("cpu")
        timeout = timeout_ms / 1000 if timeout_ms > 0 else torch_internals.timeout_seconds(group, device)
        metadata = _new_metadata(layout.op_type, location, timeout)._replace(
            dtypes=tuple(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in dtypes)),
            shapes=None if shapes is None else tuple(map(tuple, shapes)),
            device_type=None if layout.is_barrier else device.type,
            reduce_op=None if reduce_op is None else torch_internals.reduce_op_name(reduce_op),
            root=counter.ranks[root] if root is not None and 0 <= root < len(counter.ranks) else root,
        )
        # Sizes that the key leaves out must be taken anew for each call.
        fixed = shapes is not None and are_dense(payload)
        nbytes = 0 if layout.is_barrier else size_in_bytes(payload) if fixed else -1
        backend = torch_internals.backends(group).get(device.type, "unknown")
        return self._add(key, CallInfo(metadata, counter, backend, nbytes))

    def for_new_group(
        self, ranks: list[int], timeout_seconds: float | None, counter: GroupCounter
    ) -> CallInfo:
        metadata = _new_metadata("NEW_GROUP", user_location(sys._getframe()), timeout_seconds)
        return self._add((metadata.id,), CallInfo(metadata._replace(ranks=tuple(ranks)), counter, "", 0))

    def renewed(self, info: CallInfo) -> CallInfo:
        """Returns `info` under an id in this cache. A CUDA graph can outlive both entries and caches."""
        if info.metadata.id in self._by_id:
            return info
        metadata = info.metadata._replace(id=_next_id())
        return self._add((metadata.id,), replace(info, metadata=metadata))

    def lookup(self, ids: Iterable[int]) -> list[CallMetadata]:
        return [info.metadata for info in self._infos(ids)]

    def groups(self, ids: Iterable[int]) -> list[Group]:
        """Returns the groups of these calls, also those that the job has destroyed since."""
        return [counter.describe() for counter in {info.counter for info in self._infos(ids)}]

    def release_sent(self) -> None:
        """Call this after each batch. An entry outlives two, since an event is queued after its lookup."""
        for id in self._expiring:
            del self._evicted[id]
        self._expiring = list(self._evicted)

    def busiest_thread(self, uses: Mapping[int, int]) -> ThreadId | None:
        """Returns the Python thread that made the most calls. `uses` counts the calls by metadata id."""
        calls = Counter[ThreadId]()
        for id, count in uses.items():
            if (entry := self._by_id.get(id)) and entry[1].metadata.thread != TORCH_THREAD:
                calls[entry[1].thread] += count
        return max(calls, key=calls.__getitem__, default=None)

    def _infos(self, ids: Iterable[int]) -> list[CallInfo]:
        found = (entry[1] if (entry := self._by_id.get(id)) else self._evicted.get(id) for id in ids)
        return [info for info in found if info]

    def _add(self, key: tuple[Any, ...], info: CallInfo) -> CallInfo:
        id = info.metadata.id
        self._by_key[key], self._by_id[id] = info, (key, info)
        if oldest := self._by_id.get(id - MAX_DESCRIPTIONS):
            if self._ring is not None and len(self._evicted) < MAX_UNSENT:
                self._evicted[id - MAX_DESCRIPTIONS] = oldest[1]
            del self._by_id[id - MAX_DESCRIPTIONS]
            self._by_key.pop(oldest[0], None)
            for callback in on_expiry:
                callback(id - MAX_DESCRIPTIONS)
        if self._ring is not None:
            self._ring.groups.put(info.counter.index, info.counter.describe())
            self._ring.descriptions.put(id, info.metadata)
        self.on_new()
        return info


def tensors(argument: Any) -> list[torch.Tensor]:
    if not isinstance(argument, list):
        return [argument]
    nested = argument and isinstance(argument[0], list)
    return [tensor for inner in argument for tensor in inner] if nested else argument


def are_dense(payload: list[torch.Tensor]) -> bool:
    return all(tensor.layout is torch.strided for tensor in payload)


def size_in_bytes(payload: list[torch.Tensor]) -> int:
    return sum((tensor._values() if tensor.is_sparse else tensor).nbytes for tensor in payload)


def _new_metadata(op_type: str, location: Location | None, timeout_seconds: float | None) -> CallMetadata:
    # `current_thread` would register torch's own threads with `threading` for good.
    thread = next((t.name for t in threading.enumerate() if t.ident == threading.get_ident()), TORCH_THREAD)
    site = None if location is None else format_frame(*location)
    handling = as_handled(sys.exc_info()[1], MAX_HANDLED_LENGTH)
    return CallMetadata(
        _next_id(), op_type, thread=thread, site=site, timeout_seconds=timeout_seconds, handling=handling
    )


def _given(args: tuple[Any, ...], position: int | None, default: Any) -> Any:
    """The dispatcher leaves out trailing arguments that have their default value."""
    return default if position is None or position >= len(args) else args[position]
