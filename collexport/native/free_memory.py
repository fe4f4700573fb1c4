"""Finds how much more memory this process's job may take, on the machine and within its cgroups."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# For each version of cgroups: its controller, its folder, its limit, and the uses that cannot be reclaimed.
_VERSIONS = (
    ("", "", "memory.max", ("anon", "shmem")),
    ("memory", "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def free_bytes(root: Path = Path("/")) -> int:
    return min(1024 * _numbers(root / "proc/meminfo")["MemAvailable"], *_left_in_cgroups(root), 2**63)


def _left_in_cgroups(root: Path) -> Iterator[int]:
    lines = (root / "proc/self/cgroup").read_text().splitlines()
    groups = {controller: Path(path[1:]) for _, controller, path in (line.split(":", 2) for line in lines)}
    for controller, mount, limit, uses in _VERSIONS:
        for group in (groups[controller], *groups[controller].parents) if controller in groups else ():
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, KeyError, ValueError):  # it has no limit, or lies outside a container
                used = _numbers(folder / "memory.stat")
                yield int((folder / limit).read_text()) - sum(used[name] for name in uses)


def _numbers(path: Path) -> dict[str, int]:
    return {
        name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)
    }
