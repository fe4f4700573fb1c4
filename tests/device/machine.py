"""What the device tests run on: this Python's torch on a GPU if there is one, and else on the stand-in."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from tests.device import stand_in
from tests.fork_server import COLD, TRAINING

JOBS = Path(__file__).parent / "jobs"
ONE_CONNECTION = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
_COUNT_GPUS = "import torch; print(torch.cuda.device_count() * torch.distributed.is_nccl_available())"


@functools.cache
def gpus():
    """Another process counts them, since no fork of this one could use them afterwards."""
    counted = subprocess.run([sys.executable, "-c", _COUNT_GPUS], capture_output=True, text=True)
    return int(counted.stdout or 0)


def most_ranks():
    """Two ranks can share a GPU. More would take turns too seldom for a verdict on their pace."""
    return 2 if 0 < gpus() < 4 else 4


@functools.cache
def variables():
    """Returns what this process must have in its environment before it starts a job."""
    return {} if gpus() else stand_in.variables() | {"ON_STAND_IN": "1"}


def job_options(env=None):
    """Returns keywords for a `Job`."""
    path = [JOBS, JOBS.parents[1] / "jobs", JOBS.parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
    # Importing torch's compiler can ask a real driver for its GPUs, and a fork can then use none.
    preload = COLD if gpus() else TRAINING
    return {"env": {"PYTHONPATH": os.pathsep.join(map(str, path))} | (env or {}), "preload": preload}
