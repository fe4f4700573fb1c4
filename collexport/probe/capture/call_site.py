"""Finds the user's own line on a stack."""

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from pathlib import Path
from types import CodeType, FrameType

CodeLine = tuple[CodeType, int]

_PACKAGE = os.path.join(Path(__file__).parents[2], "")
_DEMO = os.path.join(_PACKAGE, "demo", "")
_STANDARD_LIBRARY = (os.path.join(os.path.dirname(os.__file__), ""), "<frozen")
_INSTALLED = f"-packages{os.sep}"  # site-packages or dist-packages
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_GENERATED = ("<eval_with_key>", "<string>")


class CodeOwner(Enum):
    US = auto()
    TORCH = auto()
    PYTHON = auto()
    LIBRARY = auto()
    USER = auto()


_USER, _LIBRARY = CodeOwner.USER, CodeOwner.LIBRARY


@functools.lru_cache(maxsize=4096)
def owner_of(path: str) -> CodeOwner:
    if path.startswith(_PACKAGE):
        return CodeOwner.USER if path.startswith(_DEMO) else CodeOwner.US
    torch = getattr(sys.modules.get("torch"), "__file__", None)  # it may be a build outside site-packages
    if (torch and path.startswith(os.path.dirname(torch) + os.sep)) or "torchinductor_" in path:
        return CodeOwner.TORCH
    if _INSTALLED in path or path.startswith(_GENERATED):
        return CodeOwner.LIBRARY
    return CodeOwner.PYTHON if path.startswith(_STANDARD_LIBRARY) else CodeOwner.USER


def walk_stack(frame: FrameType | None) -> Iterator[CodeLine]:
    """Yields the stack's code objects and line numbers, innermost first."""
    while frame is not None:
        yield frame.f_code, frame.f_lineno
        frame = frame.f_back


def user_frame(frame: FrameType | None) -> FrameType | None:
    """Finds the frame that `user_line` would. It runs for every call, so it is written for speed."""
    found = None
    while frame is not None:
        owner = owner_of(frame.f_code.co_filename)
        if owner is _USER:
            return frame
        if owner is _LIBRARY and found is None:
            found = frame
        frame = frame.f_back
    return found


def user_line(stack: Iterable[CodeLine]) -> str | None:
    """Returns `train.py:88 in log_step` or the like, for the innermost frame in the user's own code.

    A job that is itself an installed package has no such frame, and gets its innermost frame outside torch.
    """
    stack = list(stack)
    for wanted in (CodeOwner.USER, CodeOwner.LIBRARY):
        for depth, (code, line) in enumerate(stack):
            if owner_of(code.co_filename) is wanted:
                names = (outer.co_name for outer, _ in stack[depth:] if outer.co_name not in _COMPREHENSIONS)
                return format_frame(code.co_filename, line, next(names, code.co_name))
    return None


def format_frame(path: str, line: int, function: str) -> str:
    return f"{os.path.basename(path)}:{line} in {function}"
