"""Puts a dispatcher kernel on every c10d operator: Python's at once, and the native one when it is built.

Wrapping the functions of torch.distributed would miss DDP's C++ reducer and compiled graphs.
"""

import os
import threading
from pathlib import Path

from collexport.native import builds
from collexport.native.background import BackgroundBuild
from collexport.probe.capture import python_kernel, work_tracking
from collexport.probe.capture.call import TrackedCall
from collexport.probe.capture.callbacks import hook_thread
from collexport.probe.capture.native_kernel import NativeKernel
from collexport.probe.capture.process_groups import GroupRegistry
from collexport.probe.capture.state import capture_state
from collexport.probe.device import coalescing
from collexport.probe.integrations.import_hook import Finder
from collexport.probe.log import unless_failed, warn
from collexport.probe.torch_internals import untraced
from collexport.probe.transport.launcher import spare_cores
from collexport.protocol.events import BLOCKING, NO_PEER, Operation


class Kernels:
    """No kernel is ever removed: doing so while a thread is in it trips an assert in torch."""

    def __init__(self) -> None:
        self._is_installed = self._wants_native = False
        self._native: NativeKernel | None = None
        self._load_error: str | None = None
        self._build = BackgroundBuild(spare_cores)
        self._changing = threading.RLock()

    @property
    def name(self) -> str:
        return "native" if self._native and self._wants_native else "python"

    @property
    def problem(self) -> str | None:
        """Why capture stays in Python although it need not, with the remedy."""
        is_missed = self._wants_native and not self._native
        return self._load_error or self._build.problem if is_missed else None

    @property
    def is_building(self) -> bool:
        return self._build.is_running

    def install(self, wanted: str) -> None:
        """`wanted` is the setting CAPTURE."""
        if not self._is_installed:
            self._is_installed = True
            python_kernel.install()
            coalescing.watch()
            untraced(Finder.find_spec)  # compiled code may import
            hook_thread.when_idle = work_tracking.release_stale
            lock = self._changing  # so that no child has half of the native kernel
            os.register_at_fork(
                before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
            )
            os.register_at_fork(after_in_child=self._build.abandon)
        self._wants_native = wanted != "python"
        if self._native:
            self._native.planner.is_wanted = self._wants_native
            capture_state.on_change()
        elif self._wants_native and (library := builds.find()):
            self.change_over(library)

    def follow_build(self) -> None:
        """Has the native kernel built, and then changes over. Call it often, on a thread of ours."""
        is_due = self._wants_native and not (self._native or self._load_error)
        if is_due and (library := unless_failed("building native capture", self._build.poll)):
            unless_failed("loading native capture", lambda: self.change_over(library))

    def change_over(self, library: Path) -> None:
        with self._changing:
            if self._native or self._load_error:
                return
            try:
                native = NativeKernel(library)
            except ImportError as error:
                self._load_error = f"{library} cannot be loaded ({error}). Delete it."
                warn(f"capture is in Python, since {self._load_error}")
                return
            self._load_error = "native capture could not be installed. The job's log has the error."
            native.install()
            self._native, self._load_error = native, None


kernels = Kernels()


def ensure_installed(world_size: int, wanted: str) -> GroupRegistry:
    kernels.install(wanted)
    capture_state.groups = GroupRegistry(world_size)
    return capture_state.groups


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
