"""Makes a batch of all that this rank has seen since the previous one."""

import gc
import threading
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from time import monotonic_ns

from collexport.probe import user_annotations
from collexport.probe.capture.call_metadata import MetadataCache
from collexport.probe.capture.install import kernels
from collexport.probe.capture.unseen_calls import unseen_calls
from collexport.probe.default_group import World
from collexport.probe.device.main_stream import main_stream
from collexport.probe.device.timer import timer
from collexport.probe.log import error_counts, unless_failed
from collexport.probe.sampling import stacks, thread_stats
from collexport.probe.sampling.gc_monitor import GcMonitor, planned_every
from collexport.probe.sampling.loaders import loaders
from collexport.probe.sampling.progress import ProgressMeter
from collexport.probe.sampling.thread_sampler import ThreadSampler
from collexport.probe.steps import step_log
from collexport.protocol.events import (
    Batch,
    Event,
    ExitInfo,
    InterfaceSelection,
    JobInfo,
    Pause,
    RankIdentity,
    Stack,
)
from collexport.protocol.ring import Ring

_TIME, _GROUP, _DESCRIPTION = map(Event._fields.index, ["time_ns", "group", "description"])


class Batcher:
    """It is created on the training thread, and used on the sender's thread."""

    def __init__(self, job: JobInfo, source: RankIdentity, ring: Ring, world: World) -> None:
        self.job = job
        self.ring = ring
        self.timeline = GcMonitor()
        self.descriptions = MetadataCache(ring)
        self.sampler = ThreadSampler(timer.is_busy, main_stream.take_busy_share)
        self.source = source
        self.choices: list[InterfaceSelection] = []
        self._world = world
        self._progress = ProgressMeter()
        self._own_cpu = thread_stats.OwnThreads()
        self._training_thread = threading.get_ident()

    @property
    def is_connecting(self) -> bool:
        return self._world.is_connecting

    def take(self, farewell: ExitInfo | None, with_stack: bool) -> Batch:
        until_ns, position = timer.until_ns or monotonic_ns(), self.ring.position
        columns = self.ring.drain()
        uses = Counter(columns[_DESCRIPTION])
        self.sampler.thread = self.descriptions.busiest_thread(uses) or self.sampler.thread
        times_ns = columns[_TIME]
        no_counts = [array("q", [count]) * len(times_ns) for count in self.timeline.collections]
        pauses, counts = unless_failed("timing GC", lambda: self._collections(times_ns)) or ([], no_counts)
        run_queue_ns = thread_stats.scheduling(self.sampler.thread.native_id).run_queue_ns
        samples, native_run_queue_ns = unless_failed("sampling", self.sampler.take) or ([], None)
        steps = step_log.take()
        descriptions, groups = self.descriptions.lookup(uses), self.descriptions.groups(uses)
        groups += self._world.groups.describe(
            set(columns[_GROUP]) - {group.index_on_rank for group in groups}
        )
        self.descriptions.release_sent()
        if "timing GC" in error_counts:
            self.timeline.remove()
        else:
            until_ns = min(until_ns, self.timeline.running_since_ns or until_ns)
        if self.source.capture != kernels.name:
            self.source = replace(self.source, capture=kernels.name)
        return Batch(
            job=self.job,
            source=self.source,
            until_ns=until_ns,
            position=position,
            columns=columns + counts,
            groups=groups,
            descriptions=descriptions,
            pauses=pauses,
            dropped=self.ring.dropped,
            gc_collections=list(self.timeline.collections),
            gc_pause_ns=list(self.timeline.pause_ns),
            gc_threshold=gc.get_threshold()[0] if gc.isenabled() else 0,
            gc_planned_every=next(iter(planned_every[:]), None),
            run_queue_ns=run_queue_ns,
            samples=samples,
            native_run_queue_ns=native_run_queue_ns,
            expects_wait=bool(user_annotations.open_blocks),
            choices=self.choices,
            is_connecting=self.is_connecting,
            stack=self.stack(with_stack),
            farewell=farewell,
            device=timer.describe(),
            errors=list(error_counts.items()),
            joining=self._world.joining,
            steps=steps[-1:] if self.sampler.mean_seconds == 0 else steps,
            worker_starts=loaders.take_starts(),
            cpu_ns=self._own_cpu.total_ns(),
            capture_problem=kernels.problem,
            is_building=kernels.is_building,
            unseen_calls=unseen_calls(self._world.groups),
        )

    def stack(self, is_wanted: bool) -> Stack | None:
        if not is_wanted:
            self._progress.reset()
            return None
        sample = partial(stacks.sample, self._training_thread, self._progress, timer.device is not None)
        return unless_failed("taking stacks", sample)

    def _collections(self, times_ns: Sequence[int]) -> tuple[list[Pause], list["array[int]"]]:
        pauses = self.timeline.take_pauses()
        self.timeline.follow(self.sampler.thread.ident)
        return pauses, self.timeline.counts_at(times_ns)
