"""Reads what Linux knows of a rank: its cgroup's throttling, its swapping, and a kill for lack of memory."""

import signal
from contextlib import suppress
from pathlib import Path

from collexport import cgroups
from collexport.protocol.readings import HostReading

_MAJOR_FAULTS_FIELD = 9  # of /proc/PID/stat, counted from the field after the command's name


class ProcessCounters:
    def __init__(self, pid: int, root: Path = Path("/")) -> None:
        self._process = root / "proc" / str(pid)
        self._cpu_files: list[Path] = []
        self._memory_files: list[Path] = []
        with suppress(OSError, ValueError):
            self._cpu_files = _existing(cgroups.folders("cpu", str(pid), root), "cpu.stat")
            memory = cgroups.folders("memory", str(pid), root)
            self._memory_files = _existing(memory, "memory.events", "memory.oom_control")[:1]
        self._oom_kills = self._count_oom_kills()

    def read(self, exit_code: int | None, is_gone: bool) -> HostReading:
        """A cgroup counts the kills of all its processes, so only a new one that fits the exit counts."""
        before, self._oom_kills = self._oom_kills, self._oom_kills if is_gone else self._count_oom_kills()
        if is_gone:
            is_killed = exit_code in (None, -signal.SIGKILL)
            return HostReading(was_oom_killed=is_killed and self._count_oom_kills() > before)
        major_faults = 0
        with suppress(OSError, IndexError):
            stat = (self._process / "stat").read_bytes()
            major_faults = int(stat.rpartition(b")")[2].split()[_MAJOR_FAULTS_FIELD])
        throttled = (_numbers(path) for path in self._cpu_files)
        return HostReading(
            throttled_ns=sum(
                1000 * n.get("throttled_usec", 0) + n.get("throttled_time", 0) for n in throttled
            ),
            major_faults=major_faults,
            swapped_bytes=1024 * _numbers(self._process / "status").get("VmSwap", 0),
        )

    def _count_oom_kills(self) -> int:
        return sum(_numbers(path).get("oom_kill", 0) for path in self._memory_files)


def _existing(folders: list[Path], *names: str) -> list[Path]:
    return [folder / name for folder in folders for name in names if (folder / name).exists()]


def _numbers(path: Path) -> dict[str, int]:
    with suppress(OSError):
        return cgroups.numbers(path)
    return {}
