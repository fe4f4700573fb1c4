"""Hugging Face's Trainer, Lightning, DeepSpeed and megatron-core."""

from pathlib import Path

import pytest

from tests.harness import free_port
from tests.launchers.watching import JOBS, NO_RANK, find_straggler, finish, reports

pytestmark = pytest.mark.job

READING = "steering.py in __getitem__"
UPLOAD = "steering.py in upload_metrics"


def assert_ends_with_its_steps_counted(job):
    results = finish(job, 1)
    assert all(result["lost_fractions"][-1] > 0.1 for result in results)
    assert [report["steps"]["count"] for report in reports(job).values()] == [results[0]["steps"]]


def test_hugging_faces_trainer_under_accelerate_launch(launch, framework):
    framework("transformers", "accelerate")
    # `--multi_gpu` only chooses the launcher; with `--cpu` it would start a single process.
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    job = launch(
        Path("-m"), "accelerate.commands.launch", *options, JOBS / "with_trainer.py", wrapper=NO_RANK
    )
    assert find_straggler(job, 1, "data_loading", READING)["job"] == "with_trainer"
    assert_ends_with_its_steps_counted(job)


@pytest.mark.parametrize(
    ("strategy", "cause", "where"),
    [("ddp", "gc", "with_lightning.py in on_train_batch_end"), ("ddp_spawn", "data_loading", READING)],
    ids=["ddp", "ddp_spawn"],
)
def test_lightning(launch, framework, strategy, cause, where):
    framework("lightning")
    job = launch(JOBS / "with_lightning.py", strategy, cause, wrapper=NO_RANK)
    assert find_straggler(job, 1, cause, where)["job"] == "with_lightning"
    assert_ends_with_its_steps_counted(job)


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed(launch, framework, stage):
    framework("deepspeed")
    job = launch(JOBS / "with_deepspeed.py", stage, ranks=2, torchrun=[])
    find_straggler(job, 1, "blocked", UPLOAD)
    results = finish(job, 1)
    assert [report["steps"]["count"] for report in reports(job).values()] == [results[0]["steps"]]


def test_megatron_core_with_tensor_parallelism(launch, framework):
    framework("megatron")
    job = launch(JOBS / "with_megatron.py", ranks=2)
    find_straggler(job, 1, "blocked", UPLOAD)
    results = finish(job, 1)
    (report,) = reports(job).values()
    assert (report["steps"]["count"], report["traffic"][0]["group"]) == (results[0]["steps"], "tp")


@pytest.mark.parallel
def test_planned_gc_counts_the_trainers_optimizer_steps_and_with_no_group_nothing_else_happens(
    launch, framework
):
    framework("transformers", "accelerate", "lightning")
    job = launch(JOBS / "alone.py", wrapper=NO_RANK)
    job.wait()
    (result,) = job.finish()
    assert result["collections"] == [[1, 4, 8]] * 2
    assert ("collexport" in result["threads"], result["sockets"], result["gc_callbacks"]) == (False, 0, 0)
    assert "collexport:" not in job.log
    assert (job.pids(), (job.folder / "recordings").exists()) == ([], False)
