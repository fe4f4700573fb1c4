"""Finds a process's cgroups, and reads files of named numbers such as theirs."""

import re
from pathlib import Path


def folders(controller: str, process: str = "self", root: Path = Path("/")) -> list[Path]:
    """Returns the process's cgroup and those above it, under both versions. Some may not exist."""
    found = []
    for line in (root / "proc" / process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controllers and controller), Path(path[1:])
            found += [mount / each for each in (group, *group.parents)]
    return found


def numbers(path: Path) -> dict[str, int]:
    pairs = re.findall(r"^(\w+):?[ \t]+(\d+)", path.read_text(errors="replace"), re.MULTILINE)
    return {name: int(value) for name, value in pairs}
