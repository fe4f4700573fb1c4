"""`analyze --trace` and `GET /trace`."""

import shutil
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from collexport.hub.api import app
from collexport.hub.jobs.registry import Jobs
from tests.analysing import analyze, refusal
from tests.harness import ROOT
from tests.hub.feeding import feed, leaving
from tests.recording.recorded import record
from tests.simulation.loops import training
from tests.simulation.probes import job_info
from tests.timeline.reading import JOB, Viewed
from tests.timeline.test_contents import stalls

RECORDINGS = sorted((ROOT / "tests" / "recording").glob("format-*"))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    program = training(stalls(2, 30), seconds=9)
    return record(tmp_path_factory.mktemp("runs"), program, alter=leaving("finished", 8))[0]


@pytest.fixture
def folder(job, tmp_path):
    return Path(shutil.copytree(job.recorder.path, tmp_path / "run"))


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: path.name)
def test_every_format_gives_a_timeline_with_its_straggler_on_the_path(recording, tmp_path):
    report = analyze(recording, "--trace", tmp_path / "trace.json")
    (culprit,) = next(each["ranks"] for each in report["findings"] if each["kind"] == "straggler")
    assert Viewed((tmp_path / "trace.json").read_text()).longest("critical path")[0] == f"rank {culprit}"


@pytest.mark.parametrize(("option", "step"), [([], 30), (["--step", 0], 0), (["--step", 50], 50)])
def test_the_step_is_the_costliest_or_the_chosen_one(folder, tmp_path, option, step):
    analyze(folder, "--trace", tmp_path / "trace.json", *option)
    trace = Viewed((tmp_path / "trace.json").read_text())
    assert trace.about["step"] == step
    assert f"step {step}" in [each["name"] for each in trace.on("steps", JOB)]


def test_a_recording_that_has_lost_its_beginning_keeps_the_jobs_numbers(tmp_path):
    job, _ = record(tmp_path, training(stalls(2, 550), seconds=60), 100_000)
    assert not (job.recorder.path / "events-000000.gz").exists()
    analyze(job.recorder.path, "--trace", tmp_path / "trace.json")
    assert Viewed((tmp_path / "trace.json").read_text()).about["step"] == 550
    assert "step 3 were not kept" in refusal(job.recorder.path, "--trace", tmp_path / "x.json", "--step", 3)


def test_a_refusal_is_one_line_and_changes_no_file(folder, tmp_path):
    (target := tmp_path / "trace.json").write_text("mine")
    (tmp_path / "link").symlink_to(folder / "summary.json")
    before = {path: path.read_bytes() for path in [target, *folder.iterdir()]}
    assert "there is no step 500: the last one" in refusal(folder, "--trace", target, "--step", 500)
    assert "numbered from 0" in refusal(folder, "--trace", target, "--step", -1)
    assert "Give --trace FILE too" in refusal(folder, "--step", 5)
    assert "a file of its own" in refusal(folder, "--trace", target, "--html", target)
    assert "Give --trace another file" in refusal(folder, "--trace", tmp_path / "none" / "trace.json")
    for own in (folder / "report.json", folder / "events-000000.gz", tmp_path / "link"):
        assert "part of the input" in refusal(folder, "--trace", own)
    assert {path: path.read_bytes() for path in before} == before
    (folder / "events-000000.gz").unlink()
    assert "has no events left" in refusal(folder, "--trace", target)


def test_the_hub_serves_what_analyze_writes(job, folder, tmp_path):
    jobs = Jobs(shared=False)
    jobs.find = lambda name: [job]
    answer = TestClient(app.application(app.for_readers(jobs))).get("/trace")
    analyze(folder, "--trace", tmp_path / "trace.json")
    assert answer.text == (tmp_path / "trace.json").read_text()
    assert answer.headers["Content-Disposition"] == f'attachment; filename="collexport-{job.run_id}.json"'


def test_the_route_chooses_its_job_and_checks_its_token_as_status_does():
    jobs = Jobs(shared=True)
    client = TestClient(app.application(app.for_readers(jobs, "read")))
    assert client.get("/trace").status_code == 401
    client.auth = ("anybody", "read")
    assert client.get("/trace").status_code == 404
    for name in ("a", 'b "<\n'):
        feed(jobs, training(stalls(2, 12), seconds=3), job_info(name=name, launch=name))
    codes = [client.get(f"/trace{query}").status_code for query in ("", "?job=c", "?job=a&step=x")]
    assert codes == [409, 404, 422]
    assert "there is no step 999" in client.get("/trace?job=a&step=999").json()["detail"]
    assert Viewed(client.get("/trace?job=a").text).about["step"] == 12
    about = Viewed(client.get("/trace", params={"job": 'b "<\n', "step": 20}).text).about
    assert (about["job"], about["step"]) == ('b "<\n', 20)
