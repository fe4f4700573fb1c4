"""The one device that this process times, and the thread that follows it."""

import random
import threading
import time
from collections.abc import Callable
from time import monotonic_ns

import torch

from collexport.events import END, MILLISECOND_NS, Device
from collexport.probe.device import runtime
from collexport.probe.device.marks import POOL_SIZE, Marks, PythonMarks
from collexport.probe.device.reader import Point, Reader
from collexport.probe.log import contained, error_counts, error_text, warn
from collexport.probe.tap import tap
from collexport.ring import Ring, Writer

POLL_SECONDS = 0.025
# While the clocks are further apart than this may be, we look often, to see an event just as it is reached.
MAX_UNCERTAINTY_NS = 2 * MILLISECOND_NS
QUICK_POLL_SECONDS = 0.001
# So many of those looks may be saved up. One is earned with each ordinary look.
MAX_QUICK_POLLS = 300
# How long after an event it may still read as unreached.
LAG_NS = 50 * MILLISECOND_NS
# When the group ends: how long the device gets for what is queued, and the thread for handing that on.
IN_FLIGHT_SECONDS = 0.2
FINISH_SECONDS = 0.25

# Told the time, and the duration if that is known; or nothing, if the end was dropped.
OnEnd = Callable[[tuple[int, int | None] | None], None]


