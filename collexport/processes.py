"""Reads from /proc how processes are related, and whether they run."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int


def process(pid: int) -> Process | None:
    """Returns None for a process that has gone, or that /proc hides."""
    with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", errors="replace") as file:
        name, _, rest = file.read().partition("(")[2].rpartition(")")
        state, parent, *_ = rest.split()
        return Process(pid, name, state, int(parent))
    return None


def thread_states(pid: int) -> list[str]:
    with suppress(OSError):
        return [found.state for name in os.listdir(f"/proc/{pid}/task") if (found := process(int(name)))]
    return []


def is_running(pid: int) -> bool:
    """A process that has ended but that its parent has not yet waited for does not count."""
    try:
        with suppress(PermissionError):
            os.kill(pid, 0)
    except OSError:
        return False
    return (found := process(pid)) is None or found.state != "Z"


def ancestors() -> Iterator[Process]:
    """Yields this process's parent, then its parent, and so on."""
    pid = os.getppid()
    while found := process(pid):
        yield found
        pid = found.parent


def with_descendants(pid: int) -> list[int]:
    children, tree = defaultdict(list), [pid]
    for found in filter(None, map(process, map(int, filter(str.isdecimal, os.listdir("/proc"))))):
        children[found.parent].append(found.pid)
    for member in tree:
        tree += children.pop(member, [])
    return tree
