"""The counts and the faults of the stand-in, in this process."""

import ctypes

import torch

_library = ctypes.CDLL(None)


class _Controls(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("contexts", "events", "timing_records", "synchronisations", "calls_with_gil", "event_nodes"),
            *("is_shut", "blocks_our_queries", "fails_to_record", "fails_to_read"),
        )
    )


_library.stand_in_controls.restype = ctypes.POINTER(_Controls)
counts = _library.stand_in_controls().contents


def switch(name, on=True):
    setattr(counts, name, on)
    _library.stand_in_controls_changed()


def set_transfer(seconds):
    """Each call that this rank takes part in lasts at least this long, once all its members have come."""
    _library.stand_in_set_transfer(ctypes.c_int64(int(seconds * 1e9)))


def skip(seconds):
    """The device's clock jumps ahead."""
    _library.stand_in_skip(ctypes.c_int64(int(seconds * 1e9)))


def shut():
    """The current stream goes no further until `is_shut` is switched off."""
    switch("is_shut")
    _library.stand_in_wait_until_open(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
