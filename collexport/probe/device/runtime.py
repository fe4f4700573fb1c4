"""Calls the CUDA or HIP runtime through ctypes.

torch's own events and streams keep the GIL while they call the driver, and the driver can block.
"""

import ctypes
import functools
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from typing import Any

import torch

NOT_READY = 600
# After one of these the process cannot use its GPU again: memory, NVLink and kernel faults.
STICKY_ERRORS = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719})
DISABLE_TIMING = 2
_RECORD_EXTERNAL = 1
_THREAD_LOCAL_CAPTURE = 1
_EVENT_RECORD_NODE = 7
_VENDOR = "hip" if torch.version.hip else "cuda"
# cudaDeviceProp is smaller than this, and begins with a name of 256 bytes and the UUID.
_PROPERTIES_BYTES, _UUID = 8192, slice(256, 272)


class DeviceError(RuntimeError):
    """A call of the runtime has failed."""

    def __init__(self, code: int) -> None:
        describe = _function("GetErrorString")
        describe.restype = c_char_p
        super().__init__(f"{_VENDOR.upper()} error: {describe(code).decode()}")
        self.code = code


def has_one_connection() -> bool:
    """With one connection, timestamps can stop GPU kernels from overlapping (pytorch/pytorch#143890)."""
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"


@functools.cache
def torch_library() -> ctypes.CDLL:
    """The runtime is found as one of its dependencies."""
    return ctypes.CDLL(f"libtorch_{_VENDOR}.so", os.RTLD_NOLOAD)


@functools.cache
def _function(name: str) -> Any:
    return torch_library()[f"{_VENDOR}{name}"]


def address(name: str) -> int:
    """Returns where a function of the runtime is, or one of torch's C interface, for the native kernel."""
    function = torch_library()[name] if name.startswith("aoti_") else _function(name)
    return ctypes.cast(function, c_void_p).value or 0


def _call(name: str, *arguments: Any) -> bool:
    """Returns False if the device is not ready. Raises DeviceError."""
    if code := _function(name)(*arguments):
        _function("GetLastError")()  # or torch would blame it on this thread's next kernel
        if code != NOT_READY:
            raise DeviceError(code)
    return not code


def current_device() -> int:
    _call("GetDevice", byref(current := c_int()))
    return current.value


@contextmanager
def on_device(index: int) -> Iterator[None]:
    """Most calls create a context on the thread's device, and so would setting that back afterwards."""
    guard = c_void_p()
    if current_device() != index:
        torch_library().aoti_torch_create_cuda_guard(index, byref(guard))
    try:
        yield
    finally:
        if guard:
            torch_library().aoti_torch_delete_cuda_guard(guard)


def prepare_thread(index: int) -> None:
    """Prepares a thread of ours. In the default capture mode, its queries would ruin the job's captures."""
    _call("SetDevice", index)
    _call("ThreadExchangeStreamCaptureMode", byref(c_int(_THREAD_LOCAL_CAPTURE)))


def identify(index: int) -> tuple[str | None, str | None]:
    """Returns the device's UUID and the name of its model, as the vendor's tools show them."""
    properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
    with suppress(AttributeError, DeviceError):
        _call("GetDevicePropertiesR0600" if torch.version.hip else "GetDeviceProperties", properties, index)
        unique = f"{'' if torch.version.hip else 'GPU-'}{uuid.UUID(bytes=properties.raw[_UUID])}"
        return unique, properties.value.decode(errors="replace")  # the name is their first field
    return None, None


def new_event(flags: int = 0) -> int:
    _call("EventCreateWithFlags", byref(event := c_void_p()), flags)
    return event.value or 0


def record(event: int, stream: int) -> None:
    _call("EventRecord", c_void_p(event), c_void_p(stream))


def is_reached(event: int) -> bool:
    return _call("EventQuery", c_void_p(event))


def elapsed_ms(first: int, second: int) -> float | None:
    """Returns None if either has not been reached."""
    is_ready = _call("EventElapsedTime", byref(ms := c_float()), c_void_p(first), c_void_p(second))
    return ms.value if is_ready else None


def is_busy(stream: int) -> bool:
    """Asking this of a stream that is being captured ruins the capture."""
    return not _call("StreamQuery", c_void_p(stream))


def is_capturing(stream: int) -> bool:
    _call("StreamIsCapturing", c_void_p(stream), byref(status := c_int()))
    return bool(status)


def add_event_node(event: int, stream: int) -> None:
    """Each replay of the graph that is being captured will record the event."""
    _call("EventRecordWithFlags", c_void_p(event), c_void_p(stream), _RECORD_EXTERNAL)


def event_nodes(graph: int) -> dict[int, int]:
    """Returns the nodes of a graph that record an event, by that event."""
    _call("GraphGetNodes", c_void_p(graph), None, byref(count := c_size_t()))
    _call("GraphGetNodes", c_void_p(graph), nodes := (c_void_p * count.value)(), byref(count))
    found, kind, event = {}, c_int(), c_void_p()
    for node in nodes[: count.value]:
        _call("GraphNodeGetType", c_void_p(node), byref(kind))
        if kind.value == _EVENT_RECORD_NODE:
            _call("GraphEventRecordNodeGetEvent", c_void_p(node), byref(event))
            found[event.value or 0] = node or 0
    return found


def set_node_event(executable: int, node: int, event: int) -> None:
    """Replays that are queued already keep the event that they were launched with."""
    _call("GraphExecEventRecordNodeSetEvent", c_void_p(executable), c_void_p(node), c_void_p(event))
