"""What slows all ranks alike for an avoidable cause, in simulated jobs."""

import pytest

from tests.simulation import faults
from tests.simulation.loops import all_spend, evaluates, starts_up, starts_workers, training
from tests.simulation.watching import Played, Watched


def only_finding(fault, cause, seconds=40, **how):
    """It must come within 30 s, keep its id, and promise what the cure gains."""
    job = Watched(training(fault, seconds=seconds), **how)
    assert job.ever_found() == {("bottleneck", (), cause)}
    assert job.seconds_with_finding()[0] <= 30
    assert len({(f.id, f.since) for report in job.reports for f in report.findings}) == 1
    (finding,) = job.last.findings
    assert finding.lost_fraction == pytest.approx(Played(training(seconds=10)).gain_over(job), abs=0.05)
    assert job.last.state == "degraded"
    return finding


@pytest.mark.parametrize(
    ("cause", "where", "remedy"),
    [
        ("data_loading", "train.py:31 in epoch", "Set the DataLoader's num_workers"),
        ("gc", "train.py:88 in log_step", "gc.freeze()"),
        ("checkpoint", "train.py:70 in save", "async_save"),
        ("compiling", "train.py:35 in forward", "TORCH_LOGS=recompiles"),
        ("cpu_starved", None, "CPU limit"),
        ("gil_contention", "train.py:20 in summarise", "a process of its own"),
    ],
)
def test_a_bottleneck_has_its_line_its_cost_and_its_remedy(cause, where, remedy):
    finding = only_finding(all_spend(cause, 0.026), cause)
    assert finding.where == where
    assert remedy in finding.remedy


@pytest.mark.parametrize("size", [4, 16])
def test_loaders_at_their_limit_are_a_bottleneck_though_some_ranks_never_wait_for_theirs(size):
    slow = faults.prefetches(lambda rank: 0.36 * rank.random.uniform(0.9, 1.1))
    assert "Raise the DataLoader's num_workers" in only_finding(slow, "data_loading", 50, size=size).remedy


def test_a_slow_loader_costs_only_what_the_other_ranks_workers_have_to_spare():
    def loading(slowest):
        return training(faults.prefetches(lambda rank: slowest if rank.rank == 1 else 0.3), seconds=40)

    job = Watched(loading(0.4))
    (finding,) = job.last.findings
    assert (finding.kind, finding.ranks) == ("straggler", (1,))
    assert finding.lost_fraction == pytest.approx(Played(loading(0.3)).gain_over(job), abs=0.05)


def test_stalls_at_the_start_of_each_epoch_ask_for_persistent_workers():
    assert "persistent_workers=True" in only_finding(starts_workers(1.5, 40), "data_loading", 50).remedy


def test_a_stall_that_is_rarer_than_the_window_costs_its_share_of_whole_cycles():
    job = Watched(training(all_spend("checkpoint", 20, every=80), step_seconds=1, seconds=450), size=2)
    costs = [finding.lost_fraction for report in job.reports for finding in report.findings]
    assert job.ever_found() == {("bottleneck", (), "checkpoint")}
    assert costs == pytest.approx([0.2] * len(costs), abs=0.03)


@pytest.mark.parametrize(
    "part",
    [
        starts_up(12),
        evaluates(20, every=200, loading_share=0.9),
        all_spend("checkpoint", 15, every=200),
        all_spend("data_loading", 0.008),
        all_spend("blocked", 0.1),
        all_spend("compute", 0.1),
    ],
    ids=["start-up", "one evaluation", "one checkpoint", "small", "sleeping", "computing"],
)
def test_these_are_no_bottleneck(part):
    job = Watched(training(part, seconds=55), size=2)
    assert not job.ever_found()
    assert job.last.state == "healthy"


def test_ranks_that_outnumber_the_machines_cores_are_not_told_to_raise_a_limit():
    assert not Watched(training(all_spend("cpu_starved", 0.09), seconds=30), cores=2).ever_found()


def test_a_job_is_not_healthy_while_a_bottleneck_is_being_confirmed():
    job = Watched(training(all_spend("data_loading", 0.07), seconds=25))
    assert {report.state for report in job.reports[26:]} == {"unknown", "degraded"}


def test_a_straggler_is_no_bottleneck_but_may_come_on_top_of_one():
    late = faults.spends("data_loading", 0.1, 1)
    assert Watched(training(late, seconds=30)).ever_found() == {("straggler", (1,), "data_loading")}
    findings = Watched(training(late, all_spend("data_loading", 0.05), seconds=40)).last.findings
    assert [(f.kind, f.lost_fraction) for f in findings] == [
        ("straggler", pytest.approx(0.4, abs=0.05)),
        ("bottleneck", pytest.approx(0.2, abs=0.05)),
    ]


def test_a_bottleneck_outlasts_an_evaluation_and_clears_once_it_is_cured():
    loading = all_spend("data_loading", lambda age: 0.04 * (age < 60))
    job = Watched(training(loading, evaluates(15, every=250), seconds=80), size=2)
    seconds = job.seconds_with_finding()
    assert 60 < seconds[-1] < 75
    assert len(seconds) == 2 * (seconds[-1] - seconds[0]) + 1
    assert job.last.state == "healthy"


def test_an_accepted_bottleneck_is_no_finding_and_no_slowdown():
    saving = all_spend("checkpoint", lambda age: 0.05 * (age > 10))
    job = Watched(training(saving, seconds=40), size=2, accept="checkpoint")
    assert not job.ever_found()
    assert job.last.state == "healthy"
