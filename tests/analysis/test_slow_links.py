"""Checks the verdicts on simulated jobs whose links become slow."""

import itertools

import pytest

from tests.simulation.faults import during, nothing, sleeps, spends
from tests.simulation.ranks import steps
from tests.simulation.shapes import SHAPES, ddp, many_buckets, pipelined, tensor_and_data_parallel
from tests.simulation.watching import Played, Watched


def slow_link(rank, until=1e9, seconds=0.04):
    return lambda members, age: seconds if rank in members and 10 < age < until else 0.002


@pytest.mark.parametrize("shape", SHAPES[:4])
def test_a_slow_link_that_all_share_blames_nobody(shape):
    job = Watched(shape(nothing, 30), transfer=slow_link(2))
    assert job.ever_found() == {("slow_transfer", (), "unknown")}
    assert job.seconds_with_finding()[0] < 25
    slow, fixed = (Played(shape(nothing, 5), transfer=lambda *_, s=s: s) for s in (0.04, 0.002))
    assert job.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.04)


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


def test_a_slow_link_is_not_attributed_to_a_rank_that_lacks_the_gil():
    job = Watched(ddp(spends("gil_contention", 0.03, 1), 60), transfer=slow_link(2, seconds=0.1))
    assert [(f.kind, f.ranks) for f in job.last.findings] == [("slow_transfer", ()), ("straggler", (1,))]


def test_a_link_that_was_always_slow_for_all_is_no_finding():
    assert Watched(ddp(nothing), transfer=lambda members, age: 0.04).ever_found() == set()


def test_transfers_that_are_slow_beside_our_compiler_are_no_slow_link_and_not_healthy():
    job = Watched(ddp(nothing), transfer=slow_link(2), accept="slowdown", is_building=True)
    assert (job.ever_found(), job.last.state) == (set(), "unknown")


@pytest.mark.parametrize("before", [0, 0.1])
def test_transfers_that_begin_to_wait_for_cores_are_no_slow_link_and_not_healthy(before):
    load = {"starved": lambda age: 0.2 if age > 10 else before, "native_starved": lambda rank: 0.2}
    job = Watched(ddp(nothing), transfer=slow_link(2), accept="slowdown", **load)
    assert job.ever_found() == set()
    assert job.last.state == "unknown"
    assert "for want of cores" in job.last.summary


def test_transfers_that_get_worse_while_the_node_stays_busy_are_no_slow_link():
    job = Watched(
        ddp(nothing, 45),
        transfer=lambda members, age: 0.002 if age < 10 else 0.006 if age < 25 else 0.025,
        starved=lambda age: 0.1 if age < 10 else 0.3 if age < 25 else 0.24,
        native_starved=lambda rank: 0.3,
        accept="slowdown",
    )
    assert (job.ever_found(), job.last.state) == (set(), "unknown")


def test_a_little_more_load_on_a_very_busy_node_is_no_slow_link():
    load = {"starved": lambda age: 0.4, "native_starved": lambda rank: 0.4}
    assert Watched(ddp(nothing, 45), transfer=slow_link(2, seconds=0.011), **load).ever_found() == set()


def test_a_link_that_slows_on_a_node_that_was_always_busy_is_found():
    load = {"starved": lambda age: 0.15 if age > 10 else 0.2, "native_starved": lambda rank: 0.2}
    job = Watched(ddp(nothing, 80), transfer=slow_link(2), **load)
    assert job.ever_found() == {("slow_transfer", (), "unknown")}
    assert len({finding.id for report in job.reports for finding in report.findings}) == 1
    assert job.last.state == "degraded"


def test_small_transfers_that_slow_a_little_beside_a_large_one_are_in_the_cost():
    @steps(30)
    def program(rank, step):
        rank.work(0.1)
        for nbytes in (2**20, 2**10, 2**11, 2**12):
            yield from rank.collective(nbytes=nbytes)

    def transfer(since):
        turns = itertools.cycle([(0.01, 0.06), *[(0.03, 0.04)] * 3])
        return lambda members, age: next(turns)[age > since]

    fixed, slow = (Played(program, transfer=transfer(since)) for since in (1e9, 0))
    job = Watched(program, transfer=transfer(since=10))
    assert job.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.02)


def test_the_long_collectives_of_those_who_wait_are_not_a_slow_link():
    job = Watched(many_buckets(during(lambda seconds: seconds > 10, sleeps(0.1, 1))))
    assert job.ever_found() == {("straggler", (1,), "blocked")}


def across_two_nodes(nbytes=2**24):
    """Each node has two ranks. Equal local ranks form a group, and so do the ranks of a node."""

    @steps(30)
    def program(rank, step):
        rank.work(0.1)
        yield from rank.collective(ranks=range(rank.rank % 2, rank.size, 2), nbytes=nbytes)
        yield from rank.collective(ranks=[rank.rank & ~1, rank.rank | 1], nbytes=nbytes)

    return program


def seconds_of(slow_members, slow=0.04):
    return lambda members, age: slow if set(members) == slow_members else 0.02


def test_a_link_that_was_always_at_half_speed_is_found_against_a_like_group():
    job = Watched(across_two_nodes(), transfer=seconds_of({1, 3}))
    assert job.ever_found() == {("slow_transfer", (1, 3), "unknown")}
    slow, fixed = (Played(across_two_nodes(), transfer=seconds_of({1, 3}, s)) for s in (0.04, 0.02))
    assert job.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.04)
    assert "In like groups it takes 0.02" in job.last.findings[0].evidence["details"][0]


@pytest.mark.parametrize(
    ("nbytes", "transfer"),
    [
        (2**24, seconds_of({0, 1})),
        (2**24, lambda members, age: 0.04 if max(members) - min(members) > 1 else 0.002),
        (2**12, seconds_of({1, 3})),
        (2**24, seconds_of({1, 3}, slow=0.028)),
    ],
    ids=["within a node", "between nodes against within", "small", "a little slower"],
)
def test_groups_that_may_differ_by_design_are_not_compared(nbytes, transfer):
    assert Watched(across_two_nodes(nbytes), transfer=transfer).ever_found() == set()
