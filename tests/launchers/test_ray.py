"""Ray Train, whose workers get a pickled function, find their group made, and are killed at the end."""

import subprocess
import sys

import pytest

from collexport.probe.integrations import ray_train
from tests.harness import verdict
from tests.launchers.watching import JOBS, NO_RANK, find_straggler, finish, wait_for_report
from tests.requirements import missing_requirement

pytestmark = pytest.mark.job

UPLOAD = "steering.py in upload_metrics"
# Ray asks the clouds' metadata addresses where it runs, so it gets a network with nothing but loopback.
OFFLINE = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "offline")


@pytest.fixture
def launch_ray(launch, framework, program):
    framework("ray")
    program("unshare", "apt-get install util-linux")
    program("ip", "apt-get install iproute2")
    if subprocess.run([*OFFLINE, "true"], capture_output=True).returncode:
        missing_requirement("no right to a network namespace")
    return lambda place: launch(JOBS / "with_ray.py", place, wrapper=(*OFFLINE, *NO_RANK))


def test_enable_in_the_driver_reaches_the_workers_and_their_killing_is_no_failure(launch_ray):
    job = launch_ray("driver")
    report = find_straggler(job, 1, "gc", "with_ray.py in train_function")
    assert (report["job"], report["window_seconds"]) == ("with_ray", 12)
    assert all(result["lost_fractions"][-1] > 0.1 for result in finish(job, 1))


def test_enable_in_the_function_sees_the_exception_that_ray_catches_and_the_restart(launch_ray):
    job = launch_ray("function")
    first = find_straggler(job, 1, "blocked", UPLOAD)
    assert first["job"] == "with_ray"
    job.tell("crash")
    failed = wait_for_report(job, lambda report: report["state"] in ("failed", "stopped", "finished"))
    assert (failed["state"], verdict(failed)[0]) == ("failed", ("rank_lost", [1], "unknown"))
    assert all(finding["ranks"] == [1] for finding in failed["findings"])
    assert "ValueError: planted" in failed["summary"]
    assert failed["findings"][0]["where"].endswith("in train_function")

    second = find_straggler(job, 1, "blocked", UPLOAD, earlier=[first])
    job.finish()
    wait_for_report(job, lambda report: (report["run_id"], report["state"]) == (second["run_id"], "finished"))


def test_a_worker_without_collexport_warns_and_trains(framework, monkeypatch, caplog):
    framework("ray")
    from ray import cloudpickle

    pickled = cloudpickle.dumps(ray_train._enabling(abs, {}))
    for name in [name for name in sys.modules if name.partition(".")[0] == "collexport"]:
        monkeypatch.setitem(sys.modules, name, None)
    assert cloudpickle.loads(pickled)(-3) == 3
    assert "this worker is not monitored" in caplog.text
