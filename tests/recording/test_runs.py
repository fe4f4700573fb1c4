"""Tests which runs are pruned, and which run the commands choose."""

import json
import shutil
from datetime import datetime, timedelta, timezone
from itertools import count

import pytest

from collexport.recording import pruning, runs
from collexport.recording.writer import RunWriter
from collexport.report import Report, timestamp
from tests.analysing import analyze, command, refusal
from tests.harness import free_port
from tests.hub.feeding import leaving, with_pauses
from tests.recording.recorded import record
from tests.simulation.probes import job_info


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLEXPORT_RECORDING_DIR", str(tmp_path / "runs"))
    monkeypatch.setenv("COLLEXPORT_LISTEN", f"127.0.0.1:{free_port()}")
    return tmp_path / "runs"


@pytest.fixture
def add(root):
    """Adds a run as a hub on another node leaves it."""
    numbers = count()

    def add(state, name="job", age_seconds=1000):
        number = next(numbers)
        manifest = runs.Manifest(
            format="collexport recording",
            version=runs.VERSION,
            folder=f"run-{number:02}",
            run_id=f"id{number}",
            began=datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(hours=number),
            job=job_info(name=name),
            host="another node",
            url="http://127.0.0.1:1",
        )
        writer = RunWriter(path := root / manifest.folder, manifest, 10**6)
        then = timestamp(datetime.now() - timedelta(seconds=age_seconds))
        report = Report(job=name, run_id=manifest.run_id, generated_at=then, state=state, summary=state)
        writer.replace(runs.REPORT, report.to_dict())
        writer.close()
        return path

    return add


def test_old_runs_go_but_failed_ones_last_and_running_ones_never(root, add):
    running, failed, killed = add("healthy", age_seconds=0), add("failed"), add("hung")
    finished = [add("finished") for _ in range(pruning.MAX_RUNS)]
    pruning.prune(root)
    assert set(root.iterdir()) == {running, failed, killed, *finished[2:]}


def test_old_failures_do_not_crowd_out_the_newest_runs(root, add):
    made = [*(add("failed") for _ in range(pruning.MAX_RUNS)), add("finished")]
    pruning.prune(root)
    assert set(root.iterdir()) == set(made[1:])


def test_nothing_that_we_did_not_write_is_deleted(root, add, tmp_path):
    annotated, linked, newer = add("finished"), add("finished"), add("finished")
    (annotated / "notes.txt").touch()
    shutil.copytree(annotated, root / "keep this")
    linked.symlink_to(shutil.move(linked, tmp_path / linked.name))
    manifest = json.loads((newer / "run.json").read_text())
    (newer / "run.json").write_text(json.dumps(manifest | {"version": 99}))
    (root / "results").mkdir()
    for name in ("run.json", "report.json", "events-000000.gz"):
        (root / "results" / name).write_text("{}")
    before = set(tmp_path.rglob("*"))
    for _ in range(2 * pruning.MAX_RUNS):
        add("finished")
    pruning.prune(root)
    assert before - set(tmp_path.rglob("*")) == {annotated / "run.json", annotated / "report.json"}


def test_analyze_opens_the_newest_run_and_mentions_an_attempt_that_failed(root, add):
    assert "no run has been recorded" in refusal()
    add("failed", "sim"), add("finished", "sim")
    failed = add("failed", "sim")
    add("failed", "another job")
    job, _ = record(root, with_pauses(6, culprit=None), alter=leaving("finished", 5))
    report = analyze()
    assert (report["run_id"], report["state"]) == (job.run_id, "finished")
    assert report["notes"][-1] == f"An earlier attempt failed (run id2). See: collexport analyze {failed}"
    assert analyze(root, "--job", "sim") == report
    assert "There are: sim, another job" in refusal("--job", "none")


def status(*arguments):
    code, out, errors = command("status", "--json", *arguments)
    return code, json.loads(out)["state"] if out else errors[0]


def test_status_reads_a_running_job_on_another_node_from_its_folder(add):
    add("finished"), add("healthy", "first", age_seconds=0)
    assert status() == (0, "healthy")
    add("starting", "second", age_seconds=0)
    assert "Choose one with --job: first (run id1), second (run id2)" in status()[1]
    assert (status("--job", "first"), status("--job", "id2")) == ((0, "healthy"), (2, "starting"))


def test_status_never_takes_an_old_report_for_the_present(add):
    add("healthy")
    assert "no job is running. `collexport analyze`" in status()[1]
    add("healthy", age_seconds=200)
    assert status() == (2, "unknown")
