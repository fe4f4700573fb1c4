"""Reports how a rank's process ends, and keeps its sender alive for as long as the job's code runs."""

import atexit
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from collexport.probe.capture import callbacks
from collexport.probe.integrations import ray_train
from collexport.probe.log import contained, error_text, raised_at
from collexport.probe.monitor import Monitor
from collexport.protocol.events import STOP_SIGNALS, ExitInfo

# How long an exiting process waits for its last batch to reach the hub, and for hooks to run.
EXIT_SECONDS = 1.5


class _OnRelease:
    """Calls a function when it is freed. `atexit` frees its handlers' arguments once all of them have run."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __del__(self) -> None:
        self._function()


class ExitHandlers:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._exit_seconds = 0.0  # what is left of EXIT_SECONDS
        atexit.register(lambda _: None, _OnRelease(self._after_exit_handlers))

    def register(self) -> None:
        """Makes the report of the exit come before all exit handlers that the process has so far."""
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing is not None and multiprocessing.parent_process() is not None:
            from multiprocessing.util import Finalize  # a forked worker ends without running `atexit`

            Finalize(None, self._at_exit, exitpriority=0)

    def _at_exit(self) -> None:
        """Without us the process would be gone, so a signal that ends it here is not an error."""
        with contained("shutting down"), suppress(KeyboardInterrupt, SystemExit):
            from collexport.probe.capture import work_tracking

            # The exit is reported first: its time matters, and the launcher may kill us at any moment.
            exit_info = exit_info_of(sys.exc_info()[1] or getattr(sys, "last_value", None))
            session = self._monitor.session
            try:
                self._monitor.end_world(exit_info)
            except (KeyboardInterrupt, SystemExit):
                if session is not None:
                    session.leave(exit_info)
            deadline = time.monotonic() + EXIT_SECONDS
            work_tracking.drain_at_exit()
            senders = self._monitor.senders
            waits: list[Callable[[float], object]] = [sender.wait_for_farewell for sender in senders]
            if exit_info.outcome != "finished":  # It may have failed after `destroy_process_group`.
                self._monitor.stop_reporting(exit_info)
                waits = [sender.join for sender in senders]
            for finish in waits + [thread.finish for thread in callbacks.threads]:
                finish(max(0.0, deadline - time.monotonic()))
            self._exit_seconds = max(0.0, deadline - time.monotonic())

    def _after_exit_handlers(self) -> None:
        """The sender outlives the job's own exit handlers, since a logger often hangs in one."""
        with contained("shutting down"), suppress(KeyboardInterrupt, SystemExit):
            for sender in self._monitor.senders[-1:]:
                sender.stop_at_exit()
                sender.join(self._exit_seconds)


def error_at_destroy() -> BaseException | None:
    """The group may be destroyed in a `finally`, by Ray, or at exit, as Lightning does on NCCL."""
    uncaught = None if threading.main_thread().is_alive() else getattr(sys, "last_value", None)
    return sys.exc_info()[1] or ray_train.train_function_error() or uncaught


def exit_info_of(error: BaseException | None) -> ExitInfo:
    now_ns = time.monotonic_ns()
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return ExitInfo("finished", now_ns)
    if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code - 128 in STOP_SIGNALS:
        return ExitInfo("stopped", now_ns, signal=error.code - 128)
    if isinstance(error, KeyboardInterrupt):
        return ExitInfo("stopped", now_ns, signal=signal.SIGINT)
    if isinstance(error, SystemExit):  # torch.multiprocessing.spawn turns each exception into one
        error = error.__context__ or error
    return ExitInfo("failed", now_ns, error_text(error), raised_at(error))
