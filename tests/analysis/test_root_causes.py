"""Checks the cause that is named for a slow rank in simulated jobs."""

import pytest

from tests.simulation.faults import DOINGS, both, collects, during, nothing, sleeps, spends
from tests.simulation.ranks import Doing
from tests.simulation.shapes import SHAPES, ddp, fsdp, pipelined
from tests.simulation.watching import Watched


@pytest.mark.parametrize("shape", [ddp, fsdp, pipelined])
@pytest.mark.parametrize("cause", DOINGS)
def test_each_cause_is_named_with_the_users_line(shape, cause):
    job = Watched(shape(spends(cause, 0.04, 0), seconds=20))
    assert job.ever_found() == {("straggler", (0,), cause)}
    (finding,) = job.last.findings
    lines = {"cpu_starved": None, "gil_contention": "train.py:20 in summarise"}
    assert finding.where == lines.get(cause, DOINGS[cause].where)
    assert finding.evidence["shares"][cause] > 0.7
    assert finding.evidence.get("thread") == DOINGS[cause].holder


def test_an_excess_that_no_one_cause_explains_is_unknown():
    fault = both(*(spends(cause, 0.03, 1) for cause in ("blocked", "compute", "cpu_starved")))
    assert Watched(ddp(fault)).ever_found() == {("straggler", (1,), "unknown")}


def test_what_all_ranks_do_is_not_the_cause():
    fault = both(spends("data_loading", 0.2, 0, 1, 2, 3), spends("compute", 0.08, 1))
    assert Watched(ddp(fault)).ever_found() == {
        ("straggler", (1,), "compute"),
        ("bottleneck", (), "data_loading"),
    }


def test_more_work_on_a_crowded_node_is_not_a_lack_of_cores():
    def fault(rank, step):
        for _ in range(8 if rank.rank == 1 else 4):
            rank.work(0.01)
            rank.work(0.015, Doing("run_queue"))

    found = Watched(ddp(fault, scale=0.05)).ever_found()
    assert found == {("straggler", (1,), "compute"), ("bottleneck", (), "cpu_starved")}


def test_threads_that_lack_cores_on_a_busy_node_are_found():
    load = {"starved": 0.7, "native_starved": lambda rank: 5 if rank == 1 else 0.1}
    job = Watched(ddp(spends("cpu_starved", 0.03, 1), 20), **load)
    assert job.ever_found() == {("straggler", (1,), "cpu_starved")}


@pytest.mark.parametrize(
    ("crowded", "spent", "cause"),
    [(1, "blocked", "unknown"), (0, "blocked", "blocked"), (0, "compute", "compute")],
)
def test_a_rank_whose_helpers_lack_cores_may_only_seem_to_be_blocked(crowded, spent, cause):
    job = Watched(ddp(spends(spent, 0.03, 1), 20), native_starved=lambda rank: 5 * (rank == crowded))
    assert job.ever_found() == {("straggler", (1,), cause)}


def test_much_waiting_for_cores_beside_more_work_is_not_called_compute():
    fault = both(spends("compute", 0.06, 1), spends("cpu_starved", 0.04, 1))
    assert Watched(ddp(fault)).ever_found() == {("straggler", (1,), "unknown")}


@pytest.mark.parametrize("scale", [0.8, 1.4, 2])
def test_checkpoints_from_the_first_step_on_are_found_in_a_pipeline_within_15_seconds(scale):
    job = Watched(pipelined(spends("checkpoint", 1.2, 0, every=10), 20, scale=scale))
    assert job.ever_found() == {("straggler", (0,), "checkpoint")}
    assert job.seconds_with_finding()[0] < 15


def test_without_samples_the_rank_is_named_and_the_cause_unknown():
    job = Watched(ddp(sleeps(0.05, 1)), is_watched=lambda rank: False)
    assert job.ever_found() == {("straggler", (1,), "unknown")}


def test_two_equally_slow_ranks_with_different_causes_are_two_findings():
    job = Watched(ddp(both(spends("data_loading", 0.1, 1), spends("compute", 0.1, 2))))
    assert job.ever_found() == {("straggler", (1,), "data_loading"), ("straggler", (2,), "compute")}
    assert max(finding.lost_fraction for finding in job.last.findings) < 0.03
    assert job.last.lost_fraction > 0.2


def test_loaders_that_stall_in_turn_rotate():
    job = Watched(ddp(lambda rank, step: spends("data_loading", 0.1, step // 2 % 4, every=2)(rank, step)))
    assert job.ever_found() == {("rotating", (), "data_loading")}


def test_only_a_suspect_and_one_peer_are_sampled_densely():
    assert Watched(ddp(nothing), size=16).ever_watched == set()
    job = Watched(ddp(during(lambda seconds: seconds < 15, sleeps(0.05, 9)), seconds=90), size=16)
    assert (job.ever_watched, job.snapshot.densely_sampled) == ({0, 9}, set())


@pytest.mark.parametrize("shape", SHAPES)
def test_a_fault_that_starts_late_is_reported_soon_and_at_its_full_cost(shape):
    job = Watched(shape(during(lambda seconds: seconds > 70, sleeps(0.026, 3)), seconds=88), noise=0.04)
    assert job.ever_found() == {("straggler", (3,), "blocked")}
    assert 70 < job.seconds_with_finding()[0] <= 85
    assert job.last.findings[0].lost_fraction == pytest.approx(0.2, abs=0.03)


def test_a_fault_that_comes_and_goes_is_one_finding():
    job = Watched(ddp(during(lambda seconds: seconds % 16 < 8, sleeps(0.1, 3)), seconds=120))
    assert len({f.id for report in job.reports for f in report.findings}) == len(job.last.findings) == 1
    assert job.last.findings[0].lost_fraction == pytest.approx(0.25, abs=0.05)


def test_checkpoints_that_keep_coming_are_a_finding():
    job = Watched(ddp(spends("checkpoint", 5, 0, every=200), seconds=130))
    assert job.ever_found() == {("straggler", (0,), "checkpoint")}


def test_a_regular_delay_is_reported_after_its_third_time():
    job = Watched(ddp(during(lambda seconds: seconds > 20, spends("blocked", 1.25, 0, every=50)), 45))
    assert job.ever_found() == {("straggler", (0,), "blocked")}
    assert job.seconds_with_finding()[0] < 37  # the first is at 20.4 s, and the fourth at 39 s


def test_warm_up_an_evaluation_and_a_checkpoint_on_one_rank_are_no_finding():
    def fault(rank, step):
        sleeps(0.5 * (step < 10) + 3 * (step in (80, 160)), 0)(rank, step)

    assert Watched(ddp(fault)).ever_found() == set()


@pytest.mark.parametrize(
    ("collector", "advice"),
    [
        ({}, "collexport.planned_gc(every=200)"),
        ({"gc_threshold": 0}, " training.gc_freq in torchtitan's config"),
        ({"gc_planned_every": 5}, "planned_gc(every=5) is in force"),
    ],
)
def test_the_remedy_for_gc_fits_how_the_job_collects(collector, advice):
    (finding,) = Watched(ddp(collects(seconds=0.15), seconds=15), **collector).last.findings
    assert advice in finding.remedy
    assert finding.evidence["suggested_every"] == 200  # 0.15 s is then under 1% of the time


def test_a_rank_that_loses_as_much_to_gc_as_to_something_else_keeps_one_cause():
    def fault(rank, step):
        spends("gc", 0.1, 1)(rank, step)
        sleeps(rank.random.uniform(0.02, 0.18), 1)(rank, step)

    assert len(Watched(ddp(fault, 60, scale=3)).ever_found()) == 1
