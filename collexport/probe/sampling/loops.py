"""Tells a loop that goes through work from one that waits for a condition, by its source.

Both look alike in a stack, and reading another thread's variables would keep their tensors alive.
"""

import linecache
import re
from collections.abc import Iterable
from enum import Enum, auto
from itertools import takewhile

from collexport.probe.capture.call_site import CodeLine

_ENDS_BY_ITSELF = re.compile(r"for (?!.*\b(count|cycle|repeat)\()|while .*\b(time|monotonic|perf_counter)\(")
_LEAVES = re.compile(r"\b(break|return)\b")
# These lines test, count rounds or wait.
_IDLES = re.compile(
    r"$|#|(if|elif|else|try|except|pass|continue|break|return)\b|[\w.]+ \+= 1$|.*\b(sleep|sched_yield|wait)\("
)


class Loop(Enum):
    BOUNDED = auto()  # it goes through data or runs for a set time, so each round is progress
    POLLING = auto()  # it only tests a condition, and perhaps sleeps
    UNKNOWN = auto()


def innermost_loop(stack: Iterable[CodeLine]) -> Loop:
    for code, number in stack:
        lines = linecache.getlines(code.co_filename)
        if loop := _loop_around(lines[code.co_firstlineno - 1 :], (number or 0) - code.co_firstlineno):
            header, *body = loop
            if _ENDS_BY_ITSELF.match(header):
                return Loop.UNKNOWN if any(map(_LEAVES.search, body)) else Loop.BOUNDED
            return Loop.POLLING if all(map(_IDLES.match, body)) else Loop.UNKNOWN
    return Loop.UNKNOWN


def _loop_around(lines: list[str], index: int) -> list[str]:
    """Returns the header and the body of the innermost loop that has the line, without indentation."""
    if not 0 <= index < len(lines):
        return []
    depth = _depth(lines[index]) + 1
    for first in range(index, -1, -1):
        if _depth(lines[first]) < depth:
            header, depth = lines[first].strip(), _depth(lines[first])
            if header.startswith(("def ", "async def ", "class ")):
                break
            if header.startswith(("for ", "while ")):
                return [header, *_body(lines[first:])]
    return []


def _body(lines: list[str]) -> list[str]:
    header, *rest = lines
    indented = takewhile(lambda line: _depth(line) > _depth(header), rest)
    return [line.strip() for line in indented] or [header.partition(":")[2].strip()]


def _depth(line: str) -> float:
    """A line without code belongs to any block, and so does the bracket that closes a long header."""
    text = line.lstrip()
    return len(line) - len(text) if text[:1] not in ("", "#", ")", "]") else float("inf")
