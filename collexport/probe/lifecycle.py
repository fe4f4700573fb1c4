"""Implements `enable`, `disable`, `status` and `on_finding`.

torch takes seconds to import, so whatever needs it is imported only when the job has done so.
"""

import logging
import os
from collections.abc import Callable
from datetime import datetime
from typing import Any

from collexport.probe.capture import callbacks
from collexport.probe.exiting import ExitHandlers
from collexport.probe.integrations import ray_train
from collexport.probe.integrations.import_hook import after_import
from collexport.probe.joining import GroupWatcher
from collexport.probe.log import contained, error_counts, log_message, warn
from collexport.probe.monitor import Monitor
from collexport.protocol.events import CAPTURE_STAGE
from collexport.report import Finding, Report, timestamp
from collexport.settings import Settings, load

_monitor = Monitor()


def enable(**settings: Any) -> None:
    """Start monitoring, before or after `init_process_group`. A second call does nothing.

    This is no collective: it waits neither for another rank nor for the hub. Each keyword overrides
    the variable COLLEXPORT_<NAME>. An unknown keyword raises TypeError and a wrong value ValueError.
    """
    first = _monitor.settings is None
    loaded = load(settings, warn if first else lambda problem: None)
    if not (first or _monitor.is_enabled_by_run):
        return
    if loaded.disabled:
        disable()
        return
    with contained(CAPTURE_STAGE):
        if loaded.capture == "native":
            _build_native()
        _monitor.enable(ray_train.with_job_name(loaded))
        watch()


def _build_native() -> None:
    from collexport.native import builds, compiler

    if builds.find() is None:
        try:
            compiler.find_compiler()
            log_message(
                logging.INFO, "compiling native capture. `collexport build` does that ahead of the job."
            )
            builds.build(builds.cache_folder())
        except compiler.BuildError as error:
            warn(f"capture is in Python, and not native: {error}")


def enable_by_default() -> None:
    """Monitor any default group under `collexport run`, unless the script calls `enable` or `disable`."""
    _monitor.under_run = True
    if _monitor.is_enabled_by_run:
        watch()


def watch() -> None:
    """Capture calls as soon as there is a default group. Hooks need this even without `enable()`."""
    with contained(CAPTURE_STAGE):
        if not _monitor.is_watching:
            _monitor.is_watching = True
            os.register_at_fork(after_in_child=_monitor.after_fork)
            after_import("torch", GroupWatcher(_monitor, ExitHandlers(_monitor)).watch_torch)


def on_finding(fn: Callable[[Finding], object]) -> callbacks.Handle:
    """Call `fn(finding)` when a finding appears, and again with `finding.cleared` set when it clears.

    It runs on every rank that registers it, on a thread of its own. Returns a handle with `remove()`.
    """
    return callbacks.on_finding.add(fn)


def disable() -> None:
    """Stop monitoring this rank. `enable()` starts it again."""
    with contained("shutting down"):
        _monitor.disable()


def status() -> Report:
    """Return the latest report that this rank has. It never blocks."""
    if senders := _monitor.senders:
        return senders[-1].report()
    now = timestamp(datetime.now())
    if _monitor.settings is None and not _monitor.is_enabled_by_run:
        return Report(generated_at=now, state="unknown", summary="collexport is not enabled")
    if CAPTURE_STAGE in error_counts:
        return Report(generated_at=now, state="unknown", summary="calls cannot be captured; the log says why")
    job = (_monitor.settings or Settings()).job
    return Report(job=job, generated_at=now, state="starting", summary="waiting for init_process_group")
