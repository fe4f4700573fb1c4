"""`expect_wait`: periods in which the other ranks are meant to wait for this one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# One entry for each `with` that is open, on any thread.
open_blocks: list[None] = []
on_change: list[Callable[[], None]] = []


@contextmanager
def expect_wait() -> Iterator[None]:
    """While this rank is inside, the others' waiting for it is neither a hang nor a straggler's cost."""
    open_blocks.append(None)
    try:
        _tell()
        yield
    finally:
        open_blocks.pop()
        _tell()


def _tell() -> None:
    for callback in on_change[:]:
        callback()
