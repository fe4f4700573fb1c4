"""Finds how much more memory this process's job may take, on the machine and within its cgroups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from collexport import cgroups

# For each version of cgroups: its limit, and the uses that cannot be reclaimed.
_VERSIONS = (("memory.max", ("anon", "shmem")), ("memory.limit_in_bytes", ("total_rss", "total_shmem")))


def free_bytes(root: Path = Path("/")) -> int:
    return min(1024 * cgroups.numbers(root / "proc/meminfo")["MemAvailable"], *_left_in_cgroups(root), 2**63)


def _left_in_cgroups(root: Path) -> Iterator[int]:
    for folder in cgroups.folders("memory", root=root):
        for limit, uses in _VERSIONS:
            with suppress(OSError, KeyError, ValueError):  # it has no limit, or lies outside a container
                used = cgroups.numbers(folder / "memory.stat")
                yield int((folder / limit).read_text()) - sum(used[name] for name in uses)
