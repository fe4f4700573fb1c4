"""Checks the verdicts on simulated pipelines, and on jobs with implicit waits."""

import pytest

from tests.simulation.faults import collects, nothing, sleeps, slows, spends
from tests.simulation.ranks import steps
from tests.simulation.shapes import pipelined
from tests.simulation.watching import Played, Watched


@pytest.mark.parametrize(("size", "tensor"), [(4, 1), (8, 1), (16, 2)])
@pytest.mark.parametrize(("microbatches", "scale"), [(1, 2), (4, 5), (16, 60)])
def test_bubbles_are_no_finding(size, tensor, microbatches, scale):
    job = Watched(
        pipelined(nothing, 60, scale, tensor=tensor, microbatches=microbatches), size=size, noise=0.05
    )
    assert (job.ever_found(), job.last.state) == (set(), "healthy")


@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize("slow", range(4))
def test_a_heavy_stage_is_named_with_what_lightening_and_rebalancing_gain(size, slow):
    job = Watched(pipelined(nothing, scale=5, load=lambda stage: 1 + (stage == slow)), size=size)
    width = size // 4
    assert job.ever_found() == {("straggler", tuple(range(slow * width, (slow + 1) * width)), "compute")}
    balanced = Played(pipelined(nothing, 10, scale=5, load=lambda stage: 1.25), size=size)
    light = Played(pipelined(nothing, 10, scale=5), size=size)
    (finding,) = job.last.findings
    assert finding.lost_fraction == pytest.approx(light.gain_over(job), abs=0.04)
    assert finding.evidence["rebalancing_gain"] == pytest.approx(balanced.gain_over(job), abs=0.04)
    assert "Move layers" in finding.remedy


def test_a_ring_of_equals_is_no_pipeline():
    @steps(30)
    def program(rank, step):
        rank.work(0.1 if rank.rank == 2 else 0.05)
        exchanges = [rank.send((rank.rank + 1) % 4), rank.recv((rank.rank - 1) % 4)]
        for exchange in exchanges[:: -1 if rank.rank % 2 else 1]:
            yield from exchange

    (finding,) = Watched(program).last.findings
    assert (finding.ranks, finding.cause) == ((2,), "compute")
    assert "Move layers" not in finding.remedy


def test_one_slow_replica_is_named_without_the_rest_of_its_stage():
    assert Watched(pipelined(sleeps(0.2, 1), scale=5), size=8).ever_found() == {
        ("straggler", (1,), "blocked")
    }


@pytest.mark.parametrize("dropping_rank", [2, 3])
def test_dropped_events_neither_hide_a_slow_stage_nor_make_one_of_a_slow_replica(dropping_rank):
    def watch(fault):
        program = pipelined(fault, 30, scale=7, microbatches=4)
        return Watched(
            program, size=8, keep=lambda rank, event: rank != dropping_rank or event.call % 60 < 55
        )

    stage = watch(slows(2, 2, 3))
    assert stage.ever_found() == {("straggler", (2, 3), "blocked")}
    fixed = Played(pipelined(nothing, 30, scale=7, microbatches=4), size=8)
    assert stage.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(stage), abs=0.05)
    assert watch(slows(2, 2)).ever_found() == {("straggler", (2,), "blocked")}


def test_a_light_stage_does_not_get_one_of_the_others_blamed():
    job = Watched(pipelined(nothing, scale=5, load=lambda stage: 0.2 if stage == 0 else 1))
    assert job.ever_found() == set()


def test_a_stall_that_a_bubble_hides_is_no_finding():
    assert Watched(pipelined(sleeps(0.04, 3), scale=5)).ever_found() == set()


@pytest.mark.parametrize("fault", [spends("blocked", 0.6, 0, every=4), collects(2, 0.7, every=4)])
def test_a_stage_without_replicas_that_stalls_now_and_then(fault):
    slow, fixed = Watched(pipelined(fault, scale=5)), Played(pipelined(nothing, 10, scale=5))
    (finding,) = slow.last.findings
    assert len(slow.ever_found()) == 1
    assert finding.lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.04)


def test_a_whole_stage_that_collects_in_step_is_named():
    job = Watched(pipelined(spends("gc", 0.5, 2, 3, every=3), scale=5), size=8)
    assert job.ever_found() == {("straggler", (2, 3), "gc")}


def test_a_wait_that_we_do_not_see_is_attributed_to_the_rank_that_it_was_for():
    def program(fault):
        @steps(30)
        def step(rank, number):
            fault(rank, number)
            rank.work(0.05)
            yield from rank.collective(ranks=[rank.rank & ~1, rank.rank | 1])
            yield from rank.unseen_collective(range(4))
            rank.work(0.05)
            yield from rank.collective()

        return step

    slow = Watched(program(sleeps(0.1, 2)))
    assert slow.ever_found() == {("straggler", (2,), "blocked")}
    assert slow.last.findings[0].lost_fraction == pytest.approx(0.5, abs=0.03)


def test_replicas_that_agree_do_not_make_a_job_healthy_before_its_stages_are_compared():
    job = Watched(pipelined(slows(3, 2, 3), 20, scale=2, microbatches=4), size=8)
    assert [finding.ranks for finding in job.last.findings] == [(2, 3)]
    assert "healthy" not in [report.state for report in job.reports]


def test_a_job_is_not_healthy_while_it_is_open_why_a_stage_is_slow():
    """Spreading so small an excess would gain too little for a finding, but removing it would not."""
    program = pipelined(slows(1.11, 1), 30, scale=5, stages=2, microbatches=8)
    job = Watched(program, size=2, is_watched=lambda rank: False)
    assert (job.ever_found(), job.last.state) == (set(), "unknown")
