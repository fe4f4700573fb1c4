"""The state that both dispatcher kernels share, and the lookup of what is known of a call."""

from collections.abc import Callable
from sys import _getframe, exc_info
from threading import get_ident
from typing import TYPE_CHECKING, Any
from weakref import ref

from collexport.probe.capture.call_metadata import CallInfo, MetadataCache
from collexport.probe.capture.call_site import user_frame
from collexport.probe.capture.operator_layout import Arguments, OperatorLayout
from collexport.probe.capture.process_groups import GroupRegistry
from collexport.probe.log import report_bug
from collexport.probe.torch_internals import META, unbox_group
from collexport.protocol.events import CAPTURE_STAGE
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


def info_for(layout: OperatorLayout, keyset: Any, args: Arguments) -> CallInfo | None:
    """Returns None for a call that is not even counted. It runs for every call, so it must be quick."""
    groups, cache = capture_state.groups, capture_state.metadata_cache
    if groups is None or capture_state.broken or keyset.has(META):
        return None
    frame = user_frame(_getframe(1).f_back)
    key = (
        layout,
        keyset.raw_repr(),
        ref(unbox_group(args[layout.group])),
        layout.signature(args),
        frame and (id(frame.f_code), frame.f_lasti),
        get_ident(),
        exc_info()[0],
    )
    return cache.by_key.get(key) or cache.add_call(key, layout, keyset, args, groups, frame)
