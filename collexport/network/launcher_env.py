"""Reads the launcher's variables, to learn whether the job spans nodes and which process started it."""

import os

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


def agent_pid() -> int | None:
    return os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None


def _count(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