class Timer:
    """Its events are never destroyed: that would set the device of whichever thread did it."""

    marks: Marks
    pending: Ring  # the kernels write here, with a mark in each record

    def __init__(self) -> None:
        self.wanted = "auto"
        self.new_marks: Callable[[torch.device, int, bool], Marks] = PythonMarks
        self.share: Callable[[Ring], None] = lambda ring: None
        self.device: torch.device | None = None
        self.default_stream: torch.Stream | None = None
        self.on_end: dict[int, OnEnd] = {}  # by call
        self._told: Device | None = None  # what does not change
        self._is_timed = self._is_following = False
        self._failure: str | None = None
        self._uncertainty_ns = self._until_ns = self._dropped = 0
        self._quick_polls = MAX_QUICK_POLLS
        self._behind_since_ns: int | None = None
        self._deadline: float | None = None
        self._alarm = threading.Event()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()  # held for as long as no thread is to be started
        self._random = random.Random()  # the module's own generator belongs to the job

    @property
    def writer(self) -> Writer:
        return self.pending.writer

    @property
    def until_ns(self) -> int | None:
        """No earlier event is still to come."""
        return self._until_ns if (thread := self._thread) and thread.is_alive() else None

    def covers(self, device: torch.device, may_choose: bool) -> bool:
        """Whether calls on that device get marks. The first that `may_choose` decides which one it is."""
        if may_choose and self._thread is None and self._starting.acquire(blocking=False):
            self._begin(device)
        is_on = self._thread is not None and not (self._failure or self.marks.problem)
        return is_on and (device == self.device or not may_choose)

    def describe(self) -> Device | None:
        if self._told is None:
            return None
        uncertainty_ns, self._uncertainty_ns = self._uncertainty_ns, 0
        return self._told._replace(
            problem=self._failure or self._told.problem,
            is_followed=self._is_following and not self._failure,
            has_graphs=self._is_following and self.marks.has_seen_graph,
            uncertainty_ns=uncertainty_ns,
            behind_since_ns=self._behind_since_ns,
        )

    def finish(self, is_patient: bool) -> None:
        """Hand on all that is left, within a bound. A later call starts the thread again."""
        if (thread := self._thread) is not None:
            seconds = IN_FLIGHT_SECONDS * is_patient
            self._deadline = time.monotonic() + seconds
            self._alarm.set()
            thread.join(seconds + FINISH_SECONDS)

    def abandon(self) -> None:
        """In a forked child, which cannot use its parent's device."""
        if self.device is not None:
            self._thread, self._is_following = None, False

    def _begin(self, device: torch.device) -> None:
        if self.device is None:
            self.device = device
            problem, is_followed = self._limitation()
            self._is_timed = problem is None
            self._told = Device(device.type, device.index, runtime.uuid_of(device), problem)
            if is_followed:
                self._open(device)
        elif device != self.device:
            self._fail(f"a move to {device}")
        if self._is_following:
            self._until_ns, self._deadline = monotonic_ns(), None
            self._alarm.clear()
            thread = threading.Thread(target=self._run, name="collexport-device", daemon=True)
            thread.start()
            self._thread = thread
            tap.on_change()

    def _limitation(self) -> tuple[str | None, bool]:
        """Why the device is not to be timed, if so, and whether it is to be followed."""
        if self.wanted == "host":
            return "COLLEXPORT_TIMING is host", False
        if self.wanted == "auto" and (caution := runtime.caution()):
            return f"{caution[0]}; COLLEXPORT_TIMING=device overrides that", caution[1]
        return None, True

    def _open(self, device: torch.device) -> None:
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is None or accelerator.type != device.type:
            self._fail(f"torch has no streams for the device {device.type}")
            return
        self.marks = self.new_marks(device, POOL_SIZE, self._is_timed)
        # Long before this is full the pool is empty, so no record with a mark is ever dropped here.
        self.pending = Ring(4 * POOL_SIZE)
        self.pending.close()
        self.share(self.pending)
        self._reader = Reader(self.marks, self._is_timed, self._lose)
        self._is_following = True

    def _run(self) -> None:
        assert self.device is not None
        with contained("device timing"):
            try:
                runtime.prepare_thread(self.device)
                self.default_stream = torch.accelerator.current_stream(self.device.index)
                tap.on_change()
            except (OSError, RuntimeError) as error:
                self._fail(error_text(error))
            while self._deadline is None:
                self._poll()
                self._alarm.wait(self._pause_seconds())
            self._poll()
            while not self._reader.is_idle and time.monotonic() < self._deadline:
                time.sleep(QUICK_POLL_SECONDS)
                self._poll()
            self._hand_on(self._reader.give_up())
        if self._deadline is None:
            self._failure = self._failure or "it has failed with an error of ours"
        self._thread = None
        if self._deadline is not None:
            self._starting.release()
        tap.on_change()

    def _pause_seconds(self) -> float:
        is_unsure = self._reader.clock.uncertainty_ns > MAX_UNCERTAINTY_NS
        if is_unsure and not self._reader.is_idle and self._quick_polls:
            self._quick_polls -= 1
            return QUICK_POLL_SECONDS
        self._quick_polls = min(self._quick_polls + 1, MAX_QUICK_POLLS)
        return self._random.uniform(0.5, 1.5) * POLL_SECONDS

    def _poll(self) -> None:
        reader, began_ns, columns = self._reader, monotonic_ns(), self.pending.drain()
        if problem := self.marks.problem or ("device timing" in error_counts and "an error of ours"):
            self._fail(problem)
        reader.add(zip(*columns, strict=True), needs_marks=self._failure is None)
        try:
            points = reader.give_up() if self._failure else reader.reached()
        except RuntimeError as error:
            self._fail(error_text(error))
            points = reader.give_up()
        if points and self._is_timed and not self._failure:
            self._uncertainty_ns = max(self._uncertainty_ns, reader.clock.uncertainty_ns)
        self._hand_on(points)
        self._until_ns, self._behind_since_ns = began_ns - LAG_NS, reader.behind_since_ns

    def _hand_on(self, points: list[Point]) -> None:
        ring, before, self._dropped = tap.ring, self._dropped, self._reader.lost + self.pending.dropped
        for point in points:
            if ring is not None:
                ring.writer.put(*point.record())
            if point.phase == END and (tell := self.on_end.pop(point.call, None)):
                tell((point.time_ns, point.duration_ns))
        if ring is not None and self._dropped > before:
            ring.count_as_dropped(self._dropped - before)

    def _lose(self, phase: int, call: int) -> None:
        if phase == END and (tell := self.on_end.pop(call, None)):
            tell(None)

    def _fail(self, reason: str) -> None:
        if self._failure is None:
            self._failure = f"it has failed with {reason.splitlines()[0]}"
            tap.on_change()
            warn(f"calls on {self.device} are timed on the host, as device timing has failed: {reason}")


timer = Timer()
