"""Follows `init_process_group`, `new_group` and `destroy_process_group`, and tells the monitor of them."""

import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from collexport.probe.capture import callbacks
from collexport.probe.exiting import ExitHandlers, error_at_destroy, exit_info_of
from collexport.probe.integrations import ray_train
from collexport.probe.log import contained
from collexport.probe.monitor import Monitor
from collexport.protocol.events import CAPTURE_STAGE, ExitInfo, Joining
from collexport.settings import load

if TYPE_CHECKING:
    from collexport.probe.torch_patches import Rendezvous
    from collexport.probe.transport.join_reporter import JoinReporter


class GroupWatcher:
    def __init__(self, monitor: Monitor, exit_handlers: ExitHandlers) -> None:
        self._monitor = monitor
        self._exit_handlers = exit_handlers
        self._joining: Joining | None = None  # from the rendezvous until the ranks have met
        self._join_reporter: JoinReporter | None = None
        self._announced: weakref.WeakSet[Any] = weakref.WeakSet()
        os.register_at_fork(after_in_child=self._after_fork)

    def watch_torch(self) -> None:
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
            if settings := self._monitor.load_settings():
                from collexport.probe.preflight import check_alone

                check_alone(backends, settings.node_name)
        with contained(CAPTURE_STAGE):
            self._monitor.stop_reporting()
            self._joining = joining = Joining(time.monotonic_ns(), rendezvous.timeout_seconds)
            settings = self._monitor.settings
            if settings and 0 < rank < size:
                from collexport.probe.transport.join_reporter import JoinReporter

                place = str(rendezvous.server or rendezvous.url)
                self._join_reporter = JoinReporter(settings, rank, size, place, joining, self._has_hub)
            elif settings and (store := rendezvous.open_store_early()) is not None:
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
            # With MPI, the rank is not known yet.
            if self._monitor.load_settings() and rank >= 0 and not self._monitor.is_connecting:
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
                self._monitor.end_world(exit_info := exit_info_of(error))
                self._end_joining(exit_info)
            raise

    def _has_hub(self) -> bool:
        return (session := self._monitor.session) is not None and session.sender.has_found_hub

    def _end_joining(self, failure: ExitInfo | None = None) -> None:
        reporter, self._join_reporter, self._joining = self._join_reporter, None, None
        if reporter is not None:
            reporter.stop(failure)

    def _on_full_subgroup(self, backends: set[str]) -> None:
        with contained("the network check"):
            world, session = self._monitor.world, self._monitor.session
            if world is not None and not backends <= world.backends:
                world.backends |= backends
                if session is not None:
                    session.check_network(backends)

    def _on_default_group(self, group: Any) -> None:
        with contained(CAPTURE_STAGE):
            self._end_joining()
            if group is not None and self._monitor.is_connecting:
                self._monitor.note_connected()
            else:
                exit_info = exit_info_of(error_at_destroy())
                self._monitor.end_world(exit_info._replace(is_final=ray_train.is_worker()))
                if group is not None:
                    from collexport.probe.torch_internals import backends, library_of, store_of

                    self._monitor.load_settings()
                    # Never from RANK: several launchers leave that unset or wrong.
                    libraries = {library_of(name) for name in backends(group).values()}
                    self._begin_world(group.rank(), group.size(), store_of(group), libraries)
        if group is not None:
            self._announce(group)

    def _begin_world(
        self, rank: int, size: int, store: Any, backends: set[str], joining: Joining | None = None
    ) -> None:
        from collexport.probe.default_group import World

        settings = self._monitor.settings or load({}, warn=lambda problem: None)
        self._monitor.world = World(rank, size, store, backends, joining, settings)
        self._monitor.stop_reporting()
        self._exit_handlers.register()
        self._monitor.begin_session()

    def _announce(self, group: Any) -> None:
        if group not in self._announced:
            self._announced.add(group)
            callbacks.on_process_group.call(group, group.group_name)

    def _after_fork(self) -> None:
        self._join_reporter = None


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
