"""Makes a batch of all that this rank has seen since the previous one."""

import gc
import threading
from collections import Counter
from time import monotonic_ns

from collexport.events import Batch, Choice, Event, Farewell, JobInfo, Source
from collexport.probe import expected, stacks, threads
from collexport.probe.descriptions import Descriptions
from collexport.probe.device.timer import timer
from collexport.probe.gc_timeline import GcTimeline, planned_every
from collexport.probe.sampler import Sampler
from collexport.probe.world import World
from collexport.ring import Ring

_TIME, _GROUP, _DESCRIPTION = map(Event._fields.index, ["time_ns", "group", "description"])


class Batcher:
    """Made on the training thread, used on the background thread."""

    def __init__(self, job: JobInfo, source: Source, ring: Ring, world: World) -> None:
        self.job = job
        self.ring = ring
        self.timeline = GcTimeline()
        self.descriptions = Descriptions(ring)
        self.sampler = Sampler()
        self.source = source
        self.choices: list[Choice] = []
        self._world = world
        self._training_thread = threading.get_ident()

    @property
    def is_connecting(self) -> bool:
        return self._world.is_connecting

    def take(self, farewell: Farewell | None, with_stack: bool) -> Batch:
        until_ns, position = timer.until_ns or monotonic_ns(), self.ring.position
        columns = self.ring.drain()
        pauses = self.timeline.take_pauses()
        uses = Counter(columns[_DESCRIPTION])
        self.sampler.thread = self.descriptions.busiest_thread(uses) or self.sampler.thread
        self.timeline.follow(self.sampler.thread.ident)
        run_queue_ns = threads.scheduling(self.sampler.thread.native_id).run_queue_ns
        samples, native_run_queue_ns = self.sampler.take()
        return Batch(
            job=self.job,
            source=self.source,
            until_ns=min(until_ns, self.timeline.running_since_ns or until_ns),
            position=position,
            columns=columns + self.timeline.counts_at(columns[_TIME]),
            groups=self._world.groups.describe(set(columns[_GROUP])),
            descriptions=self.descriptions.lookup(uses),
            pauses=pauses,
            dropped=self.ring.dropped,
            gc_collections=list(self.timeline.collections),
            gc_pause_ns=list(self.timeline.pause_ns),
            gc_threshold=gc.get_threshold()[0] if gc.isenabled() else 0,
            gc_planned_every=next(iter(planned_every[:]), None),
            run_queue_ns=run_queue_ns,
            samples=samples,
            native_run_queue_ns=native_run_queue_ns,
            expects_wait=bool(expected.open_blocks),
            choices=self.choices,
            is_connecting=self.is_connecting,
            stack=stacks.sample(self._training_thread) if with_stack else None,
            farewell=farewell,
            device=timer.describe(),
        )
