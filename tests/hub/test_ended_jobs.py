"""What is left of a job that has ended: in a shared hub, and in the hub that takes over from its own."""

import os
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from collexport.analysis.inputs import ProcessExited
from collexport.hub.api import app
from collexport.hub.jobs import restarts
from collexport.hub.jobs.registry import Jobs
from collexport.protocol.events import SECOND_NS
from collexport.protocol.wire import Request
from collexport.recording.recorder import Archive
from tests.analysing import analyze
from tests.harness import PATIENCE_SECONDS, wait_for
from tests.hub.test_many_jobs import labels, launch
from tests.hub.test_routes import value


@pytest.fixture
def jobs(tmp_path):
    return Jobs(shared=True, archive=Archive(tmp_path / "runs", 10**8, ""))


def pass_time(jobs, job, first, last):
    for second in range(first, last + 1):
        jobs.tick(job.last_seen_ns + second * SECOND_NS)


def open_files(folder):
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return [link for link in links if link.startswith(str(folder))]


def recorded(job):
    job.recorder.join(PATIENCE_SECONDS)
    return analyze(job.recorder.path)


def lose_rank_3(job):
    job.note_closed(3, job.last_seen_ns)


def test_an_ended_job_takes_no_thread_descriptor_write_or_analysis(jobs, client, tmp_path, monkeypatch):
    threads = set(threading.enumerate())
    job = launch(jobs, "one", "finished")
    pass_time(jobs, job, 1, 15)
    monkeypatch.setattr(job.analyzer, "tick", lambda _: pytest.fail("it was analysed"))
    pass_time(jobs, job, 16, 16)
    wait_for(lambda: set(threading.enumerate()) <= threads, "the recorder's thread to end")
    assert open_files(tmp_path) == []
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    pass_time(jobs, job, 17, 100)
    (listed,) = client.get("/jobs").json()["jobs"]
    assert (listed["state"], listed["silence_seconds"]) == ("finished", 100)
    jobs.close()
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == files
    assert (recorded(job)["state"], recorded(job)["notes"]) == ("finished", [])


def test_a_late_exit_code_still_corrects_the_report_and_the_recording(jobs, tmp_path):
    job = launch(jobs, "one", "finished")
    pass_time(jobs, job, 1, 30)
    assert recorded(job)["state"] == "finished"
    job.analyzer.ingest(ProcessExited(1, job.last_seen_ns + 30 * SECOND_NS, 1))
    pass_time(jobs, job, 31, 45)
    assert (job.report.state, recorded(job)["state"], recorded(job)["notes"]) == ("failed", "failed", [])
    assert open_files(tmp_path) == []


def test_ranks_that_reconnect_late_bring_their_job_back(jobs):
    lose_rank_3(job := launch(jobs, "one"))
    pass_time(jobs, job, 1, 30)
    assert recorded(job)["state"] == "failed"
    now_ns = job.last_seen_ns + 31 * SECOND_NS
    for rank, tracked in job.ranks.items():
        jobs.receive(Request(replace(tracked.latest, until_ns=now_ns), now_ns, None, ""), now_ns, rank)
    pass_time(jobs, job, 1, 1)
    assert (job.has_ended, job.report.findings) == (False, ())
    jobs.close()
    assert recorded(job)["state"] == "unknown"


def successor_of(jobs):
    successor = Jobs(shared=False)
    successor.inherited_failures = restarts.failures_from_state(restarts.encode_state(jobs, None))
    return successor


def test_the_next_hubs_show_a_failed_attempt_for_two_minutes(monkeypatch):
    lose_rank_3(failed := launch(first := Jobs(shared=False), "one"))
    pass_time(first, failed, 1, 6)
    launch(second := successor_of(first), "two", "finished")
    launch(third := successor_of(second), "three")
    client, label = TestClient(app.application(app.for_readers(third))), f"sim-{failed.run_id}"
    assert labels(client) == {"sim", label}
    assert value(client, "collexport_finding", kind="rank_lost", rank="3", training_job=label) == 1
    assert value(client, "collexport_job_state", state="failed", training_job=label) == 1
    later = time.time() + restarts.FAILURE_SHOWN_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    assert labels(client) == {"sim"}
