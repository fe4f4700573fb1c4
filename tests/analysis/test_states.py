"""Checks that a simulated job is `healthy` only with proof, and that it starts only once."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.invariants import violations
from tests.simulation import faults
from tests.simulation.faults import DOINGS, both, during, nothing, sleeps, spends
from tests.simulation.ranks import steps
from tests.simulation.shapes import SHAPES, ddp, pipelined
from tests.simulation.watching import Watched


def states(job):
    return {report.state for report in job.reports}


@st.composite
def any_fault(draw):
    cause, seconds = draw(st.sampled_from(["gc", *DOINGS])), draw(st.floats(0.01, 3))
    culprits, begin, length = draw(st.sets(st.integers(0, 3))), draw(st.floats(0, 20)), draw(st.floats(1, 40))
    kinds = [
        spends(cause, seconds, *culprits, every=draw(st.sampled_from([1, 3, 50]))),
        faults.stumbles(seconds, draw(st.floats(0, 0.3)), cause),
        faults.varies(seconds / 10),
    ]
    return during(lambda age: begin < age < begin + length, draw(st.sampled_from(kinds)))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    shape=st.sampled_from([*SHAPES, pipelined]),
    some_faults=st.lists(any_fault(), max_size=2),
    scale=st.sampled_from([5, 10, 50]),
    window=st.sampled_from([10, 60]),
    seed=st.integers(0, 1000),
)
def test_whatever_happens_a_job_that_loses_time_is_not_healthy_and_none_starts_twice(
    shape, some_faults, scale, window, seed
):
    job = Watched(shape(both(*some_faults), 45, scale=scale), window=window, seed=seed)
    assert list(violations(map(vars, job.reports), 0.05)) == []


def test_after_one_long_stall_the_job_is_unknown_until_that_has_left_the_window():
    job = Watched(ddp(lambda rank, step: sleeps(8 * (step == 20), 1)(rank, step), 90, scale=5))
    assert job.ever_found() == set()
    assert [job.reports[2 * second].state for second in (9, 25, 70, 89)] == [
        "healthy",
        "unknown",
        "unknown",
        "healthy",
    ]


@pytest.mark.parametrize("cause", ["compute", "blocked"])
def test_a_majority_that_may_just_have_more_work_is_neither_blamed_nor_healthy(cause):
    job = Watched(ddp(spends(cause, 0.3, 1, 2, 3), 30, scale=3))
    assert (job.ever_found(), states(job)) == (set(), {"starting", "unknown"})
    assert job.last.summary.startswith("rank 0 waits for ")
    assert job.densely_sampled == set()


def test_a_rank_whose_work_cannot_be_compared_with_any_other_still_shows_in_the_waits():
    @steps(30)
    def program(rank, step):
        rank.work(0.3)
        yield from rank.collective()
        if rank.rank == 0:
            rank.work(0.1)
            yield from rank.collective(ranks=[0])
        yield from rank.collective()

    assert "healthy" not in states(Watched(program))


def test_the_summary_names_the_ranks_that_do_not_report():
    job = Watched(ddp(nothing, 5), size=8, silent=[3, 4, 5])
    assert job.last.summary == "only 5 of 8 ranks report: nothing comes from ranks 3-5"
