"""Describes a call's arguments and call site. Calls repeat, so events carry only the id of that metadata."""

import itertools
import json
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any

import torch
import torch.distributed as dist

from collexport.probe import torch_internals
from collexport.probe.capture.call_site import format_frame, user_frame
from collexport.probe.capture.operator_layout import (
    Arguments,
    OperatorLayout,
    are_dense,
    size_in_bytes,
    tensors,
)
from collexport.probe.capture.process_groups import GroupCounter, GroupRegistry
from collexport.probe.log import as_handled
from collexport.probe.sampling.thread_stats import ThreadId, this_thread
from collexport.protocol.events import BLOCKING, NO_PEER, TORCH_THREAD, UNTIMED, CallMetadata, Group
from collexport.protocol.ring import BASE_MASK, MAX_DESCRIPTIONS, SHAPES_SHIFT, Ring

# This many evicted entries are kept until their events have been sent. That is about a full queue of the
# default size, and a batch with all of them is still within the hub's limits.
MAX_UNSENT = 14_000
# With this much of an exception's text, the metadata still fits its slot in shared memory.
MAX_HANDLED_LENGTH = 160
_next_id = itertools.count().__next__
on_expiry: list[Callable[[int], None]] = []  # called with the latest id that was evicted


@dataclass(frozen=True, slots=True)
class CallInfo:
    """A call's metadata, together with all else that need not be worked out again for the next like it."""

    metadata: CallMetadata
    counter: GroupCounter
    backend: str = ""
    nbytes: int = 0  # -1 if it must be taken anew for each call
    flags: int = BLOCKING
    peer: int = NO_PEER
    keys_below: Any = None  # the dispatch keys that come after our kernel
    code: CodeType | None = None  # of the call site; its address is in the key, and must not be used again
    thread: ThreadId = field(default_factory=this_thread)


