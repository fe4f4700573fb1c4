"""Slows the monotonic clock of each Python process that has this folder on its path.

SLOW_CLOCK has the factor, and the time in nanoseconds from which it applies.
"""

import os
import selectors
import time

FACTOR, FROM_NS = map(int, os.environ["SLOW_CLOCK"].split())
_real_ns, _select = time.monotonic_ns, selectors.EpollSelector.select


def _slow_ns():
    return min(now_ns := _real_ns(), FROM_NS + (now_ns - FROM_NS) // FACTOR)


def _slow_select(self, timeout=None):
    return _select(self, timeout * FACTOR if timeout and _real_ns() > FROM_NS else timeout)


time.monotonic_ns, time.monotonic = _slow_ns, lambda: _slow_ns() / 1e9
selectors.EpollSelector.select = _slow_select
