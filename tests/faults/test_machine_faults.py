"""The machine around the hub is full, read-only or crowded. Each rank gets a mount namespace to show that."""

import re
import select
import socket
import subprocess
import sys

import pytest

from tests.faults.steady import assert_unharmed, start_steady, wait_for_ranks
from tests.harness import clean_environment, get, wait_for

pytestmark = [pytest.mark.job, pytest.mark.parallel, pytest.mark.usefixtures("capture")]

FULL = """
    mkdir -p recordings
    for folder in /dev/shm recordings; do
        mount -t tmpfs -o size=4k full $folder; head -c 4096 /dev/zero > $folder/all
    done
"""
# Only the job's own folder can be written to, and the user has no entry that could name a home.
READ_ONLY = """
    mount --bind /dev/null /etc/passwd; mount --bind /dev/null /etc/nsswitch.conf
    unset HOME XDG_STATE_HOME COLLEXPORT_RECORDING_DIR
    mount --bind "$PWD" "$PWD"; cd "$PWD"
    for folder in / /tmp /var/tmp /dev/shm; do
        if mountpoint -q $folder; then mount -o remount,bind,ro $folder; fi
        test ! -w $folder
    done
"""


@pytest.fixture
def after():
    """Makes the wrapper that runs a rank after a script. Skips without the right to mount, also in CI."""
    trial = subprocess.run(
        ["unshare", "--mount", "mount", "-t", "tmpfs", "x", "/dev/shm"], capture_output=True
    )
    if trial.returncode:
        pytest.skip(f"this needs the right to mount, as root has: {trial.stderr.decode().strip()}")
    return lambda script: ("unshare", "--mount", "sh", "-ec", f'{script}\nexec "$@"', "-")


@pytest.fixture
def mute():
    """Takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def has_been_called(listener):
    return bool(select.select([listener], [], [], 0)[0])


def test_a_full_disk_full_shared_memory_proxy_variables_and_another_job_on_the_port(start, after, mute):
    first = start_steady(start, job="first")
    wait_for(first.status, "the first job's hub")
    names = [
        case(f"{scheme}_proxy") for scheme in ("http", "https", "all") for case in (str.lower, str.upper)
    ]
    proxies = dict.fromkeys(names, url_of(mute)) | {"no_proxy": "", "NO_PROXY": ""}
    listen = first.url.removeprefix("http://")
    job = start_steady(start, job="second", listen=listen, wrapper=after(FULL), env=proxies)

    assert wait_for_ranks(job, "healthy")["job"] == "second"
    assert wait_for_ranks(first, "healthy")["job"] == first.status()["job"] == "first"
    job.wait_for_log("cannot be recorded")
    taken, full = job.said()
    assert f"{listen} is taken" in taken
    assert "No space left on device" in full
    command = [sys.executable, "-m", "collexport", "status", re.search(r"(http://\S+)/status", taken)[1]]
    status = subprocess.run(command, env=clean_environment() | proxies, capture_output=True, text=True)
    assert "second" in status.stdout, status.stderr

    for each in (job, first):
        assert_unharmed(start, each)
    assert (len(job.lines()), first.lines(), has_been_called(mute)) == (2, [], False)


def test_no_home_a_read_only_file_system_and_a_collector_that_hangs(start, after, mute):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": url_of(mute), "OTEL_EXPORTER_OTLP_TIMEOUT": "1000"}
    variables |= {"OTEL_TRACES_SAMPLER": "always_on", "OTEL_BSP_SCHEDULE_DELAY": "100"}
    variables |= {"OTEL_BSP_MAX_QUEUE_SIZE": "16", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "8"}
    job = start_steady(start, wrapper=after(READ_ONLY), env=variables, linger_seconds=0)
    job.wait_for_log("some spans could not be sent")
    wait_for_ranks(job, "healthy")
    assert has_been_called(mute)
    assert float(re.search(r"spans_dropped_total{.*} (.*)", get(f"{job.url}/metrics"))[1]) > 0

    assert_unharmed(start, job)
    wait_for(lambda: not job.pids(), "the hub to end")
    homeless, _ = job.lines()
    assert "this user has no home folder" in homeless
    assert not (job.folder / "~").exists()
