"""Knows where the arguments of each c10d operator are, and what they mean."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import torch

from collexport.probe import torch_internals
from collexport.probe.torch_internals import reduce_op_number
from collexport.protocol.events import POINT_TO_POINT, Operation

Arguments = tuple[Any, ...]

# Operators whose name in c10d's OpType is not simply their own in capitals.
_OP_TYPES = {
    "recv_any_source_": "RECVANYSOURCE",
    "monitored_barrier_": "BARRIER",
    "allgather_into_tensor_coalesced_": "ALLGATHER_COALESCED",
}
# In these operations, each rank may pass different sizes.
_FREE_SHAPES = {Operation.ALLTOALL, Operation.BARRIER, Operation.GATHER, Operation.SCATTER, Operation.OTHER}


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
        self.tag = position("tag")
        self.reduce_op = position("reduce_op")
        # What this rank puts in; but only the root of a scatter has an input.
        self.payload = 0 if self.operation == Operation.SCATTER else self.group - 1
        # An all-gather into a list may be uneven, but all ranks must expect the same.
        self.shaped = 0 if name == "allgather_" else self.payload
        self._has_free_shapes = self.operation in _FREE_SHAPES
        self._splits = position("output_split_sizes")
        # The dispatcher leaves out trailing arguments that have their default value.
        self._padding = (None,) * len(arguments)
        options = position("dst", "src"), position("root_rank"), position("async_op"), position("timeout")
        self._options = itemgetter(*(-1 if at is None else at for at in options))

    def signature(self, args: Arguments) -> tuple[Any, ...]:
        """Returns the dtypes, the shapes, the reduce operation, and the peer, root, `async_op` and timeout.

        Each is None if the call lacks it, and the shapes also if they may differ between ranks.
        """
        payload = args[self.payload]
        shapes: tuple[Any, ...] | None = None
        if type(payload) is list and len(payload) == 1:
            payload = payload[0]
        is_single = type(payload) is not list  # as nearly always, which is worth a shortcut
        dtypes = (payload.dtype,) if is_single else tuple([tensor.dtype for tensor in tensors(payload)])
        if not self._has_free_shapes or (self._splits and not (args[self._splits] or args[self._splits + 1])):
            if is_single and self.shaped == self.payload:
                shapes = (payload.shape,)
            else:
                shapes = tuple([tensor.shape for tensor in tensors(args[self.shaped])])
        reduce_op = self.reduce_op and reduce_op_number(args[self.reduce_op])
        return dtypes, shapes, reduce_op, self._options(args + self._padding)


def operators() -> Iterator[tuple[str, Any, OperatorLayout]]:
    for name, operator, arguments in torch_internals.operators("c10d"):
        if "process_group" in arguments:
            yield name, operator, OperatorLayout(name, arguments)


def tensors(argument: Any) -> list[torch.Tensor]:
    if not isinstance(argument, list):
        return [argument]
    nested = argument and isinstance(argument[0], list)
    return [tensor for inner in argument for tensor in inner] if nested else argument


def are_dense(payload: list[torch.Tensor]) -> bool:
    return all(tensor.layout is torch.strided for tensor in payload)


def size_in_bytes(payload: list[torch.Tensor]) -> int:
    return sum((tensor._values() if tensor.is_sparse else tensor).nbytes for tensor in payload)
