"""Slows the monotonic clock of each Python process that has this folder on its path, by SLOW_CLOCK times."""

import os
import selectors
import time

FACTOR = float(os.environ.get("SLOW_CLOCK", 1))
_now_ns, _select = time.monotonic_ns, selectors.EpollSelector.select

if FACTOR != 1:
    time.monotonic_ns = lambda: int(_now_ns() / FACTOR)
    time.monotonic = lambda: _now_ns() / FACTOR / 1e9
    selectors.EpollSelector.select = lambda self, timeout=None: _select(self, timeout and timeout * FACTOR)
