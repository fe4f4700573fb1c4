"""What the kernel's scheduler says of this process's threads. Off Linux it says nothing."""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

MAX_THREADS = 256


class Scheduling(NamedTuple):
    """Running totals."""

    cpu_ns: int = 0
    run_queue_ns: int = 0  # runnable, but without a core
    wakeups: int = 0


def native_id_of(thread: threading.Thread) -> int | None:
    """After a fork, Python 3.11 still has the parent's id for the main thread."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id


def cpu_ns(native_id: int) -> int:
    """Exact, and it keeps the GIL. `pthread_getcpuclockid` could crash on a thread that has ended."""
    if sys.platform == "linux":
        with suppress(OSError):
            return time.clock_gettime_ns(~native_id << 3 | 6)
    return 0


def scheduling(native_id: int) -> Scheduling:
    running_ns = cpu_ns(native_id)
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
                is_idle = known is not None and known.cpu_ns == cpu_ns(native_id)
                self._totals[native_id] = known if known and is_idle else scheduling(native_id)
        pairs = [(now, before[id]) for id, now in self._totals.items() if id in before]
        return (
            sum(max(0, now.cpu_ns - then.cpu_ns) for now, then in pairs),
            sum(max(0, now.run_queue_ns - then.run_queue_ns) for now, then in pairs),
        )
