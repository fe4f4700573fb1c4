"""Loads the C++ dispatcher kernel, and puts it in front of the Python one while the job runs."""

import importlib.util
from pathlib import Path
from typing import Any

from collexport.native.compiler import MODULE
from collexport.probe import torch_internals
from collexport.probe.capture import call, call_metadata, work_tracking
from collexport.probe.capture.callbacks import on_end, on_start
from collexport.probe.capture.native_hooks import NativeHooks
from collexport.probe.capture.native_plans import Planner
from collexport.probe.capture.operator_layout import operators
from collexport.probe.capture.state import capture_state
from collexport.probe.device import native_timing


class NativeKernel:
    """The loaded C++ library. Creating it raises ImportError if the library cannot be loaded."""

    def __init__(self, library: Path) -> None:
        spec: Any = importlib.util.spec_from_file_location(MODULE, library)
        self._native: Any = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._native)
        self._hooks = NativeHooks(self._native)
        self.planner = Planner(self._native, self._hooks)

    def install(self) -> None:
        """Any time is safe: each call goes to one kernel, and both share the ring and the counts."""
        native = self._native
        native_timing.install(native)
        call_metadata.on_expiry[:] = [native.expire]
        capture_state.on_change = self._invalidate_plans
        on_start.on_change = on_end.on_change = self._follow_hooks
        self._follow_hooks()
        for name, _, layout in operators():
            bare, _, overload = name.partition(".")
            native.define_planner(bare, overload)
            torch_internals.register("collexport_plan", name, self.planner.kernel(layout))
            native.install(bare, overload, layout)
        native.set_tracking_times(call.tracking_times)
        for name, _ in work_tracking.waiting_operators():
            native.install_wait(f"_c10d_functional::{name}")
        work_tracking.replace_wait(native.wait_method)

    def _follow_hooks(self) -> None:
        self._hooks.count_collections(bool(on_start.handles or on_end.handles))
        self._invalidate_plans()

    def _invalidate_plans(self) -> None:
        self._native.clear_plans()
        # Another thread may change the state between our reading it and the call.
        while True:
            self._native.set_enabled(is_on := _is_on())
            if is_on == _is_on():
                return


def _is_on() -> bool:
    return capture_state.groups is not None and not capture_state.broken
