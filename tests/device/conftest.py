"""These tests run on the test device in `sim/`. With TEST_DEVICE=cuda, those that can run on NCCL instead."""

import fcntl
import hashlib
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

from collexport.native import builds, compiler
from tests.fork_server import COLD, TRAINING

HERE = Path(__file__).parent
IS_REAL = os.environ.get("TEST_DEVICE") == "cuda"
# Importing torch's compiler can ask the driver for its GPUs, and a fork can then use none.
PRELOAD = COLD if IS_REAL else TRAINING


def build_sim(cache):
    sources = b"".join(path.read_bytes() for path in sorted((HERE / "sim").iterdir()))
    library = cache / f"sim-{hashlib.sha256(sources + builds.file_name().encode()).hexdigest()[:16]}.so"
    torch, made = compiler.torch_folder(), library.with_suffix(".new")
    command = [*compiler.find_compiler(), "-std=c++20", "-w", "-fPIC", "-shared", "-fvisibility=hidden"]
    command += [f"-I{torch / 'include'}", f"-I{sysconfig.get_path('include')}", HERE / "sim/module.cpp"]
    with open(library.with_suffix(".lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            subprocess.run([*command, f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10", "-o", made], check=True)
            made.replace(library)
    return library


@pytest.fixture(scope="session")
def device_environment(request):
    path = [HERE / "jobs", HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, path))}
    if not IS_REAL:
        request.getfixturevalue("native_cache")  # for its word on a missing compiler
        environment["SIM_LIBRARY"] = str(build_sim(request.config.cache.mkdir("sim")))
    return environment


@pytest.fixture
def start(start, device_environment, request, monkeypatch):
    """As elsewhere, with two ranks. `capture` names a kernel for just that job."""

    def start_on_device(*arguments, ranks=2, env=None, **options):
        if options.get("capture") == "native":
            monkeypatch.setenv("XDG_CACHE_HOME", str(request.getfixturevalue("native_cache")))
        environment = device_environment | (env or {})
        return start(*arguments, ranks=ranks, env=environment, preload=PRELOAD, **options)

    return start_on_device


@pytest.fixture
def only_simulated():
    if IS_REAL:
        pytest.skip("it needs the test device's books, or its exact times")
