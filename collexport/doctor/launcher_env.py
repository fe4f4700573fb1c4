"""Reads this process's rank and the store's address from the variables of torchrun or srun."""

from collections.abc import Mapping
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int
    size: int
    local_rank: int
    host: str  # of the store
    port: int
    has_store: bool  # torchrun's agent serves one; else rank 0 must


def launch_of(variables: Mapping[str, str]) -> Launch | None:
    """Return None without a launcher. Raise ValueError, with the remedy, if its variables are invalid."""
    if variables.get("RANK") and variables.get("WORLD_SIZE"):
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    elif variables.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    else:
        return None
    if not (variables.get("MASTER_ADDR") and variables.get("MASTER_PORT")):
        raise ValueError("the ranks need a place to meet. Set MASTER_ADDR and MASTER_PORT, as for a job.")
    numbers = {name: variables.get(name, "0") for name in (*names, "MASTER_PORT")}
    for name, value in numbers.items():
        if not value.isdecimal():
            raise ValueError(f"{name}={value!r} is no number. Set it as a launcher does, or unset RANK.")
    rank, size, local_rank, port = map(int, numbers.values())
    if rank >= size or port > 65535:
        raise ValueError(f"rank {rank} of {size} at port {port} cannot be. Set them as a launcher does.")
    has_store = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Launch(rank, size, local_rank, variables["MASTER_ADDR"], port, has_store)
