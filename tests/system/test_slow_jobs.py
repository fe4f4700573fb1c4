"""Four real ranks on gloo, from the planted fault to the verdict."""

import json
import subprocess
import sys

import pytest

from tests.fork_server import TRAINING
from tests.harness import ROOT, STEPPING, TRAIN, verdict, wait_for

pytestmark = pytest.mark.job


def has_run(steps):
    return lambda report: report["ranks"] and report["ranks"][0]["collectives"] >= steps


def status_command(job, *flags):
    return subprocess.run(
        [sys.executable, "-m", "collexport", "status", job.url, *flags], capture_output=True, text=True
    )


# Beside another job, FSDP2's many small transfers wait for cores, which gives a `slow_transfer` finding too.
@pytest.mark.parametrize("parallel", ["ddp", pytest.param("fsdp", marks=pytest.mark.alone)])
def test_the_rank_that_keeps_cyclic_objects_is_named_until_it_stops(start, parallel, capture):
    torchrun = [] if (parallel, capture) == ("ddp", "python") else None  # its ranks start cold
    arguments = ("--parallel", parallel, "--fault", "hoard")
    job = start(TRAIN, *arguments, torchrun=torchrun, window_seconds=20, node="node-a")
    report = job.wait_for_status(lambda report: report["findings"])
    assert verdict(report) == [("straggler", [2], "gc")]
    assert (report["job"], report["state"], report["ranks_reporting"]) == ("train", "degraded", 4)
    assert report["findings"][0]["where"].endswith("in keep_records")

    shown = status_command(job)
    assert shown.returncode == 1
    assert shown.stdout.startswith("rank 2 (node-a) costs this job")
    assert json.loads(status_command(job, "--json").stdout)["run_id"] == report["run_id"]

    job.wait_for_log("Fix:")
    job.tell("cure")
    job.wait_for_log("cleared")
    # Once the pauses have gone, a busy machine's own delays can leave the state unknown for a while.
    wait_for(lambda: status_command(job).returncode == 0, "the job to be healthy")
    results = job.finish()
    assert [result["status"]["run_id"] for result in results] == [report["run_id"]] * 4
    appeared, cleared = job.said()
    assert appeared.endswith("of its time: Python garbage collection.")
    assert "rank 2" in cleared
    wait_for(lambda: not job.pids(), "the hub to end")


def test_workers_that_start_again_for_each_epoch_are_a_bottleneck(start):
    job = start(STEPPING, "plain", "epoch=1.5", ranks=2, preload=TRAINING, window_seconds=20)
    report = job.wait_for_status(lambda report: report["findings"])
    assert verdict(report) == [("bottleneck", [], "data_loading")]
    (finding,) = report["findings"]
    assert finding["where"].endswith("in batches")
    assert "persistent_workers=True" in finding["remedy"]
    # Each step has two backward passes, and one all-reduce of 32 floats.
    assert report["steps"]["count"] <= len((job.folder / "times-0").read_text().splitlines()) + 1
    assert report["traffic"][0]["bytes_per_step"] == pytest.approx(128, rel=0.05)


@pytest.mark.smoke
def test_a_healthy_job_gives_no_finding(start):
    job = start(TRAIN)
    job.wait_for_status(lambda report: has_run(150)(report) and report["state"] == "healthy")
    job.finish()
    assert job.said() == []


@pytest.mark.parametrize("example", ["train_ddp.py", "train_fsdp2.py"])
@pytest.mark.parallel
def test_the_examples_learn(start, example):
    arguments = ("--steps", 51, "--accelerator-seconds", 0)
    job = start(ROOT / "examples" / example, *arguments, ranks=2, preload=TRAINING)
    assert job.wait() == [0, 0], job.log
    first, last = (float(line.split()[-1]) for line in job.log.splitlines() if line.startswith("step "))
    assert last < 0.7 * first
