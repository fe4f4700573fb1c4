"""Reads the GPUs' clocks, links and errors from NVML, on a thread of its own since a driver may hang."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from collexport.protocol.readings import GpuError, GpuReading, Throttle

PERIOD_SECONDS = 2
MAX_ERRORS = 4
# These are bits of nvmlDeviceGetCurrentClocksEventReasons. A more specific reason comes first.
_THROTTLES: dict[Throttle, int] = {
    "heat": 0x20 | 0x40,
    "the power brake": 0x80,
    "a hardware slowdown": 0x8,
    "its power limit": 0x4,
}
# These Xids mean that the GPU itself has failed. Others can come from the program, or are only information.
_HARDWARE_XIDS = {
    48: "a double-bit memory error",
    62: "its microcontroller has halted",
    64: "a memory row could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "its firmware does not answer",
    120: "a firmware error",
    140: "an unrecovered memory error",
}


class GpuMonitor:
    """Nothing is loaded until a rank has a GPU. Without NVML there are no readings, and that is no error."""

    def __init__(self) -> None:
        self._wanted: dict[int, str] = {}  # each rank's GPU, by its pid
        self._readings: dict[str, GpuReading] = {}
        self._errors = defaultdict[str, list[GpuError]](list)
        self._handles: dict[str, Any] = {}
        self._memory_errors: dict[str, int] = {}

    def reading(self, uuid: str, pid: int) -> GpuReading | None:
        is_first, self._wanted[pid] = not self._wanted, uuid
        if is_first:
            threading.Thread(target=self._run, daemon=True).start()
        reading = self._readings.get(uuid)
        return reading and reading._replace(errors=list(self._errors[uuid]))

    def _run(self) -> None:
        import pynvml

        self._nvml = nvml = pynvml
        with suppress(nvml.NVMLError):
            nvml.nvmlInit()
            events = self._ask(nvml.nvmlEventSetCreate)
            while True:
                for uuid in set(self._wanted.copy().values()):
                    if handle := self._handles.get(uuid) or self._open(uuid, events):
                        self._readings[uuid] = self._read(uuid, handle)
                self._wait_for_xid(events)

    def _open(self, uuid: str, events: object) -> Any:
        self._handles[uuid] = handle = self._ask(self._nvml.nvmlDeviceGetHandleByUUID, uuid)
        if handle and events:
            self._ask(
                self._nvml.nvmlDeviceRegisterEvents, handle, self._nvml.nvmlEventTypeXidCriticalError, events
            )
        return handle

    def _read(self, uuid: str, handle: object) -> GpuReading:
        nvml, ask = self._nvml, self._ask
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        if (count := ask(nvml.nvmlDeviceGetTotalEccErrors, handle, *kind)) is not None:
            if count > self._memory_errors.get(uuid, count):
                self._note_error(uuid, "an uncorrected memory error", is_of_hardware=True)
            self._memory_errors[uuid] = count
        reasons = ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, handle) or 0
        return GpuReading(
            megahertz=ask(nvml.nvmlDeviceGetClockInfo, handle, nvml.NVML_CLOCK_SM),
            celsius=ask(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU),
            throttled_by=[name for name, bits in _THROTTLES.items() if reasons & bits],
            pcie_width=ask(nvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
            pcie_generation=ask(nvml.nvmlDeviceGetCurrPcieLinkGeneration, handle),
            other_processes=self._count_others(ask(nvml.nvmlDeviceGetComputeRunningProcesses, handle)),
        )

    def _count_others(self, running: list[Any] | None) -> int | None:
        """In a container the pids are the host's, and each of our ranks may have a context on any GPU."""
        if running is None:
            return None
        pids, ours = {process.pid for process in running}, set(self._wanted.copy())
        return len(pids - ours) if pids & ours else max(0, len(pids) - len(ours))

    def _wait_for_xid(self, events: object) -> None:
        until = time.monotonic() + PERIOD_SECONDS
        while events and (left := until - time.monotonic()) > 0:
            if (event := self._ask(self._nvml.nvmlEventSetWait, events, int(1000 * left))) is None:
                break
            if uuid := self._ask(self._nvml.nvmlDeviceGetUUID, event.device):
                meaning = _HARDWARE_XIDS.get(event.eventData)
                text = f"Xid {event.eventData}" + (f", {meaning}" if meaning else "")
                self._note_error(uuid, text, is_of_hardware=bool(meaning))
        time.sleep(max(0.0, until - time.monotonic()))

    def _note_error(self, uuid: str, text: str, is_of_hardware: bool) -> None:
        """A fault of the hardware is followed by many other Xids, which must not displace it."""
        errors = [error for error in self._errors[uuid] if error.text != text]
        errors.append(GpuError(time.monotonic_ns(), text, is_of_hardware))
        self._errors[uuid] = sorted(errors, key=lambda error: error.is_of_hardware)[-MAX_ERRORS:]

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Returns None for what this GPU or its driver does not support."""
        with suppress(self._nvml.NVMLError):
            return function(*arguments)
        return None
