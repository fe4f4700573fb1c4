"""Samples how the thread that issues the calls spends its time. It runs on the background thread.

What the kernel's scheduler says of this process's threads. Off Linux it says nothing.
"""

import os
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from collexport.probe.sampling import stacks
from collexport.protocol.events import SAMPLE_NS, SECOND_NS, Sample

MAX_THREADS = 256


class Scheduling(NamedTuple):
    """Running totals."""

    cpu_ns: int = 0
    run_queue_ns: int = 0  # runnable, but without a core
    wakeups: int = 0


def native_id_of(thread: threading.Thread) -> int | None:
    """After a fork, Python 3.11 still has the parent's id for the main thread."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id


def thread_cpu_ns(native_id: int) -> int:
    """Exact, and it keeps the GIL. `pthread_getcpuclockid` could crash on a thread that has ended."""
    if sys.platform == "linux":
        with suppress(OSError):
            return time.clock_gettime_ns(~native_id << 3 | 6)
    return 0


def scheduling(native_id: int) -> Scheduling:
    running_ns = thread_cpu_ns(native_id)
    with suppress(OSError, ValueError), open(f"/proc/self/task/{native_id}/schedstat", "rb", 0) as file:
        _, run_queue_ns, wakeups = map(int, file.read(256).split())
        return Scheduling(running_ns, run_queue_ns, wakeups)
    return Scheduling(running_ns)


class NativeThreads:
    """The threads that Python did not start, such as OpenMP's and gloo's."""

    def __init__(self) -> None:
        self._totals: dict[int, Scheduling] = {}

    def forget(self) -> None:
        self._totals = {}

    def since_last_time(self, python_ids: set[int]) -> tuple[int, int]:
        """Their CPU time and their run-queue time."""
        before, self._totals = self._totals, {}
        with suppress(OSError):
            for native_id in sorted(set(map(int, os.listdir("/proc/self/task"))) - python_ids)[:MAX_THREADS]:
                known = before.get(native_id)
                is_idle = known is not None and known.cpu_ns == thread_cpu_ns(native_id)
                self._totals[native_id] = known if known and is_idle else scheduling(native_id)
        pairs = [(now, before[id]) for id, now in self._totals.items() if id in before]
        return (
            sum(max(0, now.cpu_ns - then.cpu_ns) for now, then in pairs),
            sum(max(0, now.run_queue_ns - then.run_queue_ns) for now, then in pairs),
        )


MAX_SAMPLES = 2048
# A thread that ran for less of the time was not working, whatever the native threads did meanwhile.
WORKING_SHARE = 0.03
# Other threads must have run for this share of a sleep to have caused it: less than all, as they
# may have to wait for a core with the GIL in hand.
HOLDING_SHARE = 0.25


class ThreadId(NamedTuple):
    ident: int
    native_id: int


def this_thread() -> ThreadId:
    return ThreadId(threading.get_ident(), threading.get_native_id())


class _Reading(NamedTuple):
    time_ns: int
    thread: ThreadId
    scheduling: Scheduling
    python_cpu_ns: dict[int, int]  # of the other Python threads, by native id
    process_cpu_ns: int


class Sampler:
    """Made on the training thread. It takes one sample per batch, or `dense` ones if the hub asks."""

    def __init__(self, device_share: Callable[[], float]) -> None:
        """`device_share` tells for how much of the time since its last call the GPU had work."""
        self.thread = this_thread()
        self.dense = False
        self._samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._previous: _Reading | None = None
        # Any one wait for the GIL may be cut short, when another thread has just asked for it.
        self._lateness_ns: deque[int] = deque(maxlen=4)
        self._native = NativeThreads()
        self._crowding = 0.0  # the share of their runnable time for which native threads had no core
        self._device_share = device_share
        self._random = random.Random()  # the module's own generator belongs to the job

    def pause_seconds(self) -> float:
        """Until the next sample. It varies, so that samples do not fall into step with the job."""
        return self._random.uniform(0.5, 1.5) * SAMPLE_NS / SECOND_NS if self.dense else float("inf")

    def sample(self, late_ns: int) -> None:
        """`late_ns` is by how much this thread has overslept, which is mostly its wait for the GIL."""
        others = {
            id: thread
            for thread in threading.enumerate()[:MAX_THREADS]
            if (id := native_id_of(thread)) not in (None, self.thread.native_id) and thread.ident
        }
        now_ns = time.monotonic_ns()
        where, activity = stacks.glance(self.thread.ident)
        cpu_ns = {id: thread_cpu_ns(id) for id in others if id}
        now = _Reading(now_ns, self.thread, Scheduling(), cpu_ns, time.process_time_ns())
        now = now._replace(scheduling=scheduling(self.thread.native_id))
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
            holder, holder_where = thread.name, stacks.glance(thread.ident or 0)[0]

        # In a parallel operator the thread also sleeps while its helpers run, or wait for a core.
        if running_ns > WORKING_SHARE * length_ns:
            helped_ns = max(0, min(asleep_ns - gil_ns, int(native_ns / (1 - self._crowding))))
            queued_ns += int(helped_ns * self._crowding)
            running_ns += int(helped_ns * (1 - self._crowding))
        self._samples.append(
            Sample(
                then.time_ns,
                now_ns,
                self.dense,
                running_ns,
                queued_ns,
                gil_ns,
                activity,
                where,
                holder,
                holder_where,
                self._device_share(),
            )
        )

    def take(self) -> tuple[list[Sample], int | None]:
        """The new samples; and while they are dense, how long native threads have waited for a core."""
        samples = list(self._samples)
        self._samples.clear()
        if not self.dense:
            self._native.forget()
            return samples, None
        running_ns, queued_ns = self._native.since_last_time(
            {native_id_of(t) or 0 for t in threading.enumerate()}
        )
        self._crowding = queued_ns / (running_ns + queued_ns + SAMPLE_NS)
        return samples, queued_ns
