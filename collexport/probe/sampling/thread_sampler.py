"""Samples how the thread that issues the calls spends its time. It runs on the background thread."""

import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from collexport.probe.sampling import stacks, thread_stats
from collexport.probe.sampling.loaders import loaders
from collexport.probe.sampling.thread_stats import SchedulerStats, ThreadId, native_id_of, scheduling
from collexport.protocol.events import SAMPLE_NS, SECOND_NS, Sample, ThreadMoment

MAX_SAMPLES = 2048
# A thread that ran for less of the time was not working, whatever the native threads did meanwhile.
WORKING_SHARE = 0.03
# Other threads must have run for this share of a sleep to have caused it: less than all, as they
# may have to wait for a core with the GIL in hand.
HOLDING_SHARE = 0.25


class _Reading(NamedTuple):
    time_ns: int
    thread: ThreadId
    scheduling: SchedulerStats
    python_cpu_ns: dict[int, int]  # of the other Python threads, by native id
    process_cpu_ns: int


class ThreadSampler:
    """Takes one sample per batch, and random ones if the hub asks. Create it on the training thread."""

    def __init__(self, is_device_busy: Callable[[], bool], device_share: Callable[[], float]) -> None:
        """`device_share` returns the share of the time since its last call in which the GPU had work."""
        self.thread = thread_stats.this_thread()
        self.dense = False
        self.mean_seconds: float | None = None  # between sparse samples: 0 for none, and None with no hub
        self._samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._previous: _Reading | None = None
        # Any one wait for the GIL may be cut short, when another thread has just asked for it.
        self._lateness_ns: deque[int] = deque(maxlen=4)
        self._native = thread_stats.NativeThreads()
        self._starved_share = 0.0  # the share of their runnable time for which native threads had no core
        self._is_device_busy, self._device_share = is_device_busy, device_share
        self._random = random.Random()  # the module's own generator belongs to the job

    def pause_seconds(self) -> float:
        """Returns the time until the next sample. No job can align with the sparse ones' Poisson process."""
        if not (mean_ns := self._mean_ns):
            return float("inf")
        factor = self._random.uniform(0.5, 1.5) if self.dense else self._random.expovariate(1)
        return factor * mean_ns / SECOND_NS

    @property
    def _mean_ns(self) -> int:
        sparse_ns = max(SAMPLE_NS, int(self.mean_seconds * SECOND_NS)) if self.mean_seconds else 0
        return SAMPLE_NS if self.dense else sparse_ns

    def sample(self, late_ns: int, is_random: bool) -> None:
        """`late_ns` is by how much this thread has overslept, which is mostly its wait for the GIL."""
        others = {
            id: thread
            for thread in threading.enumerate()[: thread_stats.MAX_THREADS]
            if (id := native_id_of(thread)) not in (None, self.thread.native_id) and thread.ident
        }
        now_ns = time.monotonic_ns()
        seen = stacks.current_activity(self.thread.ident)
        is_running = seen.is_in_backward or thread_stats.is_runnable(self.thread.native_id)
        cpu_ns = {id: thread_stats.thread_cpu_ns(id) for id in others if id}
        process_cpu_ns = time.process_time_ns()
        now = _Reading(now_ns, self.thread, scheduling(self.thread.native_id), cpu_ns, process_cpu_ns)
        state: ThreadMoment = "device" if self._is_device_busy() else "running" if is_running else "asleep"
        then, self._previous = self._previous, now
        if then is None or then.thread != now.thread or not now.scheduling.cpu_ns:
            return

        length_ns = now.time_ns - then.time_ns
        running_ns, queued_ns, wakeups = (
            max(0, a - b) for a, b in zip(now.scheduling, then.scheduling, strict=True)
        )
        asleep_ns = max(0, length_ns - running_ns - queued_ns)
        ran_ns = {id: ns - then.python_cpu_ns.get(id, 0) for id, ns in cpu_ns.items()}
        native_ns = now.process_cpu_ns - then.process_cpu_ns - running_ns - sum(ran_ns.values())
        ran_ns.pop(threading.get_native_id(), None)

        self._lateness_ns.append(late_ns)
        gil_ns, holder, holder_where = 0, None, None
        switch_ns = int(sys.getswitchinterval() * SECOND_NS)
        if ran_ns and (
            (max(self._lateness_ns) > switch_ns // 2 and sum(ran_ns.values()) > HOLDING_SHARE * asleep_ns)
            or late_ns - running_ns - queued_ns > 3 * switch_ns
        ):
            # A thread that waits for the GIL wakes once in each switch interval; one that sleeps does not.
            gil_ns = min(asleep_ns, wakeups * switch_ns * 5 // 4)
        if gil_ns:
            thread = others[max(ran_ns, key=ran_ns.__getitem__)]
            holder, holder_where = thread.name, stacks.current_activity(thread.ident or 0).where

        # In a parallel operator the thread also sleeps while its helpers run, or wait for a core.
        if running_ns > WORKING_SHARE * length_ns:
            helped_ns = max(0, min(asleep_ns - gil_ns, int(native_ns / (1 - self._starved_share))))
            queued_ns += int(helped_ns * self._starved_share)
            running_ns += int(helped_ns * (1 - self._starved_share))
        timing = (then.time_ns, now_ns, self.dense, running_ns, queued_ns, gil_ns)
        places = (seen.activity, seen.where, holder, holder_where, self._device_share(), seen.waits_for_queue)
        # No other sample could be taken while this one waited for the GIL, so it stands for that time too.
        weight_ns = (self._mean_ns + late_ns + time.monotonic_ns() - now_ns) * is_random
        moment = (weight_ns, late_ns, state, seen.model_input, loaders.busy_share(), seen.file)
        self._samples.append(Sample(*timing, *places, *moment))

    def take(self) -> tuple[list[Sample], int | None]:
        """Returns the new samples and, while they are dense, how long native threads waited for a core."""
        samples = list(self._samples)
        self._samples.clear()
        if not self.dense:
            self._native.reset()
            return samples, None
        python_ids = {native_id_of(thread) or 0 for thread in threading.enumerate()}
        running_ns, queued_ns = self._native.since_last_time(python_ids)
        self._starved_share = queued_ns / (running_ns + queued_ns + SAMPLE_NS)
        return samples, queued_ns
