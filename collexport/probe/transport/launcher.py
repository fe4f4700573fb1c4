"""Starts a process of ours beside the job: a hub, or a node's agent.

Each has a session of its own, or the launcher would kill it with the ranks. It forks at once and ends, so
that the job has no child to wait for.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from collexport.network.launcher_env import torchrun_pid
from collexport.settings import GIVEN_CORES


def start_hub(control: int, sockets: Sequence[int]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-m", "collexport.hub"],
        stdin=control,
        stdout=subprocess.DEVNULL,
        stderr=control,
        pass_fds=sockets,
        start_new_session=True,
        env=_environment(),
    )


def start_agent(listener: int) -> int:
    """Returns a pid. This runs as the job forks its loaders' workers, and Popen would wait for their end."""
    silenced = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    command = [sys.executable, "-m", "collexport.agent", *map(str, spare_cores())]
    actions = [(os.POSIX_SPAWN_DUP2, listener, 0), *silenced]
    return os.posix_spawn(sys.executable, command, _environment(), file_actions=actions, setsid=True)


def spare_cores() -> list[int]:
    """Return the cores that the launcher has given the job, and that this rank does not use.

    Only torchrun's own mask counts. Another parent, such as a shell or slurmstepd, may have the whole node's.
    """
    with suppress(AttributeError, OSError):
        given = os.sched_getaffinity(pid) if (pid := torchrun_pid()) else GIVEN_CORES
        return sorted(given - os.sched_getaffinity(0))
    return []


def _environment() -> dict[str, str]:
    """Give it this process's import path, without the job's own folder.

    A `random.py` or a `fastapi/` in that folder is not meant for us.
    """
    own_folders = {"", os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0] if sys.argv else ""))}
    package_parent = str(Path(os.path.abspath(__file__)).parents[3])
    path = [str(folder) for folder in sys.path if folder not in own_folders] + [package_parent]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), "PYTHONSAFEPATH": "1"}
