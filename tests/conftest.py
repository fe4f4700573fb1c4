import gc
import shutil
import signal
import subprocess
from itertools import count

import pytest

from collexport.native import builds, compiler
from tests.fork_server import TORCH, TRAINING, WHOLE_EXIT
from tests.harness import PLANTED, TRAIN, Job, clean_environment
from tests.invariants import recorded_violations
from tests.requirements import missing_requirement

# A shell starts background commands with SIGINT ignored, and our jobs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These fixtures need more than `make test` installs: a program, a compiler or a framework.
EXTERNAL_FIXTURES = {"program", "native_cache", "framework"}


@pytest.hookimpl(tryfirst=True)  # It must run before -m selects.
def pytest_collection_modifyitems(items):
    """Puts the real jobs, and the tests that need more than Python, into the second tier."""
    for item in items:
        is_job = item.get_closest_marker("job") and not item.get_closest_marker("smoke")
        if is_job or EXTERNAL_FIXTURES.intersection(item.fixturenames):
            item.add_marker("extended")


def pytest_collection_finish():
    """Simulated jobs make millions of objects, and the collector would go through them over and over."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _no_recordings_at_home(tmp_path, monkeypatch, request):
    """Shared hubs, and jobs that do not come from `start`, record here. Their reports are checked too."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    yield
    if request.node.get_closest_marker("job"):
        assert list(recorded_violations(tmp_path / "state" / "collexport")) == []


@pytest.fixture(scope="session")
def native_cache(request):
    """An XDG_CACHE_HOME with the native kernel. It lasts from one run of the tests to the next."""
    try:
        compiler.find_compiler()
    except compiler.BuildError as error:
        missing_requirement(str(error))
    home = request.config.cache.mkdir(builds.file_name())
    builds.build(home / "collexport")
    return home


@pytest.fixture(params=["python", pytest.param("native", marks=pytest.mark.extended)])
def capture(request, monkeypatch):
    """Runs the test with each kernel. Jobs have the Python one otherwise."""
    if request.param == "native":
        monkeypatch.setenv("XDG_CACHE_HOME", str(request.getfixturevalue("native_cache")))
    return request.param


@pytest.fixture
def start(tmp_path, request, monkeypatch):
    """Starts a job, and ends what is left of it afterwards. An error that we contained fails the test.

    Its ranks have torch imported already. A test of how a process starts asks for `preload=COLD`.
    """
    jobs, numbers = [], count()
    if request.node.get_closest_marker("whole_exit"):
        monkeypatch.setenv(WHOLE_EXIT, "1")

    def start(program, *arguments, kind=Job, **options):
        options.setdefault("preload", TRAINING if program in (TRAIN, PLANTED) else TORCH)
        if "capture" in request.fixturenames:
            options.setdefault("capture", request.getfixturevalue("capture"))
        jobs.append(kind(tmp_path / f"job-{next(numbers)}", program, *arguments, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
    for job in jobs:
        assert "internal error" not in job.log, job.log
        assert "Exception ignored" not in job.log, job.log
        assert job.violations() == []


@pytest.fixture
def serve(tmp_path):
    """Starts a server for the length of the test."""
    servers = []

    def serve(*command, env=None):
        with open(tmp_path / f"server-{len(servers)}.log", "w") as log:
            environment = clean_environment() | (env or {})
            servers.append(subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=tmp_path))
        return servers[-1]

    yield serve
    for server in servers:
        server.kill()
        server.wait()


@pytest.fixture
def program():
    """Finds a program that is no Python dependency. In CI a missing one is a failure."""

    def program(name, how_to_get):
        if path := shutil.which(name):
            return path
        return missing_requirement(f"{name} is not installed: {how_to_get}")

    return program
