"""Starts a process of ours beside the job: a hub, or a node's agent."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from collexport.network.launcher_env import agent_pid
from collexport.settings import GIVEN_CORES


def start_module(
    arguments: Sequence[str], stdin: int, stderr: int = subprocess.DEVNULL, pass_fds: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """The module must fork at once and end, so that the job has no child to wait for."""
    return subprocess.Popen(
        [sys.executable, "-m", *arguments],
        stdin=stdin,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        pass_fds=pass_fds,
        start_new_session=True,  # Otherwise the launcher would kill it with the ranks.
        env=_environment(),
    )


def spare_cores() -> list[int]:
    """Return the cores that the launcher has given the job, and that this rank does not use.

    Only torchrun's own mask counts. Another parent, such as a shell or slurmstepd, may have the whole node's.
    """
    with suppress(AttributeError, OSError):
        given = os.sched_getaffinity(pid) if (pid := agent_pid()) else GIVEN_CORES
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
