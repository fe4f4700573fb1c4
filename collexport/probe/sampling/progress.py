"""Decides whether a rank that makes no calls has visibly worked between two of its stacks."""

import os
import resource
import threading
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from collexport.probe.sampling import thread_stats
from collexport.probe.sampling.loops import Loop
from collexport.probe.sampling.thread_stats import SchedulerStats
from collexport.protocol.events import COMPUTING_SHARE, SECOND_NS

# Loading a model from slow storage moves more than this. Logging and polling move far less.
TRANSFER_BYTES_PER_SECOND = 2**20


class _Usage(NamedTuple):
    time_ns: int
    frames: Sequence[str]
    thread: SchedulerStats
    cpu_ns: int  # of the process and its descendants
    idle_cpu_ns: dict[int, int]  # by the native id of each thread whose CPU time is no work
    io_bytes: int


class ProgressMeter:
    """Work is I/O or CPU time outside polling loops, helpers' included, or the rounds of a bounded loop."""

    def __init__(self) -> None:
        self._previous: _Usage | None = None

    def reset(self) -> None:
        self._previous = None

    def has_worked(
        self,
        frames: Sequence[str],
        thread: SchedulerStats,
        idle_threads: Collection[int],
        loop: Loop,
        *,
        is_sleeping: bool,
        waits_for_device: bool,
    ) -> bool:
        """All arguments but `idle_threads`, which has native ids, describe the training thread."""
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        processes = thread_stats.process_tree(os.getpid())
        # Nothing between these two gives up the GIL, or a polling thread's turn would pass for work.
        idle_ns = {id: thread_stats.thread_cpu_ns(id) for id in (*idle_threads, threading.get_native_id())}
        cpu_ns = sum(map(thread_stats.process_cpu_ns, processes))
        cpu_ns += int((ended.ru_utime + ended.ru_stime) * SECOND_NS)
        io_bytes = sum(map(thread_stats.process_io_bytes, processes))
        now = _Usage(time.monotonic_ns(), frames, thread, cpu_ns, idle_ns, io_bytes)
        then, self._previous = self._previous, now
        if then is None:
            return False
        has_moved = frames != then.frames
        if waits_for_device and not has_moved:
            return False
        if loop is Loop.BOUNDED and (has_moved or (is_sleeping and thread.cpu_ns > then.thread.cpu_ns)):
            return True
        busy_ns = cpu_ns - then.cpu_ns - sum(ns - then.idle_cpu_ns.get(id, 0) for id, ns in idle_ns.items())
        if loop is not Loop.POLLING:  # On a crowded node, work is mostly waiting for a core.
            busy_ns += thread.run_queue_ns - then.thread.run_queue_ns
        length_ns = now.time_ns - then.time_ns
        is_transferring = (io_bytes - then.io_bytes) * SECOND_NS > TRANSFER_BYTES_PER_SECOND * length_ns
        return is_transferring or busy_ns > COMPUTING_SHARE * length_ns
