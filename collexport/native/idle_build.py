"""Compiles the native kernel with the CPU time and the memory that a running job leaves unused.

It ends as soon as its standard input closes, which a rank holds. Its arguments are the cores that it may use.
"""

import os
import select
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from collexport.native import builds, compiler
from collexport.native.free_memory import free_bytes

# The compiler takes about 1.3 GB, and must never be the reason that a job runs out of memory.
BYTES_TO_BEGIN = 2 * 2**30
BYTES_TO_GO_ON = 2**29
CHECK_SECONDS = 0.25


def main() -> None:
    rank = os.getppid()
    if os.fork():  # This leaves the job without a child process that it did not start itself.
        os._exit(0)
    _leave_process_group(rank)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the build's folder is removed
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    threading.Thread(target=_watch, daemon=True).start()
    _give_way()
    if free_bytes() < BYTES_TO_BEGIN:
        _stop_for_memory()
    try:
        builds.build(builds.cache_folder(), limit_seconds=None)  # it may get no core for hours
    except compiler.BuildError as error:
        sys.exit(str(error))


def _leave_process_group(rank: int) -> None:
    """Linux may divide the cores among sessions first. Under torchrun, each rank has its own."""
    if os.getsid(0) != rank:
        os.setpgid(0, 0)
        return
    os.setsid()
    with suppress(OSError):
        Path("/proc/self/autogroup").write_text("19")


def _give_way() -> None:
    """The compiler inherits all this."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    with suppress(OSError):
        os.sched_setaffinity(0, map(int, sys.argv[1:]))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _watch() -> None:
    while not select.select([sys.stdin], [], [], CHECK_SECONDS)[0]:
        if free_bytes() < BYTES_TO_GO_ON:
            _stop_for_memory()
    os.killpg(0, signal.SIGTERM)


def _stop_for_memory() -> None:
    print("too little memory is free to compile beside the job. Run `collexport build`.", file=sys.stderr)
    os.killpg(0, signal.SIGTERM)


if __name__ == "__main__":
    main()
