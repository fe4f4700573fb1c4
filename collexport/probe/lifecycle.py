"""Implements `enable`, `disable` and `status`, and reacts to group creation, forks and exit.

torch takes seconds to import, so whatever needs it is imported only when the job has done so.
"""

import atexit
import logging
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any

from collexport.probe.capture import callbacks
from collexport.probe.integrations import child_processes, ray_train
from collexport.probe.integrations.import_hook import after_import
from collexport.probe.log import contained, error_counts, error_text, log_message, raised_at, warn
from collexport.probe.transport.sigterm import sigterm
from collexport.protocol.events import CAPTURE_STAGE, STOP_SIGNALS, ExitInfo, Joining
from collexport.report import Finding, Report, timestamp
from collexport.settings import Settings, load

if TYPE_CHECKING:
    from collexport.probe.default_group import World
    from collexport.probe.session import Session
    from collexport.probe.torch_patches import Rendezvous
    from collexport.probe.transport.join_reporter import JoinReporter
    from collexport.probe.transport.sender import Sender

# How long an exiting process waits for its last batch to reach the hub, and for hooks to run.
EXIT_SECONDS = 1.5


class _OnRelease:
    """Calls a function when it is freed. `atexit` frees its handlers' arguments once all of them have run."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __del__(self) -> None:
        self._function()


class _Monitor:
    def __init__(self) -> None:
        self.settings: Settings | None = None
        self.under_run = False
        self.is_script_in_control = False  # once it has called `enable()` or `disable()`
        self.senders: list[Sender] = []  # the latest, and any earlier one that is still reporting its exit
        self._world: World | None = None
        self._session: Session | None = None
        self._joining: Joining | None = None  # from the rendezvous until the ranks have met
        self._join_reporter: JoinReporter | None = None
        self._exit_seconds = 0.0  # what is left of EXIT_SECONDS
        self._watching = False
        self._announced: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def is_enabled_by_run(self) -> bool:
        return self.under_run and not self.is_script_in_control

    def watch(self) -> None:
        if not self._watching:
            self._watching = True
            os.register_at_fork(after_in_child=self._after_fork)
            atexit.register(lambda _: None, _OnRelease(self._after_exit_handlers))
            after_import("torch", self._watch_torch)

    def enable(self, settings: Settings) -> None:
        was_enabled_by_run, self.is_script_in_control = self.is_enabled_by_run, True
        if was_enabled_by_run and settings == self.settings:
            return
        if self._session is not None and not (self._session.settings == settings and self._session.resume()):
            self._end_session(ExitInfo("disabled", time.monotonic_ns()))
        self.settings = settings
        self.watch()
        child_processes.enable_in_children(self._for_workers)
        self._begin_session()

    def _for_workers(self) -> Settings | None:
        """Returns None in a rank, since its own children, such as a checkpoint writer, are not ranks."""
        return self.settings if self._world is None else None

    def disable(self) -> None:
        self.settings, self.is_script_in_control = None, True
        self._stop_reporting()
        if self._session is not None:
            self._session.pause()

    def _load_default(self) -> None:
        """Loads the settings late: only ranks get here, and by then `python -m` has named the script."""
        if self.is_enabled_by_run and self.settings is None and not (loaded := load({}, warn)).disabled:
            self.settings = loaded

    def _watch_torch(self) -> None:
        with contained(CAPTURE_STAGE):
            import torch.distributed

            if torch.distributed.is_available():
                from collexport.probe import torch_patches

                torch_patches.watch_default_group(self._on_default_group)
                torch_patches.watch_rendezvous(self._meeting)
                torch_patches.watch_connecting(self._connecting, self._on_full_subgroup)
                torch_patches.watch_subgroups(_making_group, self._announce)

    @contextmanager
    def _meeting(self, rendezvous: "Rendezvous") -> Iterator[None]:
        """A rank can wait for ever for the store: rank 0 until all have come, and the others for rank 0."""
        rank, size, backends = rendezvous.rank, rendezvous.size, rendezvous.backends
        with contained("the network check"):
            self._load_default()
            if self.settings is not None:
                from collexport.probe.preflight import check_alone

                check_alone(backends, self.settings.node_name)
        with contained(CAPTURE_STAGE):
            self._stop_reporting()
            self._joining = joining = Joining(time.monotonic_ns(), rendezvous.timeout_seconds)
            if self.settings is not None and 0 < rank < size:
                from collexport.probe.transport.join_reporter import JoinReporter

                place = str(rendezvous.server or rendezvous.url)
                self._join_reporter = JoinReporter(self.settings, rank, size, place, joining, self._has_hub)
            elif self.settings is not None and (store := rendezvous.open_store_early()) is not None:
                self._begin_world(rank, size, store, backends, joining)
                del store
        with self._ending_on_error():
            yield

    @contextmanager
    def _connecting(
        self, rank: int, size: int, store: Any, backends: set[str], timeout_seconds: float | None
    ) -> Iterator[None]:
        """Monitoring begins before the ranks meet, or a job that aborts at once would leave no events."""
        with contained(CAPTURE_STAGE):
            self._load_default()
            has_begun = self._world is not None and self._world.is_connecting
            if self.settings is not None and rank >= 0 and not has_begun:  # with MPI, the rank comes later
                joining = self._joining or Joining(time.monotonic_ns(), timeout_seconds)
                self._begin_world(rank, size, store, backends, joining)
        with self._ending_on_error():
            yield

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with contained("shutting down"):
                self._end_world(exit_info := _exit_info_of(error))
                self._end_joining(exit_info)
            raise

    def _has_hub(self) -> bool:
        return (session := self._session) is not None and session.sender.has_found_hub

    def _end_joining(self, failure: ExitInfo | None = None) -> None:
        reporter, self._join_reporter, self._joining = self._join_reporter, None, None
        if reporter is not None:
            reporter.stop(failure)

    def _on_full_subgroup(self, backends: set[str]) -> None:
        with contained("the network check"):
            if self._world is not None and not backends <= self._world.backends:
                self._world.backends |= backends
                if self._session is not None:
                    self._session.check_network(backends)

    def _on_default_group(self, group: Any) -> None:
        with contained(CAPTURE_STAGE):
            self._end_joining()
            if group is not None and self._world is not None and self._world.is_connecting:
                self._world.joining = None
                if self._session is not None:
                    self._session.note_connected()
            else:
                self._end_world(_exit_info_of(_error_at_destroy())._replace(is_final=ray_train.is_worker()))
                if group is not None:
                    from collexport.probe.torch_internals import backends, library_of, store_of

                    self._load_default()
                    # Never from RANK: several launchers leave that unset or wrong.
                    libraries = {library_of(name) for name in backends(group).values()}
                    self._begin_world(group.rank(), group.size(), store_of(group), libraries)
        if group is not None:
            self._announce(group)

    def _begin_world(
        self, rank: int, size: int, store: Any, backends: set[str], joining: Joining | None = None
    ) -> None:
        from collexport.probe.default_group import World

        settings = self.settings or load({}, warn=lambda problem: None)
        self._world = World(rank, size, store, backends, joining, settings)
        self._stop_reporting()
        self._register_exit()
        self._begin_session()

    def _announce(self, group: Any) -> None:
        if group not in self._announced:
            self._announced.add(group)
            callbacks.on_process_group.call(group, group.group_name)

    def _begin_session(self) -> None:
        if self.settings is not None and self._world is not None and self._session is None:
            from collexport.probe.session import Session

            self._session = Session(self.settings, self._world)
            self.senders = [sender for sender in self.senders if not sender.join(0)] + [self._session.sender]

    def _end_session(self, exit_info: ExitInfo) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.leave(exit_info)

    def _end_world(self, exit_info: ExitInfo) -> None:
        if self._world is not None:
            self._world.finish_timing(waits_for_device=exit_info.outcome == "finished")
        self._end_session(exit_info)
        world, self._world = self._world, None
        if world is not None:
            world.close()

    def _stop_reporting(self, failure: ExitInfo | None = None) -> None:
        """Ends the reports that go on after `destroy_process_group`."""
        for sender in self.senders:
            sender.stop_reporting(failure)

    def _register_exit(self) -> None:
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
            exit_info = _exit_info_of(sys.exc_info()[1] or getattr(sys, "last_value", None))
            session = self._session
            try:
                self._end_world(exit_info)
            except (KeyboardInterrupt, SystemExit):
                if session is not None:
                    session.leave(exit_info)
            deadline = time.monotonic() + EXIT_SECONDS
            work_tracking.drain_at_exit()
            waits: list[Callable[[float], object]] = [sender.wait_for_farewell for sender in self.senders]
            if exit_info.outcome != "finished":  # It may have failed after `destroy_process_group`.
                self._stop_reporting(exit_info)
                waits = [sender.join for sender in self.senders]
            for finish in waits + [thread.finish for thread in callbacks.threads]:
                finish(max(0.0, deadline - time.monotonic()))
            self._exit_seconds = max(0.0, deadline - time.monotonic())

    def _after_exit_handlers(self) -> None:
        """The sender outlives the job's own exit handlers, since a logger often hangs in one."""
        with contained("shutting down"), suppress(KeyboardInterrupt, SystemExit):
            for sender in self.senders[-1:]:
                sender.stop_at_exit()
                sender.join(self._exit_seconds)

    def _after_fork(self) -> None:
        with contained("a forked process"):
            if self._session is not None:
                self._session.abandon()
            if self._world is not None:
                self._world.abandon()
            sigterm.after_fork()
            self._world = self._session = self._join_reporter = None
            self.senders = []
            for thread in callbacks.threads:
                thread.reset()


@contextmanager
def _making_group(ranks: list[int] | None, number: int, timeout_seconds: float | None) -> Iterator[None]:
    call = None
    with contained(CAPTURE_STAGE):
        from collexport.probe.capture.install import begin_new_group

        call = begin_new_group(ranks, number, timeout_seconds)
    try:
        yield
    except BaseException as error:
        if call is not None:
            call.end(error=error)
        raise
    if call is not None:
        call.end()


def _error_at_destroy() -> BaseException | None:
    """The group may be destroyed in a `finally`, by Ray, or at exit, as Lightning does on NCCL."""
    uncaught = None if threading.main_thread().is_alive() else getattr(sys, "last_value", None)
    return sys.exc_info()[1] or ray_train.train_function_error() or uncaught


def _exit_info_of(error: BaseException | None) -> ExitInfo:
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


_monitor = _Monitor()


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
        _monitor.watch()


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
