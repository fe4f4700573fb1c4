"""Brings the native kernel's calls to the user's hooks, through a queue that C++ fills without the GIL."""

import gc
import json
import queue
import threading
from typing import Any

from collexport.probe.capture.callbacks import QUEUE_SIZE, CallStart, hook_thread, on_end, on_start
from collexport.probe.log import MAX_ERROR_LENGTH
from collexport.probe.sampling.gc_monitor import collections_so_far


class _Queue:
    """Takes the place of the hook thread's queue. Python's items go through it too, to keep their order."""

    def __init__(self, events: Any) -> None:
        self.events = events
        self.put, self.qsize = events.put, events.size

    def get(self, *, timeout: float) -> Any:
        if (event := self.events.get(timeout)) is None:
            raise queue.Empty
        if len(event) == 1:
            return event[0]
        (info, _), shapes, number, start_ns, start_counts, is_end, *status, error = event
        metadata = info.metadata if shapes is None else info.metadata._replace(shapes=json.loads(shapes))
        call = CallStart(info.counter.name, info.backend, number, metadata, start_ns, start_counts)
        error = error and error.decode(errors="replace").partition("\n")[0].strip()[:MAX_ERROR_LENGTH]
        return on_end if is_end else on_start, call, *status, error


class NativeHooks:
    def __init__(self, native: Any) -> None:
        self._native = native
        self._lock = threading.RLock()

    def queue(self) -> Any:
        """Returns the C++ queue. A forked child gets a new one."""
        with self._lock:
            if not isinstance(current := hook_thread.queue, _Queue):
                current = _Queue(self._native.HookQueue(QUEUE_SIZE))
                hook_thread.move_to(current, current.events.dropped)
            return current.events

    def count_collections(self, is_wanted: bool) -> None:
        """Each status has the GC's counts. The callback that keeps them for C++ runs no Python code."""
        callback = self._native.count_collection
        with self._lock:
            if callback in gc.callbacks:
                gc.callbacks.remove(callback)
            if is_wanted:
                gc.callbacks.append(callback)
                counts = None
                while counts != (counts := collections_so_far()):  # a collection may come in between
                    self._native.set_collections(counts)
