"""Links that become slow, on simulated timelines."""

import pytest

from collexport.events import SECOND_NS
from tests.simulation.faults import during, nothing, sleeps, spends
from tests.simulation.shapes import SHAPES, ddp, many_buckets, pipelined, tensor_and_data_parallel
from tests.simulation.watching import Watched


def slow_link(rank, until=1e9, seconds=0.04):
    return lambda members, age: seconds if rank in members and 10 < age < until else 0.002


@pytest.mark.parametrize("shape", SHAPES[:4])
def test_a_slow_link_that_all_share_accuses_nobody(shape):
    job = Watched(shape(nothing, 30), transfer=slow_link(2))
    assert job.ever_found() == {("slow_transfer", (), "unknown")}
    assert job.seconds_with_finding()[0] < 25
    slow, cured = (Watched(shape(nothing, 5), transfer=lambda *_, s=s: s) for s in (0.04, 0.002))
    assert job.last.findings[0].lost_fraction == pytest.approx(cured.gain_over(slow), abs=0.04)


@pytest.mark.parametrize("shape", [tensor_and_data_parallel, pipelined])
def test_the_rank_that_is_in_all_slow_transfers_is_named(shape):
    job = Watched(shape(nothing, 35, scale=3), transfer=slow_link(2))
    assert job.ever_found() == {("slow_transfer", (2,), "unknown")}


def test_the_finding_clears_when_the_link_recovers():
    job = Watched(ddp(nothing, 70), transfer=slow_link(2, until=25))
    assert job.ever_found()
    assert job.last.state == "healthy"


def test_a_steady_link_that_slows_by_less_than_half_is_found():
    job = Watched(ddp(nothing), transfer=lambda members, age: 0.1 if age < 15 else 0.17)
    assert job.ever_found() == {("slow_transfer", (), "unknown")}


def test_a_slow_link_is_not_billed_to_a_rank_that_lacks_the_gil():
    job = Watched(ddp(spends("gil_contention", 0.03, 1), 60), transfer=slow_link(2, seconds=0.1))
    assert [(f.kind, f.ranks) for f in job.last.findings] == [("slow_transfer", ()), ("straggler", (1,))]


def test_a_link_that_was_always_slow_is_no_finding():
    assert Watched(ddp(nothing), transfer=lambda members, age: 0.04).ever_found() == set()


def test_transfers_that_wait_for_cores_are_not_a_slow_link():
    assert (
        Watched(ddp(nothing), transfer=slow_link(2), native_run_queue_ns=SECOND_NS // 10).ever_found()
        == set()
    )


def test_the_long_collectives_of_those_who_wait_are_not_a_slow_link():
    job = Watched(many_buckets(during(lambda seconds: seconds > 10, sleeps(0.1, 1))))
    assert job.ever_found() == {("straggler", (1,), "blocked")}
