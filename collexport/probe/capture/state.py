"""The state that both dispatcher kernels share, and the plan by which they record a call."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from collexport.probe.capture.call_metadata import CallInfo, MetadataCache, OperatorLayout, tensors
from collexport.probe.capture.callbacks import on_end, on_start
from collexport.probe.capture.process_groups import GroupCounter, GroupRegistry
from collexport.probe.log import report_bug
from collexport.probe.torch_internals import META, unbox_group
from collexport.protocol.events import BLOCKING, CAPTURE_STAGE, NO_PEER, UNTIMED
from collexport.protocol.ring import Ring

if TYPE_CHECKING:
    from collexport.probe.device.graphs import CapturedGraph


class CaptureState:
    """Holds the kernels' destinations. Setting any attribute invalidates the native kernel's plans.

    With no ring and no hook the kernels record nothing but go on counting, so that this rank's sequence
    numbers still agree with the others' when it is enabled again.
    """

    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.groups: GroupRegistry | None = None
        self.ring: Ring | None = None
        self.metadata_cache = MetadataCache()
        self.graph: CapturedGraph | None = None  # while the job captures one
        self.broken = False

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        self.on_change()

    def give_up(self) -> None:
        report_bug(CAPTURE_STAGE)
        self.broken = True


capture_state = CaptureState()

# The call's group; the count that numbers it, which a receive from any source lacks; the ring; its
# metadata, if anybody wants it; its payload, flags, peer and tag. A named tuple would cost 0.5 µs.
Plan = tuple[
    GroupCounter, Iterator[int] | None, Ring | None, CallInfo | None, list[torch.Tensor], int, int, int
]


def plan_for(layout: OperatorLayout, keyset: Any, args: tuple[Any, ...]) -> Plan | None:
    """Returns None for a call that is not even counted."""
    groups, ring = capture_state.groups, capture_state.ring
    if groups is None or capture_state.broken or keyset.has(META):
        return None
    group = unbox_group(args[layout.group])
    payload = tensors(args[layout.payload])
    on_host = not payload or payload[0].is_cpu
    counter = groups.counter(group, on_host)
    if counter is None:
        return None

    count: Iterator[int] | None = counter.collectives
    peer, tag = NO_PEER, 0
    if layout.is_message:
        count = None
        tag = args[layout.tag] if layout.tag is not None and on_host else 0  # NCCL ignores tags
        if layout.peer is not None:
            if not 0 <= args[layout.peer] < len(counter.ranks):
                return None  # the backend will raise
            peer = counter.ranks[args[layout.peer]]
            count = counter.messages(layout.operation, peer, tag)

    is_wanted = ring is not None or on_start.handles or on_end.handles or capture_state.graph
    info = capture_state.metadata_cache.for_call(layout, args, payload, group, counter) if is_wanted else None
    flags = (BLOCKING if layout.blocks(args) else 0) | (0 if on_host else UNTIMED)
    return counter, count, ring, info, payload, flags, peer, tag
