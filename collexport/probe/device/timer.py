"""Times the calls on this process's one GPU, with a thread that reads their CUDA events."""

import random
import threading
import time
from collections.abc import Callable
from time import monotonic_ns

import torch

from collexport.native.device_constants import MAX_WRITER_WAITS
from collexport.probe.capture.state import capture_state
from collexport.probe.device import runtime
from collexport.probe.device.event_pool import POOL_SIZE, EventPool
from collexport.probe.device.event_reader import EventReader, Reading
from collexport.probe.device.main_stream import main_stream
from collexport.probe.log import contained, error_counts, warn
from collexport.protocol.events import MILLISECOND_NS, SECOND_NS, Device
from collexport.protocol.ring import Ring, Writer

READ_SECONDS = 0.025
# While the hub asks for samples or stacks, each read also asks whether the main stream has work.
WATCHED_READ_SECONDS = 0.01
# While the clocks' offset is less certain than this, we read often, to see an event just as it is reached.
MAX_UNCERTAINTY_NS = 2 * MILLISECOND_NS
QUICK_READ_SECONDS = 0.001
# The budget of such quick reads. Each ordinary read adds one to it, up to this limit.
MAX_QUICK_READS = 300
# How long after an event it may still read as unreached.
LAG_NS = 50 * MILLISECOND_NS
# If a read takes this long, the driver does not answer.
STALLED_NS = 2 * SECOND_NS
# A sample waits this long to learn whether the GPU has work. That is a few switches of the GIL.
ANSWER_SECONDS = 0.03
# When the group ends: how long the device gets for what is queued, and the thread for publishing that.
IN_FLIGHT_SECONDS = 0.2
FINISH_SECONDS = 0.25

# It gets a call's end time unless that was dropped, and its duration if that is known.
OnEnd = Callable[[int | None, int | None], None]