class MetadataCache:
    """Caches the metadata of the latest MAX_DESCRIPTIONS distinct calls, and copies it to shared memory."""

    def __init__(self, ring: Ring | None = None) -> None:
        self.by_key: dict[tuple[Any, ...], CallInfo] = {}
        self._ring = ring
        self._by_id: dict[int, tuple[tuple[Any, ...], CallInfo]] = {}
        self._evicted: dict[int, CallInfo] = {}  # by id, while a queued event may refer to it
        self._expiring: list[int] = []  # the ids that were evicted before the previous batch
        # This holds the native kernel's one table. With `setdefault`, threads agree on it without a lock.
        self._shape_tables: dict[None, Any] = {}

    def add_call(
        self,
        key: tuple[Any, ...],
        layout: OperatorLayout,
        keyset: Any,
        args: Arguments,
        groups: GroupRegistry,
        frame: FrameType | None,
    ) -> CallInfo | None:
        """Returns None for a call that is not even counted. `frame` is the user's."""
        group: dist.ProcessGroup = torch_internals.unbox_group(args[layout.group])
        payload = tensors(args[layout.payload])
        device = payload[0].device if payload else torch.device("cpu")
        if (counter := groups.counter(group, on_host := device.type == "cpu")) is None:
            return None
        dtypes, shapes, reduce_op, (peer, root, is_async, timeout_ms) = layout.signature(args)
        if peer is not None and not 0 <= peer < len(counter.ranks):
            return None  # the backend will raise

        has_timeout = timeout_ms is not None and timeout_ms > 0
        timeout = timeout_ms / 1000 if has_timeout else torch_internals.timeout_seconds(group, device)
        names = () if layout.is_barrier else (str(dtype).removeprefix("torch.") for dtype in dtypes)
        metadata = _new_metadata(layout.op_type, frame, timeout)._replace(
            dtypes=tuple(dict.fromkeys(names)),
            shapes=None if shapes is None else tuple(map(tuple, shapes)),
            device_type=None if layout.is_barrier else device.type,
            reduce_op=None if reduce_op is None else torch_internals.reduce_op_name(reduce_op),
            root=counter.ranks[root] if root is not None and 0 <= root < len(counter.ranks) else root,
        )
        is_fixed = shapes is not None and are_dense(payload)
        blocks = is_async is False or not layout.returns_work
        info = CallInfo(
            metadata,
            counter,
            backend=torch_internals.backends(group).get(device.type, "unknown"),
            nbytes=0 if layout.is_barrier else size_in_bytes(payload) if is_fixed else -1,
            flags=(BLOCKING if blocks else 0) | (0 if on_host else UNTIMED),
            peer=NO_PEER if peer is None else counter.ranks[peer],
            keys_below=keyset & torch_internals.BELOW_KERNEL,
            code=frame.f_code if frame else None,
        )
        return self._add(key, info)

    def for_new_group(
        self, ranks: list[int], timeout_seconds: float | None, counter: GroupCounter
    ) -> CallInfo:
        metadata = _new_metadata("NEW_GROUP", user_frame(sys._getframe(1)), timeout_seconds)
        return self._add((metadata.id,), CallInfo(metadata._replace(ranks=tuple(ranks)), counter))

    def renewed(self, info: CallInfo) -> CallInfo:
        """Returns `info` under an id in this cache. A CUDA graph can outlive both entries and caches."""
        if info.metadata.id in self._by_id:
            return info
        metadata = info.metadata._replace(id=_next_id())
        return self._add((metadata.id,), replace(info, metadata=metadata))

    def shape_table(self, new_table: Callable[[Any], Any]) -> Any:
        """Returns the table in which the native kernel numbers the shapes that no metadata here has."""
        tables = self._shape_tables
        return tables.get(None) or tables.setdefault(None, new_table(self._ring and self._ring.memory))

    def lookup(self, ids: Collection[int]) -> list[CallMetadata]:
        infos = self._infos(ids)
        found = [infos[id].metadata for id in ids if id in infos]
        if reshaped := [id for id in ids if id > BASE_MASK and id & BASE_MASK in infos]:
            all_shapes = json.loads(self._shape_tables[None].lookup([id >> SHAPES_SHIFT for id in reshaped]))
            for id, shapes in zip(reshaped, all_shapes, strict=True):
                if shapes is not None:
                    found.append(infos[id & BASE_MASK].metadata._replace(id=id, shapes=shapes))
        return found

    def groups(self, ids: Iterable[int]) -> list[Group]:
        """Returns the groups of these calls, also those that the job has destroyed since."""
        return [counter.describe() for counter in {info.counter for info in self._infos(ids).values()}]

    def release_sent(self) -> None:
        """Call this after each batch. An entry outlives two, since an event is queued after its lookup."""
        for id in self._expiring:
            del self._evicted[id]
        self._expiring = list(self._evicted)

    def busiest_thread(self, uses: Mapping[int, int]) -> ThreadId | None:
        """Returns the Python thread that made the most calls. `uses` counts the calls by metadata id."""
        calls = Counter[ThreadId]()
        for id, count in uses.items():
            if (entry := self._by_id.get(id & BASE_MASK)) and entry[1].metadata.thread != TORCH_THREAD:
                calls[entry[1].thread] += count
        return max(calls, key=calls.__getitem__, default=None)

    def _infos(self, ids: Iterable[int]) -> dict[int, CallInfo]:
        bases = {id & BASE_MASK for id in ids}
        found = (entry[1] if (entry := self._by_id.get(id)) else self._evicted.get(id) for id in bases)
        return {info.metadata.id: info for info in found if info}

    def _add(self, key: tuple[Any, ...], info: CallInfo) -> CallInfo:
        id = info.metadata.id
        self.by_key[key], self._by_id[id] = info, (key, info)
        if oldest := self._by_id.get(id - MAX_DESCRIPTIONS):
            if self._ring is not None and len(self._evicted) < MAX_UNSENT:
                self._evicted[id - MAX_DESCRIPTIONS] = oldest[1]
            del self._by_id[id - MAX_DESCRIPTIONS]
            self.by_key.pop(oldest[0], None)
            for callback in on_expiry:
                callback(id - MAX_DESCRIPTIONS)
        if self._ring is not None:
            self._ring.groups.put(info.counter.index, info.counter.describe())
            self._ring.descriptions.put(id, info.metadata)
        return info


def _new_metadata(op_type: str, frame: FrameType | None, timeout_seconds: float | None) -> CallMetadata:
    # `current_thread` would register torch's own threads with `threading` for good.
    thread = next((t.name for t in threading.enumerate() if t.ident == threading.get_ident()), TORCH_THREAD)
    site = frame and format_frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    handling = as_handled(sys.exc_info()[1], MAX_HANDLED_LENGTH)
    return CallMetadata(
        _next_id(), op_type, thread=thread, site=site, timeout_seconds=timeout_seconds, handling=handling
    )
