"""Slow jobs that people have reported, each on four real ranks and with its right answer."""

import re

import pytest

from tests.harness import PLANTED, get, verdict, wait_for

pytestmark = pytest.mark.job


@pytest.fixture
def plant(start):
    def plant(*arguments, at_once=True):
        job = start(PLANTED, *arguments, ranks=1)
        if at_once:
            job.tell("fault")
        return job

    return plant


def wait_for_steps(job, count):
    path = job.folder / "steps"
    wait_for(lambda: path.exists() and path.read_text().count("\n") >= count, lambda: f"steps:\n{job.log}")


def findings(job, *expected):
    """Waits until there are so many, each with a cause. No other rank may have been named on the way."""

    def is_complete(report):
        told = [f for f in report["findings"] if f["cause"] != "unknown" or f["kind"] == "slow_transfer"]
        return len(told) >= len(expected)

    report = job.wait_for_status(is_complete)
    assert sorted(verdict(report)) == sorted(expected), report["findings"]
    job.wait_for_log("Fix:")
    named = {int(rank) for line in job.said() for rank in re.findall(r"^ranks? (\d)", line)}
    assert named <= {rank for _, ranks, _ in expected for rank in ranks}, job.log
    return report["findings"]


def assert_stays_healthy(job, steps):
    wait_for_steps(job, steps)
    job.wait_for_status(lambda report: report["state"] == "healthy")
    assert job.said() == []


@pytest.mark.smoke
def test_one_rank_keeps_many_cyclic_objects(plant):
    (finding,) = findings(plant("buckets", "KeepsRecords:1:0.05"), ("straggler", [1], "gc"))
    assert finding["where"].endswith("in log_step")
    assert finding["evidence"]["generation"] == 2
    assert finding["evidence"]["pauses"] >= 3
    assert f"planned_gc(every={finding['evidence']['suggested_every']})" in finding["remedy"]


def test_every_rank_collects_on_other_steps(plant):
    (finding,) = findings(plant("fsdp", "CollectsInTurn:0:0"), ("rotating", [], "gc"))
    assert "planned_gc(" in finding["remedy"]


def test_all_ranks_collect_on_the_same_step(plant):
    findings(plant("ddp", "CollectsInStep:0:0"), ("bottleneck", [], "gc"))


def test_one_rank_collects_while_it_waits_for_a_slow_one(plant):
    job = plant("ddp", "Sleeps:2:0.8", "Collects:0:0")
    findings(job, ("straggler", [2], "blocked"))
    paused = re.search(r'gc_pause_seconds_total{generation="2",rank="0".*} (.*)', get(f"{job.url}/metrics"))
    assert float(paused[1]) > 0.5


@pytest.mark.parametrize(("fault", "function"), [("ReadsSlowly", "__iter__"), ("ReadsInWorkers", "log_step")])
def test_one_ranks_loader_is_slow(plant, fault, function):
    (finding,) = findings(plant("overlapped", f"{fault}:3:0.1"), ("straggler", [3], "data_loading"))
    assert finding["where"].endswith(f"in {function}")


def test_all_ranks_but_one_read_from_slow_storage(plant):
    findings(plant("ddp", "OthersReadInWorkers:0:0.15"), ("straggler", [1, 2, 3], "data_loading"))


def test_storage_is_equally_slow_for_all_ranks(plant):
    job = plant("ddp", "AllReadInWorkers:0:0.3")
    job.wait_for_status(
        lambda report: report["summary"].startswith("ranks 0-3 keep waiting for their loaders")
    )
    assert job.said() == []
    (finding,) = findings(job, ("bottleneck", [], "data_loading"))
    assert "Raise the DataLoader's num_workers" in finding["remedy"]


def test_rank_0_uploads_metrics_every_few_steps(plant):
    job = plant("ddp", "Uploads:0:0.08")
    (finding,) = findings(job, ("straggler", [0], "blocked"))
    assert finding["where"].endswith("in upload_metrics")
    wait_for(
        lambda: 'delay_seconds_total{cause="blocked",rank="0"' in get(f"{job.url}/metrics"), "the metric"
    )


def test_a_background_thread_holds_the_gil(plant):
    (finding,) = findings(plant("ddp", "SharesTheGil:1:0.05"), ("straggler", [1], "gil_contention"))
    assert finding["evidence"]["thread"] == "summariser"
    assert finding["where"].endswith("in summarise")


@pytest.mark.parametrize("fault", ["SharesItsCore", "HasTooManyThreads"])
@pytest.mark.alone
def test_one_rank_lacks_cores(plant, fault):
    (finding,) = findings(plant("ddp", f"{fault}:2:0.08"), ("straggler", [2], "cpu_starved"))
    assert finding["evidence"]["run_queue_share"] > finding["evidence"]["peers_run_queue_share"]


def test_sequence_lengths_differ(plant):
    findings(plant("ddp", "HasUnevenBatches:0:0.1"), ("rotating", [], "compute"))


def test_a_slow_rank_delays_its_tensor_parallel_partner(plant):
    findings(plant("tp_dp", "SlowsItsLayers:3:0.08"), ("straggler", [3], "blocked"))


@pytest.mark.parametrize(("shape", "ranks"), [("pp", [2]), ("pp_dp", [2, 3])])
def test_one_pipeline_stage_is_slow(plant, shape, ranks):
    findings(
        plant(shape, *(f"SlowsItsLayers:{rank}:0.12" for rank in ranks)), ("straggler", ranks, "blocked")
    )


def test_a_pipeline_has_only_bubbles(plant):
    assert_stays_healthy(plant("pp"), steps=80)


def test_one_rank_recompiles_again_and_again(plant):
    findings(plant("ddp", "Recompiles:1:0.08"), ("straggler", [1], "compiling"))


def test_one_rank_saves_checkpoints_again_and_again(plant):
    findings(plant("fsdp", "Checkpoints:0:0.08"), ("straggler", [0], "checkpoint"))


def test_a_link_becomes_slow(plant):
    job = plant("ddp", "LosesBandwidth:1:0.15", at_once=False)
    wait_for_steps(job, 30)
    job.tell("fault")
    (finding,) = findings(job, ("slow_transfer", [], "unknown"))
    assert finding["evidence"]["operation"] == "ALLREDUCE"


def test_the_fastest_rank_waits_longest_and_is_not_blamed(plant):
    job = plant("ddp", "Sleeps:1:0.03", "Sleeps:2:0.03", "Computes:3:0.2")
    findings(job, ("straggler", [3], "compute"))
    waits = re.findall(r'wait_seconds_total{rank="(\d)".*} (.*)', get(f"{job.url}/metrics"))
    assert max(waits, key=lambda wait: float(wait[1]))[0] == "0"


def test_warm_up_an_evaluation_and_one_checkpoint(plant):
    assert_stays_healthy(plant("ddp", "WarmsUpEvaluatesAndSaves:0:0"), steps=100)


def test_two_culprits_with_different_causes(plant):
    job = plant("ddp", "ReadsSlowly:1:0.08", "KeepsRecords:3:0.08")
    findings(job, ("straggler", [1], "data_loading"), ("straggler", [3], "gc"))
