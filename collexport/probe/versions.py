"""Describes the software that a rank runs, for `collexport compare`. Nothing here calls a GPU's driver."""

import os
import platform
from contextlib import suppress

import torch
import torch.cuda.nccl

from collexport.version import __version__


def describe(rank: int) -> str:
    """Returns a line for each part. Every batch carries them, so only a node's first rank gives any."""
    if rank and os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) != "0":
        return ""
    versions = {
        "torch": torch.__version__,
        "CUDA": torch.version.cuda,
        "ROCm": torch.version.hip,
        "NCCL": _nccl(),
        "Python": platform.python_version(),
        "collexport": __version__,
    }
    return "\n".join(f"{name} {version}" for name, version in versions.items() if version)


def _nccl() -> str | None:
    with suppress(AttributeError):  # torch was built without it
        return ".".join(map(str, torch.cuda.nccl.version()))
    return None
