"""Records when the garbage collector ran, and how often it had run as of any moment."""

import gc
import itertools as it
import sys
import threading
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from time import monotonic_ns
from typing import Any

from collexport.probe.capture.call_site import user_line
from collexport.protocol.events import GENERATIONS, SECOND_NS, Pause
from collexport.protocol.ring import IS_FREE_THREADED

# At most this many starts and stops wait to be read. The oldest are dropped, but the counts stay right.
MAX_STAMPS = 32768
MAX_INSTALLS = 3
# An event can leave the ring this long after its time, if a writer before it has lost its core.
LATE_EVENT_NS = 5 * SECOND_NS
FULL = GENERATIONS[-1]
# Python reports an automatic collection that reaches the old objects under this generation. Free-threaded
# Python, and the incremental collector of 3.14.0 to 3.14.4, make no other automatic collections.
AUTOMATIC_FULL = 0 if IS_FREE_THREADED else 1 if (3, 14) <= sys.version_info < (3, 14, 5) else FULL

planned_every: list[int] = []  # the interval of `planned_gc`, while that is in force


def collections_so_far() -> list[int]:
    return [stats["collections"] for stats in gc.get_stats()]


class GcMonitor:
    """Only the background thread may call its methods, except for `install` and `remove`."""

    def __init__(self) -> None:
        self.collections = collections_so_far()
        self.pause_ns = [0 for _ in GENERATIONS]
        self._stamps: deque[Any] = deque(maxlen=MAX_STAMPS)
        self._callbacks: list[Callable[..., Any]] = []
        self._stack_sources: dict[tuple[int, int | None], Iterator[Any]] = {}
        self._running: Any = None
        self._starts: list[list[int]] = [[] for _ in GENERATIONS]
        self._read_ns = 0

    @property
    def running_since_ns(self) -> int | None:
        return self._running and int(self._running[0])

    def install(self) -> None:
        self.follow(threading.get_ident())
        # A collection between reading the counts and adding the callbacks would never be counted.
        for _ in range(MAX_INSTALLS):
            self.remove()
            self.collections = collections_so_far()
            self._callbacks = _callbacks(self._stamps, self._stack_sources)
            gc.callbacks.extend(self._callbacks)
            if collections_so_far() == self.collections:
                break

    def follow(self, ident: int) -> None:
        """Take the stacks of full collections on this thread too: Ray trains off the main thread.

        Only Python's own threads are sure to have a stack, and a native one may get an ended one's ident.
        """
        living = {thread.ident for thread in threading.enumerate() if thread.ident}
        wanted = set(it.product((FULL, AUTOMATIC_FULL), {threading.main_thread().ident, ident} & living))
        for key in self._stack_sources.keys() - wanted:
            self._stack_sources.pop(key, None)
        self._stack_sources.update({key: _stacks() for key in wanted - self._stack_sources.keys()})

    def remove(self) -> None:
        while self._callbacks:
            if (callback := self._callbacks.pop()) in gc.callbacks:
                gc.callbacks.remove(callback)

    def take_pauses(self) -> list[Pause]:
        """Returns the pauses since the previous call, and updates the counts."""
        for starts in self._starts:
            del starts[: bisect_right(starts, self._read_ns - LATE_EVENT_NS)]
        self._read_ns = monotonic_ns()

        pauses = []
        if len(self._stamps) == MAX_STAMPS:  # the stop that belongs to it may have gone
            self._running = None
        for _ in range(len(self._stamps)):
            stamp = self._stamps.popleft()
            if isinstance(stamp, tuple):
                start_ns, generation, self.collections[stamp[1]], _ = self._running = stamp
                self._starts[generation].append(start_ns)
            elif self._running is not None:
                start_ns, generation, _, stack = self._running
                self.pause_ns[generation] += stamp - start_ns
                generation = FULL if generation == AUTOMATIC_FULL else generation
                pauses.append(Pause(start_ns, stamp, generation, user_line(stack)))
                self._running = None
        return pauses

    def counts_at(self, times_ns: Sequence[int]) -> list["array[int]"]:
        """Returns, for each generation, the number of collections as of each of the times."""
        columns, first_ns = [], min(times_ns, default=0)
        for total, starts in zip(self.collections, self._starts, strict=True):
            if starts and starts[-1] > first_ns:
                earlier = map(partial(bisect_right, starts), times_ns)
                columns.append(array("q", map((total - len(starts)).__add__, earlier)))
            else:
                columns.append(array("q", [total]) * len(times_ns))
        return columns


def _callbacks(stamps: deque[Any], wanted: dict[Any, Iterator[Any]]) -> list[Callable[..., Any]]:
    """Returns callbacks that append `(time, generation, count, stack)` at each start and `time` at each stop.

    They are put together from C iterators because they must run no Python code. A signal that arrives
    during a pause is handled in the next Python code, and an exception in a GC callback is thrown away:
    the job would miss Ctrl-C and SIGTERM. It also means that they take no lock and give up no GIL.
    """
    info: dict[str, dict[str, int]] = {}
    now = iter(monotonic_ns, None)
    generations = map(itemgetter("generation"), map(info.__getitem__, it.repeat("start")))
    counters = [it.count(count + 1) for count in collections_so_far()]
    counts = map(next, map(counters.__getitem__, generations))

    keys = zip(generations, iter(threading.get_ident, None), strict=False)
    stacks = map(next, map(wanted.get, keys, it.repeat(it.repeat(()))))

    phases = {"start": zip(now, generations, counts, stacks, strict=False), "stop": now}
    stamping = {
        phase: property(partial(next, map(stamps.append, source))) for phase, source in phases.items()
    }
    # The collector calls each with (phase, info). The second thus reads the property named by the phase.
    return [info.__setitem__, partial(getattr, type("Stamper", (), stamping)())]


def _stacks() -> Iterator[Any]:
    """Each item is the current stack as (code, line) pairs. A frame would keep its tensors alive."""
    walks: Any = map(it.repeat, iter(sys._getframe, None), it.repeat(1))
    walks = map(it.chain, walks, it.repeat(it.repeat("f_back")))
    walks = map(it.takewhile, it.repeat(bool), map(it.accumulate, walks, it.repeat(getattr)))
    return map(tuple, map(map, it.repeat(attrgetter("f_code", "f_lineno")), walks))
