"""Connects capture to the sender while monitoring is enabled and a default group exists."""

import functools
import os
import socket
from contextlib import suppress
from time import monotonic_ns

from collexport.network import launcher_env
from collexport.probe import preflight, torch_patches, user_annotations, versions
from collexport.probe.capture import work_tracking
from collexport.probe.capture.call_metadata import MetadataCache
from collexport.probe.capture.install import kernels
from collexport.probe.capture.state import capture_state
from collexport.probe.default_group import World, set_timing
from collexport.probe.device.timer import timer
from collexport.probe.log import contained, unless_failed, warn
from collexport.probe.sampling.loaders import loaders
from collexport.probe.steps import OptimizerSteps, step_log
from collexport.probe.transport.batcher import Batcher
from collexport.probe.transport.discovery import NoHub, choose_hub, job_info
from collexport.probe.transport.exit_notices import exit_notices
from collexport.probe.transport.sender import Sender
from collexport.protocol.events import CAPTURED_FIELDS, EXPECT, GAP, UNEXPECT, ExitInfo, RankIdentity
from collexport.protocol.ring import Ring
from collexport.protocol.wire import clock_id, network_id
from collexport.settings import Settings


def _warn_of_unused(settings: Settings) -> None:
    """A shared hub calls no URL and writes to no folder that a job names."""
    if settings.webhook:
        warn("this job's COLLEXPORT_WEBHOOK is not used: a shared hub posts to its own. Set it there.")
    if settings.file_sd_dir:
        warn("this job's COLLEXPORT_FILE_SD_DIR is not used: let Prometheus scrape the shared hub.")


@functools.cache
def _watch_training() -> None:
    """The optimizers' hooks are never removed, since another thread may be going through them."""
    with contained("counting steps"):
        OptimizerSteps(step_log.note_optimizer_step)
    with contained("watching data loaders"):
        torch_patches.watch_loader_workers(loaders.note_start)


class Session:
    """Records and sends events. It begins with `enable()` or with the group, whichever comes later."""

    def __init__(self, settings: Settings, world: World) -> None:
        kernels.install(settings.capture)
        job = job_info(settings, world.launch_id(), world.size)
        ring = Ring(settings.queue_size, origin := monotonic_ns())
        source = RankIdentity(
            rank=world.rank,
            member=world.member,
            node=settings.node_name,
            host=socket.gethostname(),
            pid=os.getpid(),
            clock=clock_id(),
            capture=kernels.name,
            origin=origin,
            memory=world.shared_memory_marker().token,
            is_node_given=settings.node is not None,
            network=network_id(),
            agent_pid=launcher_env.torchrun_pid(),
            cores=os.cpu_count() or 0,
            versions=unless_failed("reading versions", lambda: versions.describe(world.rank)) or "",
        )
        self.settings = settings
        set_timing(settings.timing)
        self._world = world
        if settings.hub and world.rank == 0:
            _warn_of_unused(settings)
        self._batcher = Batcher(job, source, ring, world)
        self._batcher.timeline.install()
        exit_notices.install()
        _watch_training()
        step_log.take()  # those of an earlier run
        has_problem = self.check_network(world.backends, is_ahead=world.is_connecting)
        hub = choose_hub(settings, world.store, world.rank, world.size)
        if world.is_connecting and (world.rank == 0 or settings.hub):
            # So that each rank finds the hub before its first collective.
            with world.store.on_training_thread(), suppress(NoHub):  # the sender will try again, and warn
                hub.find()
        self.sender = Sender(self._batcher, hub, when_all_report=world.shared_memory_marker().release)
        self.sender.start(wait_for_init=world.is_connecting and not has_problem)
        self._connect()

    def check_network(self, backends: set[str], is_ahead: bool = True) -> bool:
        """Returns whether there is a problem. `is_ahead` is False if the backends are set up already."""
        with contained("the network check"):
            known = {choice.backend for choice in self._batcher.choices}
            choices = preflight.predict(backends - known)
            if not is_ahead:  # gloo has its address, so the variable must have been changed since
                choices = [c for c in choices if (c.backend, c.flaw) != ("gloo", "missing")]
            self._batcher.choices = [*self._batcher.choices, *choices]
            return is_ahead and preflight.check_with_others(choices, self._batcher.source, self._world)
        return False

    def note_connected(self) -> None:
        """Only ranks on rank 0's node gain anything by looking for the hub at once."""
        is_near = os.environ.get("GROUP_RANK", "0") == "0"
        self.sender.note_connected(self._world.store.on_training_thread() if is_near else None)

    def pause(self) -> None:
        self._disconnect()
        self.sender.pause()

    def resume(self) -> bool:
        """Returns False if the sender has ended in the meantime."""
        if resumed := self.sender.resume():
            self._write_phase(GAP)
            self._batcher.timeline.install()
            self._connect()
        return resumed

    def leave(self, exit_info: ExitInfo) -> None:
        self._disconnect()
        work_tracking.release_stale(older_than_ns=0)
        self.sender.leave(exit_info)

    def abandon(self) -> None:
        """Stops in a forked child, which must not write to the parent's ring."""
        self._disconnect()

    def _connect(self) -> None:
        capture_state.metadata_cache, capture_state.ring = self._batcher.descriptions, self._batcher.ring
        user_annotations.on_change[:] = [self._record_expected_wait]
        timer.on_sticky_error = self._leave_without_device

    def _disconnect(self) -> None:
        capture_state.ring, capture_state.metadata_cache = None, MetadataCache()
        user_annotations.on_change.clear()
        timer.on_sticky_error, timer.is_watched = lambda text: None, False
        self._batcher.timeline.remove()

    def _leave_without_device(self, error: str) -> None:
        """The host may not notice for long, but the rank can make no more calls."""
        self.sender.leave(ExitInfo("failed", monotonic_ns(), error, is_device_error=True))

    def _record_expected_wait(self) -> None:
        self._write_phase(EXPECT if user_annotations.open_blocks else UNEXPECT)

    def _write_phase(self, phase: int) -> None:
        self._batcher.ring.writer.put(phase, monotonic_ns(), *[0] * (CAPTURED_FIELDS - 2))
