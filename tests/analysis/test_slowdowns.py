"""Steps that take longer than they did, in simulated jobs."""

import pytest

from benchmarks import step_runs
from collexport.protocol.events import Operation
from tests.simulation import faults
from tests.simulation.loops import all_spend, evaluates, training
from tests.simulation.ranks import steps
from tests.simulation.watching import Watched


def from_step(first, cause, seconds):
    return lambda rank, step: step >= first and all_spend(cause, seconds)(rank, step)


@pytest.mark.parametrize("cause", ["compute", "blocked"])
def test_a_sudden_slowdown_has_its_step_its_size_and_the_share_that_grew(cause):
    job = Watched(training(from_step(120, cause, 0.021), evaluates(1, every=50), seconds=50), size=2)
    assert job.ever_found() == {("slowdown", (), cause)}
    assert job.seconds_with_finding()[0] < 14 + 30
    (finding,) = job.last.findings
    assert finding.evidence["step"] == pytest.approx(120, abs=10)
    assert finding.lost_fraction == pytest.approx(0.17, abs=0.01)
    assert finding.summary.startswith("steps have become 21% slower since step 1")
    assert job.last.steps.best_seconds == pytest.approx(0.102, rel=0.01)


def test_a_creep_is_found_though_no_window_shows_much_of_it():
    job = Watched(training(all_spend("compute", lambda age: age / 2500), step_seconds=1, seconds=520), size=2)
    assert job.ever_found() == {("slowdown", (), "compute")}
    assert 250 < job.seconds_with_finding()[0] < 500


def test_a_slowdown_clears_when_the_steps_are_fast_again():
    job = Watched(training(all_spend("blocked", lambda age: 0.05 * (10 < age < 40)), seconds=55), size=2)
    assert 40 < job.seconds_with_finding()[-1] < 50
    assert job.last.state == "healthy"


@pytest.mark.parametrize("every", [2, 3, 7, 10, 12])
def test_long_steps_that_have_always_come_are_none(every):
    program = training(all_spend("blocked", 1, every), step_seconds=0.3, seconds=70)
    assert not Watched(program, size=2).ever_found()


def test_calls_that_divide_each_step_unevenly_are_none():
    @steps(70)
    def program(rank, step):
        for operation in [Operation.ALLGATHER] * 2 + [Operation.REDUCE_SCATTER] * 2:
            rank.work(0.45)
            yield from rank.collective(operation, nbytes=0)
        rank.work(0.3)

    assert not Watched(program, size=2).ever_found()


def test_long_steps_that_begin_to_come_often_are_one():
    stalls = faults.during(lambda age: age > 15, all_spend("blocked", 0.3, every=4))
    assert Watched(training(stalls, seconds=50), size=2).ever_found() == {("slowdown", (), "blocked")}


def test_a_short_spell_of_slow_steps_is_none():
    assert not Watched(
        training(all_spend("blocked", lambda age: 0.2 * (10 < age < 22)), seconds=45)
    ).ever_found()


@pytest.mark.parametrize("gathers", [False, True], ids=["seen in the model's input", "seen in the calls"])
@pytest.mark.parametrize("growth", [1.2, 2])
def test_longer_sequences_are_none(gathers, growth):
    program = training(length=lambda rank, step: growth if step > 120 else 1, gathers=gathers, seconds=50)
    assert not Watched(program, size=2).ever_found()


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (faults.sleeps(0.05, 1), ("straggler", (1,), "blocked")),
        (all_spend("data_loading", 0.05), ("bottleneck", (), "data_loading")),
    ],
)
def test_what_another_finding_explains_is_none(fault, found):
    assert Watched(training(faults.during(lambda age: age > 12, fault), seconds=40)).ever_found() == {found}


def test_a_small_straggler_does_not_explain_a_large_slowdown():
    job = Watched(training(faults.spends("compute", 0.02, 1), from_step(100, "compute", 0.1), seconds=40))
    assert [finding.kind for finding in job.last.findings] == ["slowdown", "straggler"]


@pytest.mark.parametrize("number", [*range(5), 876])
def test_a_healthy_loop_with_evaluation_checkpoints_and_varying_batches_has_no_finding(number):
    assert not step_runs.healthy(number).ever_found