class DeviceTimer:
    """Its CUDA events are never destroyed: that would set the device of whichever thread did it."""

    pool: EventPool
    pending: Ring  # the dispatcher kernels write here, with an event's id in each record

    def __init__(self) -> None:
        self.mode = "auto"
        # Once the native kernel is loaded, this returns the C++ successors of a pool and its reader.
        self.in_native: Callable[[EventPool, EventReader], tuple[EventPool, EventReader]] | None = None
        self.is_native = False
        self.on_sticky_error: Callable[[str], None] = lambda text: None
        self.is_watched = False
        self.has_untimed_graphs = False
        self.writer_of: Callable[[Ring], Writer] = lambda ring: ring.writer
        self.device: torch.device | None = None
        self.index = 0  # of the device
        self.on_end: dict[int, OnEnd] = {}  # by call
        self._device_info: Device | None = None  # what does not change
        self._is_timing = self._is_polling = self._has_sticky_error = False
        self._failure: str | None = None
        self._uncertainty_ns = self._until_ns = self._dropped = 0
        self._quick_reads = MAX_QUICK_READS
        self._behind_since_ns: int | None = None
        self._deadline: float | None = None
        self._wakeup = threading.Event()  # for `finish` and `is_busy`
        self._answered = threading.Event()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()  # held for as long as no thread is to be started
        self._random = random.Random()  # the module's own generator belongs to the job

    @property
    def until_ns(self) -> int | None:
        """All events before this time are published. It is None if no thread reads, or the driver stalls."""
        return self._until_ns if self._is_reading and not self._is_stalled else None

    @property
    def _is_reading(self) -> bool:
        return (thread := self._thread) is not None and thread.is_alive()

    @property
    def _is_stalled(self) -> bool:
        return self._is_reading and monotonic_ns() - self._until_ns > STALLED_NS

    def covers(self, device: torch.device, may_choose: bool) -> bool:
        """Returns whether calls on that device are timed. The first call that `may_choose` picks it."""
        if may_choose and self._thread is None and self._starting.acquire(blocking=False):
            self._begin(device)
        is_on = self._thread is not None and not (self._failure or self.pool.error)
        return is_on and (device == self.device or not may_choose)

    def describe(self) -> Device | None:
        if self._device_info is None:
            return None
        uncertainty_ns, self._uncertainty_ns = self._uncertainty_ns, 0
        failure = None if self._has_sticky_error else self._failure
        return self._device_info._replace(
            problem=failure or self._device_info.problem,
            is_followed=self._is_timing and not failure,
            has_graphs=self._is_timing and (self.has_untimed_graphs or self.pool.has_seen_capture),
            uncertainty_ns=uncertainty_ns,
            behind_since_ns=self._behind_since_ns,
            busy_since_ns=main_stream.busy_since_ns,
            is_stalled=self._is_stalled,
        )

    def is_busy(self) -> bool:
        """Returns whether the main stream has work. Our thread asks the driver, since that can block."""
        if not self._is_reading or self._failure:
            return False
        self._answered.clear()
        self._wakeup.set()
        self._answered.wait(ANSWER_SECONDS)
        return main_stream.was_busy

    def finish(self, waits_for_device: bool) -> None:
        """Publishes all that is left, within a time limit. A later call starts the thread again."""
        if (thread := self._thread) is not None:
            seconds = IN_FLIGHT_SECONDS * waits_for_device
            self._deadline = time.monotonic() + seconds
            self._wakeup.set()
            thread.join(seconds + FINISH_SECONDS)

    def abandon(self) -> None:
        """Stops in a forked child, which cannot use its parent's device."""
        if self.device is not None:
            self._thread, self._is_timing = None, False

    def _begin(self, device: torch.device) -> None:
        if self.device is None:
            self.device, self.index, problem = device, device.index, self._limitation(device)
            uuid, name = runtime.identify(device.index) if device.type == "cuda" else (None, None)
            self._device_info = Device(device.type, device.index, uuid, problem, name=name)
            if problem is None:
                self._open()
        elif device != self.device:
            self._fail(f"a move to {device}")
        if self._is_timing:
            self._until_ns, self._deadline = monotonic_ns() - LAG_NS, None
            self._wakeup.clear()
            thread = threading.Thread(target=self._run, name="collexport-device", daemon=True)
            thread.start()
            self._thread = thread
            capture_state.on_change()

    def _limitation(self, device: torch.device) -> str | None:
        """Returns why the device is not to be timed, if so."""
        if self.mode == "host":
            return "COLLEXPORT_TIMING is host"
        if device.type != "cuda":
            return f"only CUDA and ROCm can be timed, and not {device.type}"
        if self.mode == "auto" and torch.version.hip:
            return "on ROCm, a query can ruin the capture of a graph; COLLEXPORT_TIMING=device overrides that"
        return None

    def _open(self) -> None:
        self._is_polling = self.mode == "auto" and runtime.has_one_connection()
        self.pool = EventPool(self.index, POOL_SIZE, not self._is_polling)
        # Long before this is full the pool is empty, so no record with an event is ever dropped here.
        self.pending = Ring(4 * POOL_SIZE, max_drains=MAX_WRITER_WAITS)
        self.pending.close()
        self._reader = EventReader(self.pool, self.pending)
        self._change_over()
        self._is_timing = True

    def _change_over(self) -> None:
        """Only the thread that reads may call this. Others may still be recording events of the old pool."""
        if self.in_native and not self.is_native:
            earlier = self.pool
            self.pool, self._reader = self.in_native(earlier, self._reader)
            self.is_native = True
            earlier.stop_polling()
            capture_state.on_change()

    def _run(self) -> None:
        poller = threading.Thread(target=self._poll, name="collexport-polling", daemon=True)
        with contained("device timing"):
            self._try(lambda: runtime.prepare_thread(self.index))
            if self._is_polling and not self._failure:
                poller.start()
            while self._deadline is None:
                self._read()
                if self._wakeup.wait(self._pause_seconds()):
                    self._answer()
            self._read()
            while not self._reader.is_idle and time.monotonic() < self._deadline:
                time.sleep(QUICK_READ_SECONDS)
                self._read()
            self._take(self._reader.flush(self._writer()))
        if poller.is_alive():
            self.pool.stop_polling()
            poller.join()
        if self._deadline is None:
            self._failure = self._failure or "it has failed with an error of ours"
        self._thread = None
        if self._deadline is not None:
            self._starting.release()
        capture_state.on_change()

    def _answer(self) -> None:
        self._wakeup.clear()
        if not self._failure:
            self._try(main_stream.query)
        self._answered.set()

    def _poll(self) -> None:
        with contained("device timing"):
            self._try(lambda: runtime.prepare_thread(self.index))
            while not self._failure:
                (pool := self.pool).poll()
                if pool is self.pool:  # else it was stopped for the change-over
                    break

    def _pause_seconds(self) -> float:
        is_unsure = self._reader.uncertainty_ns > MAX_UNCERTAINTY_NS
        if is_unsure and not self._reader.is_idle and self._quick_reads:
            self._quick_reads -= 1
            return QUICK_READ_SECONDS
        self._quick_reads = min(self._quick_reads + 1, MAX_QUICK_READS)
        return self._random.uniform(0.5, 1.5) * (WATCHED_READ_SECONDS if self.is_watched else READ_SECONDS)

    def _read(self) -> None:
        self._change_over()
        reader, began_ns = self._reader, monotonic_ns()
        if self._is_polling and not self._failure:
            began_ns = min(began_ns, max(self.pool.polled_ns, self._until_ns + LAG_NS))
        self._check_errors()
        if self._take(reader.read(self._writer(), self._failure is not None)):
            self._uncertainty_ns = max(self._uncertainty_ns, reader.uncertainty_ns)
        # The last read asks too, since a job that ends may do so for an error of its device.
        if (self.is_watched or self._deadline is not None) and not self._failure:
            self._try(main_stream.query)
        else:
            main_stream.busy_since_ns = None
        self._check_errors()
        if self._failure:
            self._take(reader.flush(self._writer()))
        self._until_ns, self._behind_since_ns = began_ns - LAG_NS, reader.behind_since_ns

    def _writer(self) -> Writer | None:
        return self.writer_of(ring) if (ring := capture_state.ring) else None

    def _take(self, reading: Reading) -> int:
        """Passes on what the reader has found besides its events, and returns the number of those."""
        events, own_calls, other_calls, ends = reading
        main_stream.review(own_calls, other_calls)
        for call, *end in ends:
            if callback := self.on_end.pop(call, None):
                callback(*end)
        before, self._dropped = self._dropped, self._reader.dropped + self.pending.dropped
        if (ring := capture_state.ring) is not None and self._dropped > before:
            ring.count_as_dropped(self._dropped - before)
        return events

    def _check_errors(self) -> None:
        if self.pool.error:
            self._handle_error(runtime.DeviceError(self.pool.error))
        elif "device timing" in error_counts:
            self._fail("an error of ours")

    def _try(self, function: Callable[[], None]) -> None:
        try:
            function()
        except runtime.DeviceError as error:
            self._handle_error(error)

    def _handle_error(self, error: runtime.DeviceError) -> None:
        if error.code not in runtime.STICKY_ERRORS:
            self._fail(str(error))
        elif not self._has_sticky_error:
            self._has_sticky_error, self._failure = True, str(error)
            self.on_sticky_error(str(error))
            capture_state.on_change()

    def _fail(self, reason: str) -> None:
        if self._failure is None:
            self._failure = f"it has failed with {reason}"
            capture_state.on_change()
            warn(f"calls on {self.device} are timed on the host, as device timing has failed: {reason}")


timer = DeviceTimer()
