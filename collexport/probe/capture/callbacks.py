"""The user's callbacks, and the threads on which they run so that they hold up nothing."""

import queue
import threading
from collections.abc import Callable
from typing import Any

from collexport.probe.log import contained, logger

QUEUE_SIZE = 512
IDLE_SECONDS = 0.25


class Handle:
    """One registration."""

    def __init__(self, listeners: "Listeners", function: Callable[..., object]) -> None:
        self._listeners = listeners
        self._function = function
        self._has_raised = False

    def remove(self) -> None:
        """Stop calling the function. A second call does nothing."""
        self._listeners.handles = tuple(handle for handle in self._listeners.handles if handle is not self)
        self._listeners.on_change()

    def _call(self, *args: object) -> None:
        try:
            self._function(*args)
        except BaseException as error:
            if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
                raise
            if not self._has_raised:
                self._has_raised = True
                logger.warning(
                    "collexport: %r raised. Its later errors are not logged.", self._function, exc_info=True
                )


class Listeners:
    def __init__(self) -> None:
        self.handles: tuple[Handle, ...] = ()
        self.on_change: Callable[[], None] = lambda: None

    def add(self, function: Callable[..., object]) -> Handle:
        if not callable(function):
            raise TypeError(f"{function!r} cannot be called. Pass a function.")
        handle = Handle(self, function)
        self.handles += (handle,)
        self.on_change()
        return handle

    def call(self, *args: object) -> None:
        for handle in self.handles:
            handle._call(*args)


class CallbackThread:
    """A bounded queue and one thread that empties it. `post` never waits: it drops and counts."""

    def __init__(self, name: str, deliver: Callable[..., None]) -> None:
        self.dropped = 0
        self.when_idle: Callable[[], None] = lambda: None
        self._name = name
        self._deliver = deliver
        self.forget()
        couriers.append(self)

    def forget(self) -> None:
        """Also for a forked child, which has inherited the queue but not the thread."""
        self._queue: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self._threads: dict[str, threading.Thread] = {}

    def post(self, *item: Any) -> None:
        if self._queue.qsize() >= QUEUE_SIZE:
            self.dropped += 1
            return
        self._queue.put(item)
        if not self._threads:
            thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            if self._threads.setdefault(self._name, thread) is thread:
                thread.start()

    def finish(self, seconds: float) -> None:
        """At exit: deliver what is queued, within a bound."""
        for thread in self._threads.values():
            self._queue.put(None)
            thread.join(seconds)

    def _run(self) -> None:
        while True:
            with contained("calling hooks"):
                try:
                    item = self._queue.get(timeout=IDLE_SECONDS)
                except queue.Empty:
                    self.when_idle()
                    continue
                if item is None:
                    return
                self._deliver(*item)


couriers: list[CallbackThread] = []
on_process_group = Listeners()
on_finding = Listeners()
finding_courier = CallbackThread("collexport-findings", on_finding.call)
