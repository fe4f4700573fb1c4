"""Reads what the Linux scheduler has counted for this process's threads. On other systems all is zero."""

import ctypes
import glob
import os
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

MAX_THREADS = 256
_LIBC_WITH_GIL = ctypes.PyDLL(None)


class ThreadId(NamedTuple):
    ident: int
    native_id: int


def this_thread() -> ThreadId:
    return ThreadId(threading.get_ident(), threading.get_native_id())


class SchedulerStats(NamedTuple):
    """One thread's totals since it started."""

    cpu_ns: int = 0
    run_queue_ns: int = 0  # runnable, but without a core
    wakeups: int = 0


def native_id_of(thread: threading.Thread) -> int | None:
    """After a fork, Python 3.11 still has the parent's id for the main thread."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id


def thread_cpu_ns(native_id: int) -> int:
    """This is exact, and keeps the GIL. `pthread_getcpuclockid` could crash on a thread that has ended."""
    if sys.platform == "linux":
        with suppress(OSError):
            return time.clock_gettime_ns(~native_id << 3 | 6)
    return 0


def scheduling(native_id: int) -> SchedulerStats:
    running_ns = thread_cpu_ns(native_id)
    with suppress(OSError, ValueError):
        _, run_queue_ns, wakeups = map(int, _read_of_thread(native_id, "schedstat").split())
        return SchedulerStats(running_ns, run_queue_ns, wakeups)
    return SchedulerStats(running_ns)


def is_runnable(native_id: int) -> bool:
    """A thread that only waits for the caller's GIL counts too, since the read wakes it first."""
    with suppress(OSError):
        return _read_of_thread(native_id, "stat").rpartition(b") ")[2].startswith(b"R")
    return True


def _read_of_thread(native_id: int, name: str) -> bytes:
    """Gives up the GIL only for the read itself, since getting it back interrupts the job each time."""
    fd = _LIBC_WITH_GIL.open(f"/proc/self/task/{native_id}/{name}".encode(), os.O_RDONLY | os.O_CLOEXEC)
    try:
        return os.read(fd, 256)
    finally:
        _LIBC_WITH_GIL.close(fd)


def process_tree(pid: int) -> list[int]:
    """Returns the process and those below it, such as the workers of a pool."""
    children: list[int] = []
    for path in glob.glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError), open(path) as file:
            children += map(int, file.read().split())
    return [pid, *(below for child in children[:MAX_THREADS] for below in process_tree(child))]


def process_cpu_ns(pid: int) -> int:
    if sys.platform == "linux":
        with suppress(OSError):
            return time.clock_gettime_ns(~pid << 3 | 2)
    return 0


def process_io_bytes(pid: int) -> int:
    """Counts what the process has read and written. Only `read_bytes` has the pages of a mapped file."""
    with suppress(KeyError, OSError, ValueError), open(f"/proc/{pid}/io") as file:
        counts = {name: int(value) for name, value in map(str.split, file)}
        return max(counts["rchar:"], counts["read_bytes:"]) + counts["wchar:"]
    return 0


class NativeThreads:
    """Measures the threads that Python did not start, such as OpenMP's and gloo's."""

    def __init__(self) -> None:
        self._totals: dict[int, SchedulerStats] = {}

    def reset(self) -> None:
        self._totals = {}

    def since_last_time(self, python_ids: set[int]) -> tuple[int, int]:
        """Returns their CPU time and their run-queue time since the previous call."""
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


class OwnThreads:
    """Sums up the CPU time of the probe's threads, also of those that have ended. Hooks are the user's."""

    NAMES = ("collexport", "collexport-device", "collexport-polling")

    def __init__(self) -> None:
        self._total_ns = 0
        self._latest_ns = self._read()

    def total_ns(self) -> int:
        before, self._latest_ns = self._latest_ns, self._read()
        self._total_ns += sum(max(0, ns - before.get(id, 0)) for id, ns in self._latest_ns.items())
        return self._total_ns

    def _read(self) -> dict[int, int]:
        ids = (thread.native_id for thread in threading.enumerate() if thread.name in self.NAMES)
        return {id: thread_cpu_ns(id) for id in ids if id}
