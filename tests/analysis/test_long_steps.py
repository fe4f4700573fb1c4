"""Checks simulated jobs whose steps take seconds, where evidence must be counted in steps."""

import pytest

from collexport.protocol.events import Operation
from collexport.report import moment_of
from tests.simulation.faults import during, nothing, sleeps, spends
from tests.simulation.ranks import steps
from tests.simulation.shapes import SHAPES, ddp, tensor_and_data_parallel
from tests.simulation.watching import Watched


def after_set_up(program):
    def with_barrier(rank):
        yield from rank.collective(Operation.BARRIER, nbytes=0)
        yield from program(rank)

    return with_barrier


def loads_first(shape, seconds, step_seconds, count):
    """Most shapes plant a fault late in a step. Here it also comes before the first, as a loader's does."""
    fault = spends("data_loading", seconds, 3)

    loop = shape(fault, count * step_seconds, scale=10 * (step_seconds - seconds))

    def program(rank):
        if shape is not tensor_and_data_parallel:
            fault(rank, 0)
        yield from loop(rank)

    return after_set_up(program)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("step_seconds", [1, 3, 10, 60])
def test_a_steady_fifth_is_named_by_the_fourth_step(shape, step_seconds):
    job = Watched(loads_first(shape, step_seconds / 5, step_seconds, 6))
    assert {found[:2] for found in job.ever_found()} == {("straggler", (3,))}
    assert job.seconds_with_finding()[0] <= 4 * job.seconds / job.steps + job.batch_seconds
    assert "healthy" not in {report.state for report in job.reports}
    (finding,) = job.last.findings
    assert (finding.cause, finding.lost_fraction) == ("data_loading", pytest.approx(0.2, abs=0.03))


@pytest.mark.parametrize("step_seconds", [3, 60])
def test_a_job_with_long_steps_becomes_healthy_and_stays_so(step_seconds):
    job = Watched(after_set_up(ddp(nothing, 8 * step_seconds, scale=10 * step_seconds)))
    states = [report.state for report in job.reports]
    assert set(states[2 * 5 * step_seconds :]) == {"healthy"}


def test_a_rank_that_generates_for_all_in_each_step_is_one_standing_straggler():
    @steps(70)
    def program(rank, step):
        yield from rank.collective(Operation.ALLGATHER)
        sleeps(4, 0)(rank, step)
        yield from rank.collective(Operation.BROADCAST)
        yield from rank.ddp_backward(3)

    job = Watched(program)
    assert len({f.id for report in job.reports for f in report.findings}) == 1
    assert job.seconds_with_finding()[0] <= 3 * 7.2 + 1
    (finding,) = job.last.findings
    assert (finding.ranks, finding.lost_fraction) == ((0,), pytest.approx(0.57, abs=0.02))


def test_a_finding_is_dated_from_its_first_delay_and_not_from_its_detection():
    job = Watched(ddp(during(lambda age: age > 30, spends("blocked", 0.2, 1)), 50, scale=5))
    age = moment_of(job.last.findings[0].since) - moment_of(job.reports[0].generated_at)
    assert age.total_seconds() == pytest.approx(30.5, abs=1.5)


def test_a_straggler_is_named_soon_although_only_the_first_backward_pass_makes_calls():
    @steps(20)
    def program(rank, step):
        if step == 0:
            yield from rank.ddp_backward(0.1)
        rank.work(0.1)
        sleeps(0.1, 1)(rank, step)
        yield from rank.collective()
        rank.step_optimizer()

    assert Watched(program).ever_found() >= {("straggler", (1,), "blocked")}
