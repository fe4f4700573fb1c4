"""The little that depends on the accelerator's maker."""

import ctypes
import os
from contextlib import suppress

import torch

# As in cudaStreamCaptureMode, and in HIP.
_THREAD_LOCAL_CAPTURE = 1


def caution() -> tuple[str, bool] | None:
    """Why timing might harm this job, and whether events that take no time are still safe."""
    if torch.version.hip:
        return "on ROCm, a look at an event can ruin the capture of a graph", False
    if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1":  # pytorch/pytorch#143890
        return "under CUDA_DEVICE_MAX_CONNECTIONS=1, timing can end the overlap of kernels", True
    return None


def uuid_of(device: torch.device) -> str | None:
    """As the maker's tools show it."""
    with suppress(AttributeError, RuntimeError):
        uuid = str(torch.get_device_module(device).get_device_properties(device.index).uuid)
        return f"GPU-{uuid}" if device.type == "cuda" and not torch.version.hip else uuid
    return None


def prepare_thread(device: torch.device) -> None:
    """For the thread that reads events. Raises OSError or RuntimeError if it could harm the job."""
    # A new thread is on device 0, and would create a context there.
    torch.accelerator.set_device_index(device.index)
    if device.type == "cuda":
        # Otherwise a look at any event ruins a graph that another thread is capturing.
        # The runtime is found as a dependency of torch's own library.
        maker = "hip" if torch.version.hip else "cuda"
        name = f"{maker}ThreadExchangeStreamCaptureMode"
        exchange = getattr(ctypes.CDLL(f"libc10_{maker}.so", os.RTLD_NOLOAD), name, None)
        if exchange is None or exchange(ctypes.byref(ctypes.c_int(_THREAD_LOCAL_CAPTURE))):
            raise RuntimeError(f"{name} has failed")
