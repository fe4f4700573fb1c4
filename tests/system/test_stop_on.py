"""`collexport run --stop-on`, with a wrapper for each rank, as if each had a node of its own."""

import json
import subprocess
import sys

import pytest

from tests.harness import RUN, clean_environment, verdict, wait_for
from tests.hub.endpoint import Endpoint

pytestmark = [pytest.mark.job, pytest.mark.parallel]

JOB = """
    import ctypes, os, signal, subprocess, time, torch, torch.distributed as dist, collexport
    dist.init_process_group("gloo")
    rank, stop = dist.get_rank(), torch.zeros(1)
    while collexport.status().ranks_reporting < dist.get_world_size():
        time.sleep(0.05)
    while not stop.item():
        dist.all_reduce(stop.fill_(os.path.exists("stop")))
        time.sleep(0.02)
        if rank == 1:
            FAULT
    dist.destroy_process_group()
"""


def run(start, kinds, fault, **options):
    wrapper = (*RUN[:-1], "--stop-on", kinds, "--")
    options = {"ranks": 2, "hang_after_seconds": 3, "linger_seconds": 0, "wrapper": wrapper} | options
    return start(JOB.replace("FAULT", fault), **options)


def recorded(job):
    wait_for(lambda: not job.pids(), lambda: f"all processes to end:\n{job.log}")
    (path,) = job.folder.glob("recordings/*/report.json")
    return json.loads(path.read_text())


def test_a_hang_ends_the_job_everywhere_once_it_is_recorded_and_posted(start):
    deaf = "signal.signal(signal.SIGTERM, signal.SIG_IGN)"
    fault = f"{deaf}; subprocess.Popen(['sleep', '1000'], start_new_session=True); time.sleep(1000)"
    with Endpoint() as endpoint:
        job = run(start, "hang,mismatch", fault, webhook=endpoint.url)
        assert job.wait() == [75, 75], job.log
    report = recorded(job)
    assert (report["state"], verdict(report)) == ("stopped", [("hang", [1], "blocked")])
    assert [(post["kind"], post["ranks"]) for post in endpoint.posts] == [("hang", [1])]


@pytest.mark.paired
def test_ranks_that_are_ended_for_a_straggler_are_not_reported_lost(start):
    job = run(start, "straggler", "time.sleep(0.1)", hang_after_seconds=60, window_seconds=10)
    assert job.wait() == [75, 75], job.log
    report = recorded(job)
    assert (report["state"], [found[:2] for found in verdict(report)]) == ("stopped", [("straggler", [1])])


def test_a_rank_that_visibly_works_is_never_stopped(start):
    fault = "[sum(range(10**5)) for _ in iter(lambda: os.path.exists('stop'), True)]"
    job = run(start, "hang", fault, hang_after_seconds=8)
    waited = job.wait_for_status(lambda report: report["findings"])["findings"][0]["lost_seconds"]
    report = job.wait_for_status(lambda report: report["findings"][0]["lost_seconds"] > waited + 6)
    assert (report["state"], [process.poll() for process in job.processes]) == ("degraded", [None, None])
    job.finish()


def test_another_kind_of_finding_leaves_the_commands_exit_code(start):
    job = run(start, "hang", "os._exit(3)")
    assert job.wait() == [1, 3], job.log


def test_a_wrong_kind_is_refused_before_the_command_runs(tmp_path):
    command = [*RUN[:-1], "--stop-on", "hung", "--", sys.executable, "-c", "open('ran', 'w')"]
    done = subprocess.run(command, env=clean_environment(), cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "'hung' is no kind of finding" in done.stderr) == (2, True)
    assert not (tmp_path / "ran").exists()
