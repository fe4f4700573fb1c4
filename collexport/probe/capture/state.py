"""Where the kernels write, and what both need to know of a call."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from collexport.probe.capture.call_metadata import Described, Descriptions, Layout, tensors
from collexport.probe.capture.hook_status import on_end, on_start
from collexport.probe.capture.process_groups import GroupCounter, Groups
from collexport.probe.log import report_bug
from collexport.probe.torch_internals import META, unbox_group
from collexport.protocol.events import BLOCKING, CAPTURE_STAGE, NO_PEER, UNTIMED
from collexport.protocol.ring import Ring

if TYPE_CHECKING:
    from collexport.probe.device.graphs import CapturedGraph


class Tap:
    """With no ring and no hook the kernels record nothing but go on counting.

    So this rank's sequence numbers still agree with the others' when it is enabled again.
    """

    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.groups: Groups | None = None
        self.ring: Ring | None = None
        self.descriptions = Descriptions()
        self.graph: CapturedGraph | None = None  # while the job captures one
        self.broken = False

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        self.on_change()

    def give_up(self) -> None:
        report_bug(CAPTURE_STAGE)
        self.broken = True


tap = Tap()

# The call's group; the count that numbers it, which a receive from any source lacks; the ring; its
# description, if anybody wants it; its payload, flags, peer and tag. A named tuple would cost 0.5 µs.
Plan = tuple[
    GroupCounter, Iterator[int] | None, Ring | None, Described | None, list[torch.Tensor], int, int, int
]


def plan_for(layout: Layout, keyset: Any, args: tuple[Any, ...]) -> Plan | None:
    """None for a call that is not even counted."""
    groups, ring = tap.groups, tap.ring
    if groups is None or tap.broken or keyset.has(META):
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

    is_wanted = ring is not None or on_start.handles or on_end.handles or tap.graph
    described = tap.descriptions.of_call(layout, args, payload, group, counter) if is_wanted else None
    flags = (BLOCKING if layout.blocks(args) else 0) | (0 if on_host else UNTIMED)
    return counter, count, ring, described, payload, flags, peer, tag
