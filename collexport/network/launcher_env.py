"""Reads the launcher's variables, to learn whether the job spans nodes and which process started it."""

import getpass
import os
from contextlib import suppress

from collexport import processes
from collexport.network.host import first_bindable


def is_one_node(world_size: int) -> bool:
    """Return False also if the variables do not show how many nodes the job has."""
    return world_size == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(world_size)


def surely_has_several_nodes() -> bool:
    """Two launchers may share one machine, so this is true only if MASTER_ADDR is another machine."""
    local, world, nodes = map(_count, ("LOCAL_WORLD_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_NODES"))
    is_spread = local < world if local else nodes > 1 and world > 1
    master = os.environ.get("MASTER_ADDR")
    return bool(is_spread and master and first_bindable(master) is None)


def torchrun_pid() -> int | None:
    return os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None


def slurm_step_pid() -> int | None:
    """Return the process that lives for as long as the Slurm step which this process belongs to."""
    ancestors = processes.ancestors() if "SLURM_JOB_ID" in os.environ else ()
    return next((each.pid for each in ancestors if each.name == "slurmstepd"), None)


def user_name() -> str | None:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return os.environ.get("SLURM_JOB_USER") or getpass.getuser()
    return None


def _count(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
