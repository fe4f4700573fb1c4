"""`collexport compare`, and the summaries that it works from."""

import json
import os
import platform
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from collexport.analysis.comparison import compare
from collexport.protocol.events import Device
from collexport.recording import pruning
from collexport.recording.runs import Run, runs_in
from tests.analysing import command, damaged, seeded
from tests.harness import ROOT, get_json, wait_for
from tests.hub.feeding import leaving
from tests.recording.compared import JOBS, changed, compared, simulated
from tests.recording.recorded import record
from tests.simulation import faults, shapes
from tests.simulation.loops import all_spend, starts_up, training
from tests.simulation.probes import job_info
from tests.simulation.watching import Watched

SECONDS = 14


def add(root, name, *parts, versions="torch 2.12.0", node="node-1", program=None):
    def alter(batch):
        source = replace(batch.source, versions=versions, node=batch.source.node.replace("node-1", node))
        batch = replace(batch, source=source, device=Device("cuda", 0, None, name="H100"))
        return leaving("finished", SECONDS - 1)(batch)

    program = program or training(*parts, seconds=SECONDS)
    job, _ = record(root, program, info=job_info(name=name), alter=alter, sample_seconds=lambda rank: 0.1)
    return job.recorder.path.name


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The runs' folders by their roles, in the order in which they began."""
    root = tmp_path_factory.mktemp("runs")
    return root, {
        "first": add(root, "train"),
        "second": add(root, "train"),
        "renamed": add(root, "train-lr2", faults.collects(2)),
        "other": add(root, "serve", program=shapes.fsdp(faults.nothing, SECONDS)),
        "slower": add(root, "train", all_spend("data_loading", 0.03), versions="torch 2.13.0", node="spare"),
    }


@pytest.fixture
def runs(original, tmp_path, monkeypatch):
    root = Path(shutil.copytree(original[0], tmp_path / "runs"))
    monkeypatch.setenv("COLLEXPORT_RECORDING_DIR", str(root))
    return {role: root / name for role, name in original[1].items()}


def result(*arguments):
    code, out, errors = command("compare", *arguments, "--json")
    assert (code, errors) == (0, [])
    return json.loads(out)


def changes(*arguments):
    found = result(*arguments)["differences"]
    return {each["name"]: (each["before"], each["after"]) for each in found if each["verdict"] == "changed"}


def refusal(*arguments):
    code, out, (line,) = command("compare", *arguments)
    assert (code, out, "internal error" in line) == (2, "", False)
    return line


def id_of(folder):
    return Run(folder).manifest.run_id


@pytest.mark.parametrize("name", JOBS)
def test_two_runs_of_one_job_do_not_differ_and_a_tenth_more_does(name):
    first, second, slower = (simulated(name, seed, seed == 102, seconds=30) for seed in (100, 101, 102))
    assert changed(compare(first, second)) == []
    found = changed(compare(first, slower))
    assert "step time without breaks" in found
    assert "data_loading" in found
    assert "compute" not in found


def test_a_longer_start_up_is_no_difference_but_rare_stalls_and_a_late_slowdown_are():
    def run(*parts):
        return compared(Watched(training(*parts, seconds=30)))

    plain = run()
    assert changed(compare(plain, run(starts_up(3)))) == []
    assert "step time" in changed(compare(plain, run(all_spend("checkpoint", 0.4, every=20))))
    assert "step time" in changed(compare(plain, run(all_spend("compute", lambda age: 0.05 * (age > 15)))))


def test_a_run_that_is_too_short_proves_nothing():
    short = [compared(Watched(training(seconds=3), seed=seed)) for seed in (0, 1)]
    assert {each.verdict for each in compare(*short) if each.topic in ("step_time", "share")} == {"unknown"}


def test_slower_links_show_in_the_bandwidth():
    fast, slow = (
        compared(Watched(training(seconds=SECONDS), transfer=lambda members, age, s=seconds: s))
        for seconds in (0.005, 0.02)
    )
    topics = [(each.topic, each.name) for each in compare(fast, slow) if each.verdict == "changed"]
    assert {("bus_bandwidth", "ALLREDUCE on world"), ("share", "communication")} < set(topics)


def test_by_default_the_newest_run_and_the_one_before_it_with_that_name(runs):
    found = result()
    assert (found["before"]["folder"], found["after"]["folder"]) == (str(runs["second"]), str(runs["slower"]))
    assert found == result("train") == result("train", "train") == result(runs["slower"].parent)
    assert found == result(id_of(runs["second"]), runs["slower"])
    sizes = [each["size"] for each in found["differences"]]
    assert sizes == sorted(sizes, reverse=True)
    assert changes() == {
        "step time": pytest.approx((0.102, 0.132), abs=0.002),
        "step time without breaks": pytest.approx((0.102, 0.132), abs=0.002),
        "data_loading": pytest.approx((0, 0.03), abs=0.012),
        "nodes": (["node-0", "node-1"], ["node-0", "spare"]),
        "torch": (["2.12.0"], ["2.13.0"]),
    }
    text = command("compare")[1]
    assert text.startswith("The step time is 30% longer")
    assert "The largest change is in data loading." in text
    assert "H100" in text.partition("No difference")[2]


