"""These tests need a CUDA build of torch. `make test-cuda` runs them in environments of their own."""

import pytest

from tests.device import machine, stand_in
from tests.requirements import missing_requirement


@pytest.fixture
def start(start, request, monkeypatch):
    """As elsewhere, with two ranks. `capture` names a kernel for just that job."""
    if not (machine.gpus() or stand_in.CAN_BE_BUILT):
        reason = "there is no GPU, and the stand-in needs a CUDA 13 build of torch and nvidia-cuda-crt"
        missing_requirement(reason)
    jobs = []

    def start_on_device(*arguments, ranks=2, env=None, **options):
        if options.get("capture") == "native":
            monkeypatch.setenv("XDG_CACHE_HOME", str(request.getfixturevalue("native_cache")))
        for name, value in machine.variables().items():
            monkeypatch.setenv(name, value)
        jobs.append(start(*arguments, ranks=ranks, **machine.job_options(env) | options))
        return jobs[-1]

    yield start_on_device
    for job in jobs:
        assert "stand-in:" not in job.log, job.log


@pytest.fixture
def only_on_stand_in():
    if machine.gpus():
        pytest.skip("it needs the stand-in's counts, faults or exact times")


@pytest.fixture
def train(start):
    """Starts jobs/training.py."""

    def train(*arguments, **options):
        script = machine.JOBS / "training.py"
        return start(script, *arguments, ranks=machine.most_ranks(), window_seconds=15, **options)

    return train


@pytest.fixture
def culprit():
    """The rank that has the faults in jobs/training.py."""
    return machine.most_ranks() // 2
