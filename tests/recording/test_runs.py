"""Tests which runs are pruned, and which run the commands choose."""

import json
import os
import shutil
from dataclasses import asdict
from datetime import datetime, timedelta, timezone
from itertools import count

import pytest

from collexport.recording import pruning, runs
from collexport.recording.writer import RunWriter
from collexport.report import Report, timestamp
from tests.analysing import analyze, command, refusal
from tests.harness import free_port, verdict
from tests.hub.feeding import leaving, with_pauses
from tests.hub.test_notices import finding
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

    def add(state, name="job", age_seconds=1000, findings=(), has_events=False):
        number = next(numbers)
        manifest = runs.Manifest(
            format="collexport recording",
            version=runs.VERSION,
            folder=f"run-{number:02}",
            run_id=f"id{number}",
            began=datetime.now(timezone.utc) - timedelta(seconds=2000 - number),
            job=job_info(name=name),
            host="another node",
            url="http://127.0.0.1:1",
        )
        writer = RunWriter(path := root / manifest.folder, manifest, 10**6)
        then = timestamp(datetime.now() - timedelta(seconds=age_seconds))
        report = Report(job=name, run_id=manifest.run_id, generated_at=then, state=state, summary=state)
        writer.replace(runs.REPORT, report.to_dict())
        writer.replace(runs.CLEARED, list(findings))
        if has_events:
            writer.append(b"events")
        writer.close()
        return path

    return add


@pytest.fixture
def prune(root, monkeypatch):
    """Prunes with room for the events and the summaries of so many of these small runs."""

    def prune(events=1000, summaries=1000):
        monkeypatch.setattr(pruning, "EVENTS_BYTES", events * pruning.BLOCK_BYTES)
        monkeypatch.setattr(pruning, "SUMMARIES_BYTES", summaries * 3 * pruning.BLOCK_BYTES)
        pruning.prune(root, cap_bytes=0)

    return prune


def with_events(root):
    return {path.parent for path in root.glob("*/events-*")}


def test_a_sweep_keeps_its_own_runs(root, add):
    made = {add("finished", has_events=True) for _ in range(100)}
    pruning.prune(root, cap_bytes=32 * 10**6)
    assert with_events(root) == made


def test_the_events_of_runs_without_a_finding_go_first_and_those_of_running_ones_never(root, add, prune):
    running = add("healthy", age_seconds=0, has_events=True)
    slow = add("finished", findings=[asdict(finding("straggler"))], has_events=True)
    failed, killed = add("failed", "a", has_events=True), add("hung", "b", has_events=True)
    finished = [add("finished", has_events=True) for _ in range(10)]
    prune(events=10)
    assert with_events(root) == {running, slow, failed, killed, *finished[3:]}
    assert len(list(root.iterdir())) == 14


def test_a_crash_loop_keeps_its_first_failure_and_the_summaries_of_other_runs(root, add, prune):
    finished = add("finished", has_events=True)
    loop = [add("failed", has_events=True) for _ in range(30)]
    prune(events=8, summaries=12)
    assert with_events(root) == {loop[0], *loop[-7:]}
    assert set(root.iterdir()) == {finished, loop[0], *loop[-10:]}


def test_old_failures_do_not_crowd_out_the_newest_runs(root, add, prune):
    made = [
        *(add("failed", str(name), has_events=True) for name in range(10)),
        add("finished", has_events=True),
    ]
    prune(events=0, summaries=0)
    assert with_events(root) == set(root.iterdir()) == set(made[-pruning.NEWEST_KEPT :])


def test_events_go_after_a_month_and_summaries_after_a_year(root, add, prune):
    _, summary, whole = (add("failed", age_seconds=days * 86400, has_events=True) for days in (366, 31, 29))
    prune()
    assert (set(root.iterdir()), with_events(root)) == ({summary, whole}, {whole})


def test_a_summary_still_gives_the_verdict_and_says_that_it_is_only_that(root, tmp_path, monkeypatch):
    job, _ = record(root, with_pauses(), alter=leaving("finished", 18))
    monkeypatch.setattr(pruning, "EVENTS_SECONDS", -1)
    pruning.prune(root, cap_bytes=0)
    assert with_events(root) == set()
    by_status = json.loads(command("status", "--json", "--job", job.run_id)[1])
    for report in (analyze("--html", tmp_path / "page.html"), by_status):
        assert (report["state"], verdict(report)) == ("finished", [("straggler", [2], "gc")])
        assert report["notes"][0].startswith("Only this run's summary was kept")


def test_nothing_that_we_did_not_write_is_deleted(root, add, prune, tmp_path):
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
    for _ in range(pruning.NEWEST_KEPT):
        add("finished")
    prune(events=0, summaries=0)
    assert before - set(tmp_path.rglob("*")) == {
        annotated / f"{name}.json" for name in ("run", "report", "cleared")
    }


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


def test_status_on_a_running_job_opens_no_old_run(add, monkeypatch):
    os.utime(add("finished"), (0, 0))
    running, opened, load = add("healthy", age_seconds=0), set(), runs._load
    monkeypatch.setattr(runs, "_load", lambda path, adapter: opened.add(path.parent) or load(path, adapter))
    assert (status(), opened) == ((0, "healthy"), {running})
