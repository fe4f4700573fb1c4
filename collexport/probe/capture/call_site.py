"""Finds the user's own line on a stack."""

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from pathlib import Path
from types import CodeType, FrameType

Place = tuple[CodeType, int]  # and a line

_PACKAGE = os.path.join(Path(__file__).parents[2], "")
_DEMO = os.path.join(_PACKAGE, "demo", "")
_STANDARD_LIBRARY = (os.path.join(os.path.dirname(os.__file__), ""), "<frozen")
_INSTALLED = f"-packages{os.sep}"  # site-packages or dist-packages
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_GENERATED = ("<eval_with_key>", "<string>")


class Owner(Enum):
    US = auto()
    TORCH = auto()
    PYTHON = auto()
    LIBRARY = auto()
    USER = auto()


_USER, _LIBRARY = Owner.USER, Owner.LIBRARY


@functools.lru_cache(maxsize=4096)
def owner_of(path: str) -> Owner:
    if path.startswith(_PACKAGE):
        return Owner.USER if path.startswith(_DEMO) else Owner.US
    torch = getattr(sys.modules.get("torch"), "__file__", None)  # it may be a build outside site-packages
    if (torch and path.startswith(os.path.dirname(torch) + os.sep)) or "torchinductor_" in path:
        return Owner.TORCH
    if _INSTALLED in path or path.startswith(_GENERATED):
        return Owner.LIBRARY
    return Owner.PYTHON if path.startswith(_STANDARD_LIBRARY) else Owner.USER


def places(frame: FrameType | None) -> Iterator[Place]:
    """The stack, innermost first."""
    while frame is not None:
        yield frame.f_code, frame.f_lineno
        frame = frame.f_back


def user_place(frame: FrameType | None) -> tuple[str, int, str] | None:
    """File, line and function as in `user_line`. This one runs for every call, so it is written for speed."""
    found = None
    while frame is not None:
        owner = owner_of(frame.f_code.co_filename)
        if owner is _USER:
            found = frame
            break
        if owner is _LIBRARY and found is None:
            found = frame
        frame = frame.f_back
    return None if found is None else (found.f_code.co_filename, found.f_lineno, found.f_code.co_name)


def user_line(stack: Iterable[Place]) -> str | None:
    """`train.py:88 in log_step`, for the innermost frame that belongs to no library.

    A job that is itself an installed package has none; then its innermost frame outside torch serves.
    """
    stack = list(stack)
    for wanted in (Owner.USER, Owner.LIBRARY):
        for depth, (code, line) in enumerate(stack):
            if owner_of(code.co_filename) is wanted:
                names = (outer.co_name for outer, _ in stack[depth:] if outer.co_name not in _COMPREHENSIONS)
                return describe(code.co_filename, line, next(names, code.co_name))
    return None


def describe(path: str, line: int, function: str) -> str:
    return f"{os.path.basename(path)}:{line} in {function}"
