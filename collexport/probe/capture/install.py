"""Puts a dispatcher kernel on every c10d operator: the native one where it has been built.

Wrapping the functions of torch.distributed would miss DDP's C++ reducer and compiled graphs.
"""

import itertools

from collexport.native import builds
from collexport.probe.capture import python_kernel, work_tracking
from collexport.probe.capture.call import Call
from collexport.probe.capture.hook_status import courier
from collexport.probe.capture.native_kernel import NativeKernel
from collexport.probe.capture.process_groups import Groups
from collexport.probe.capture.state import tap
from collexport.probe.device import coalescing
from collexport.probe.integrations.import_hook import Finder
from collexport.probe.log import warn
from collexport.probe.torch_internals import untraced
from collexport.protocol.events import BLOCKING, NO_PEER, Operation
from collexport.protocol.ring import Ring

_installed: list[NativeKernel | None] = []


def begin(world_size: int, wanted: str) -> Groups:
    """The first choice of a kernel is for good: removing one that a thread is in trips an assert in torch."""
    if not _installed:
        _installed.append(native := None if wanted == "python" else _load())
        (native or python_kernel).install()
        coalescing.watch()
        untraced(Finder.find_spec)  # compiled code may import
        courier.when_idle = work_tracking.tidy
    tap.groups = Groups(world_size, native.new_count if (native := _installed[0]) else itertools.count)
    return tap.groups


def attach(ring: Ring, wanted: str) -> str:
    """Returns the name of the kernel that will write to it."""
    if native := _installed[0]:
        native.share(ring)
        native.is_wanted = wanted != "python"
    return "native" if native and native.is_wanted else "python"


def begin_new_group(ranks: list[int] | None, number: int, timeout_seconds: float | None) -> Call | None:
    """`new_group` is no operator, but ranks wait for each other in it."""
    if tap.groups is None or tap.ring is None:
        return None
    counter = tap.groups.new_group
    described = tap.descriptions.of_new_group(
        counter.ranks if ranks is None else ranks, timeout_seconds, counter
    )
    call = Call(tap.ring, described, Operation.NEW_GROUP, BLOCKING, 0, NO_PEER, 0, number)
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
