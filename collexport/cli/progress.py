"""Shows on the standard error how far a long task has come."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from collexport.file_input import Progress, no_progress

QUIET_SECONDS = 3.0
# A terminal gets one line that is rewritten. A log gets new lines, so fewer.
TERMINAL_SECONDS, LOG_SECONDS = 0.2, 10.0
_ERASE = "\r\x1b[K"


@contextmanager
def shown() -> Iterator[Progress]:
    if sys.stderr is None:  # a launcher has closed it
        yield no_progress
        return
    due, on_terminal = time.monotonic() + QUIET_SECONDS, sys.stderr.isatty()

    def progress(task: str, share: float) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + (TERMINAL_SECONDS if on_terminal else LOG_SECONDS)
            line = f"collexport: {task}, {min(1.0, share):.0%}"
            print(_ERASE + line if on_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    try:
        yield progress
    finally:
        if on_terminal:
            print(_ERASE, end="", file=sys.stderr, flush=True)
