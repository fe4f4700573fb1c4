"""What a call was given and where it was made. Calls repeat, so events carry only a number for that."""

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
from collexport.probe.capture.call_site import describe, user_place
from collexport.probe.capture.process_groups import GroupCounter
from collexport.probe.sampling.thread_sampler import ThreadId, this_thread
from collexport.protocol.events import POINT_TO_POINT, TORCH_THREAD, CallMetadata, Operation
from collexport.protocol.ring import MAX_DESCRIPTIONS, Ring

# Operators whose name in c10d's OpType is not simply their own in capitals.
_OP_TYPES = {
    "recv_any_source_": "RECVANYSOURCE",
    "monitored_barrier_": "BARRIER",
    "allgather_into_tensor_coalesced_": "ALLGATHER_COALESCED",
}
# Where each rank may bring its own sizes.
_FREE_SHAPES = {Operation.ALLTOALL, Operation.BARRIER, Operation.GATHER, Operation.SCATTER, Operation.OTHER}
_next_id = itertools.count().__next__
on_expiry: list[Callable[[int], None]] = []  # with the latest id that no longer stands for anything


class Layout:
    """Which operation an operator is, and where its arguments are."""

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

    def particulars(self, args: tuple[Any, ...], payload: list[torch.Tensor]) -> tuple[Any, ...]:
        """Dtypes, shapes (None if they may differ), reduce operation, root and time limit."""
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
class Described:
    """A Description, with what only this process needs."""

    description: CallMetadata
    counter: GroupCounter
    backend: str
    nbytes: int
    thread: ThreadId = field(default_factory=this_thread)


class Descriptions:
    """The latest MAX_DESCRIPTIONS of them, which are also put up in the ring's memory."""

    def __init__(self, ring: Ring | None = None) -> None:
        self.on_new: Callable[[], None] = lambda: None
        self._ring = ring
        self._by_key: dict[tuple[Any, ...], Described] = {}
        self._by_id: dict[int, tuple[tuple[Any, ...], Described]] = {}

    def of_call(
        self,
        layout: Layout,
        args: tuple[Any, ...],
        payload: list[torch.Tensor],
        group: dist.ProcessGroup,
        counter: GroupCounter,
    ) -> Described:
        place, particulars = user_place(sys._getframe(2)), layout.particulars(args, payload)
        on_host = not payload or payload[0].is_cpu
        key = (layout, counter, particulars, on_host, place, threading.get_ident())
        if known := self._by_key.get(key):
            return known

        dtypes, shapes, reduce_op, root, timeout_ms = particulars
        device = payload[0].device if payload else torch.device("cpu")
        description = _description(
            layout.op_type,
            place,
            timeout_ms / 1000 if timeout_ms > 0 else torch_internals.timeout_seconds(group, device),
        )._replace(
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
        return self._add(key, Described(description, counter, backend, nbytes))

    def of_new_group(
        self, ranks: list[int], timeout_seconds: float | None, counter: GroupCounter
    ) -> Described:
        description = _description("NEW_GROUP", user_place(sys._getframe()), timeout_seconds)
        return self._add(
            (description.id,), Described(description._replace(ranks=tuple(ranks)), counter, "", 0)
        )

    def renewed(self, described: Described) -> Described:
        """Returns it under an id that is known here. A graph outlives descriptions, and sessions too."""
        if described.description.id in self._by_id:
            return described
        description = described.description._replace(id=_next_id())
        return self._add((description.id,), replace(described, description=description))

    def lookup(self, ids: Iterable[int]) -> list[CallMetadata]:
        return [entry[1].description for id in ids if (entry := self._by_id.get(id))]

    def busiest_thread(self, uses: Mapping[int, int]) -> ThreadId | None:
        """Of Python's threads, the one that made the most calls. `uses` counts them by id."""
        calls = Counter[ThreadId]()
        for id, count in uses.items():
            if (entry := self._by_id.get(id)) and entry[1].description.thread != TORCH_THREAD:
                calls[entry[1].thread] += count
        return max(calls, key=calls.__getitem__, default=None)

    def _add(self, key: tuple[Any, ...], described: Described) -> Described:
        id = described.description.id
        self._by_key[key], self._by_id[id] = described, (key, described)
        if oldest := self._by_id.pop(id - MAX_DESCRIPTIONS, None):
            self._by_key.pop(oldest[0], None)
            for tell in on_expiry:
                tell(id - MAX_DESCRIPTIONS)
        if self._ring is not None:
            self._ring.groups.put(described.counter.index, described.counter.describe())
            self._ring.descriptions.put(id, described.description)
        self.on_new()
        return described


def tensors(argument: Any) -> list[torch.Tensor]:
    if not isinstance(argument, list):
        return [argument]
    nested = argument and isinstance(argument[0], list)
    return [tensor for inner in argument for tensor in inner] if nested else argument


def are_dense(payload: list[torch.Tensor]) -> bool:
    return all(tensor.layout is torch.strided for tensor in payload)


def size_in_bytes(payload: list[torch.Tensor]) -> int:
    return sum((tensor._values() if tensor.is_sparse else tensor).nbytes for tensor in payload)


def _description(
    op_type: str, place: tuple[str, int, str] | None, timeout_seconds: float | None
) -> CallMetadata:
    # `current_thread` would register torch's own threads with `threading` for good.
    thread = next((t.name for t in threading.enumerate() if t.ident == threading.get_ident()), TORCH_THREAD)
    site = None if place is None else describe(*place)
    return CallMetadata(_next_id(), op_type, thread=thread, site=site, timeout_seconds=timeout_seconds)


def _given(args: tuple[Any, ...], position: int | None, default: Any) -> Any:
    """The dispatcher leaves out trailing arguments that have their default value."""
    return default if position is None or position >= len(args) else args[position]
