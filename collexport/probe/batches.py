"""Makes a batch of all that this rank has seen since the previous one."""

import threading
from time import monotonic_ns

from collexport.events import Batch, Event, Farewell, JobInfo, Source
from collexport.probe.gc_timeline import GcTimeline
from collexport.probe.groups import Groups
from collexport.probe.ring import Ring

_TIME = Event._fields.index("time_ns")
_GROUP = Event._fields.index("group")


class Batcher:
    """Made on the training thread, used on the background thread."""

    def __init__(
        self, job: JobInfo, source: Source, ring: Ring, groups: Groups, timeline: GcTimeline
    ) -> None:
        self.job = job
        self._source = source
        self._ring = ring
        self._groups = groups
        self._timeline = timeline
        self._schedstat = f"/proc/self/task/{threading.get_native_id()}/schedstat"

    def take(self, farewell: Farewell | None = None) -> Batch:
        until_ns = monotonic_ns()
        until_ns = min(until_ns, self._timeline.running_since_ns or until_ns)
        columns = self._ring.drain()
        return Batch(
            job=self.job,
            source=self._source,
            until_ns=until_ns,
            columns=columns + self._timeline.counts_at(columns[_TIME]),
            groups=self._groups.describe(set(columns[_GROUP])),
            pauses=self._timeline.take_pauses(),
            dropped=self._ring.dropped,
            gc_collections=list(self._timeline.collections),
            gc_pause_ns=list(self._timeline.pause_ns),
            run_queue_ns=self._run_queue_ns(),
            farewell=farewell,
        )

    def _run_queue_ns(self) -> int:
        try:
            with open(self._schedstat, "rb", buffering=0) as file:
                return int(file.read(256).split()[1])
        except (OSError, IndexError, ValueError):
            return 0
