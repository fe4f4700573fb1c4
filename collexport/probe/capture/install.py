"""Puts a dispatcher kernel on every c10d operator: the native one if it has been built, else Python's.

Wrapping the functions of torch.distributed would miss DDP's C++ reducer and compiled graphs.
"""

import itertools

from collexport.native import builds
from collexport.probe.capture import python_kernel, work_tracking
from collexport.probe.capture.call import TrackedCall
from collexport.probe.capture.callbacks import hook_thread
from collexport.probe.capture.native_kernel import NativeKernel
from collexport.probe.capture.process_groups import GroupRegistry
from collexport.probe.capture.state import capture_state
from collexport.probe.device import coalescing
from collexport.probe.integrations.import_hook import Finder
from collexport.probe.log import warn
from collexport.probe.torch_internals import untraced
from collexport.protocol.events import BLOCKING, NO_PEER, Operation
from collexport.protocol.ring import Ring

_installed: list[NativeKernel | None] = []


def ensure_installed(world_size: int, wanted: str) -> GroupRegistry:
    """The first choice of a kernel is final: removing one that a thread is in trips an assert in torch."""
    if not _installed:
        _installed.append(native := None if wanted == "python" else _load())
        (native or python_kernel).install()
        coalescing.watch()
        untraced(Finder.find_spec)  # compiled code may import
        hook_thread.when_idle = work_tracking.release_stale
    new_count = native.new_count if (native := _installed[0]) else itertools.count
    capture_state.groups = GroupRegistry(world_size, new_count)
    return capture_state.groups


def attach(ring: Ring, wanted: str) -> str:
    """Returns the name of the kernel that will write to the ring."""
    if native := _installed[0]:
        native.share(ring)
        native.is_wanted = wanted != "python"
    return "native" if native and native.is_wanted else "python"


def begin_new_group(ranks: list[int] | None, number: int, timeout: float | None) -> TrackedCall | None:
    """Records `new_group` as a call: it is not an operator, but ranks wait for each other in it."""
    if capture_state.groups is None or capture_state.ring is None:
        return None
    counter = capture_state.groups.new_group
    members = counter.ranks if ranks is None else ranks
    info = capture_state.metadata_cache.for_new_group(members, timeout, counter)
    call = TrackedCall(capture_state.ring, info, Operation.NEW_GROUP, BLOCKING, 0, NO_PEER, 0, number)
    call.start(number_for_hooks=None)
    return call


def _load() -> NativeKernel | None:
    if (library := builds.find()) is None:
        return None
    try:
        return NativeKernel(library)
    except ImportError as error:
        warn(f"native capture cannot be loaded ({error}), so it is in Python. Delete {library}, and build.")
        return None