def test_one_run_is_compared_with_the_one_before_it(runs):
    assert changes(runs["second"]) == {}
    assert command("compare", id_of(runs["second"]))[1].startswith("There is no difference in the step time")


def test_a_renamed_job_is_compared_but_an_unrelated_one_is_not(runs):
    assert changes(runs["first"], "train-lr2")["straggler (rank 2, gc)"] == (
        None,
        pytest.approx(0.33, abs=0.05),
    )
    assert "unrelated" in refusal("train", "serve")


def test_pruning_spares_the_summary_until_it_deletes_the_whole_run(runs, monkeypatch):
    whole, root = result(), runs["first"].parent
    monkeypatch.setattr(pruning, "EVENTS_SECONDS", -1)
    pruning.prune(root, 10**8)
    assert (list(root.glob("*/events-*.gz")), result()) == ([], whole)
    monkeypatch.setattr(pruning, "SUMMARIES_SECONDS", -1)
    pruning.prune(root, 10**8)
    assert list(root.iterdir()) == []


def test_a_run_without_a_summary_gives_what_its_events_or_its_report_show(runs):
    whole = result()
    (runs["second"] / "summary.json").unlink()
    assert result() == whole
    (runs["second"] / "events-000000.gz").unlink()
    found = result()
    step = next(each for each in found["differences"] if each["name"] == "step time")
    assert (step["before"], step["verdict"]) == (pytest.approx(0.102, abs=0.002), "unknown")
    assert "only its last report" in found["notes"][0]
    path = runs["second"] / "report.json"
    path.write_text(path.read_text().replace('"seconds": 0.1', '"seconds": -0.1'))
    assert "report.json is damaged" in refusal()
    path.unlink()
    assert "report.json is missing" in refusal()


def test_recordings_of_earlier_formats_are_compared():
    older, newer = (ROOT / "tests" / "recording" / f"format-{number}" for number in (3, 4))
    assert changes(older, newer)["step time"] == pytest.approx((0.30, 0.64), abs=0.03)


def test_a_missing_run_is_one_line(runs, tmp_path, monkeypatch):
    assert "The latest jobs are: train, serve" in refusal("trian")
    assert "no run's folder" in refusal(runs["first"], tmp_path / "gone")
    assert "no run of 'train' before" in refusal(runs["first"])
    assert "the same run" in refusal(runs["first"], id_of(runs["first"]))
    monkeypatch.setenv("COLLEXPORT_RECORDING_DIR", str(tmp_path / "none"))
    assert "no run has been recorded" in refusal()
    monkeypatch.setenv("COLLEXPORT_RECORDING_DIR", "")
    assert "is empty" in refusal()
    assert changes(runs["first"], runs["second"]) == {}


@pytest.mark.parametrize("name", ["run.json", "report.json", "cleared.json", "summary.json"])
@pytest.mark.parametrize("role", ["second", "slower"])
def test_a_damaged_run_is_one_line_and_is_not_passed_over(runs, role, name):
    (path := runs[role] / name).write_bytes(path.read_bytes()[:-1])
    assert str(path) in refusal()
    assert str(path) in refusal("train")
    (runs[role] / "events-000000.gz").unlink()
    assert str(path) in refusal(runs["first"], runs[role])


@settings(seeded, max_examples=60)
@given(st.data(), st.sampled_from(["report.json", "summary.json"]))
def test_any_damage_gives_a_result_or_one_line(original, runs, data, name):
    content = (original[0] / runs["second"].name / name).read_bytes()
    (runs["second"] / name).write_bytes(data.draw(damaged(content)))
    code, out, errors = command("compare")
    (runs["second"] / name).write_bytes(content)
    assert (code, bool(out), len(errors)) in ((0, True, 0), (2, False, 1))
    assert "internal error" not in "".join(errors)


@pytest.mark.job
@pytest.mark.parallel
def test_a_real_job_has_a_timeline_and_its_killed_hub_leaves_a_summary_with_the_versions(start):
    job = start(
        """
        import time, torch, torch.distributed as dist, collexport
        collexport.enable()
        dist.init_process_group("gloo")
        while True:
            time.sleep(0.02)
            dist.all_reduce(torch.ones(8))
            collexport.step()
        """,
        ranks=2,
    )

    def summary():
        return next((run.summary for run in runs_in(job.folder / "recordings")), None)

    wait_for(lambda: (found := summary()) and found.steps and found.steps.traffic, "a summary with traffic")
    assert get_json(f"{job.url}/trace")["otherData"]["ranks"] == [0, 1]
    os.kill(job.hub_pid(), signal.SIGKILL)
    job.kill()
    assert summary().steps.seconds.value >= 0.02
    assert summary().versions["torch"] == [torch.__version__]
    assert summary().versions["Python"] == [platform.python_version()]
