"""Finds the user's own line on a stack."""

import os
from types import FrameType

_PROBE = os.path.join(os.path.dirname(__file__), "")
_STANDARD_LIBRARY = (os.path.join(os.path.dirname(os.__file__), ""), "<frozen")
_TORCH = f"-packages{os.sep}torch{os.sep}"
_INSTALLED = f"-packages{os.sep}"  # site-packages or dist-packages
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


def user_line(frame: FrameType | None) -> str | None:
    """`train.py:88 in log_step`, for the innermost frame that belongs to no library.

    A job that is itself an installed package has none; then its innermost frame outside torch serves.
    """
    fallback = None
    while frame is not None:
        path = frame.f_code.co_filename
        if path.startswith(_PROBE) or _TORCH in path:
            pass
        elif _INSTALLED in path:
            fallback = fallback or _describe(frame)
        elif not path.startswith(_STANDARD_LIBRARY):
            return _describe(frame)
        frame = frame.f_back
    return fallback


def _describe(frame: FrameType) -> str:
    named = frame
    while named.f_code.co_name in _COMPREHENSIONS and named.f_back is not None:
        named = named.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} in {named.f_code.co_name}"
