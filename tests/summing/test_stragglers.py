"""The verdicts on slow jobs whose agents send sums."""

import functools

import pytest

from collexport.hub.summing import controller, fetcher, selection
from collexport.protocol.events import SECOND_NS
from tests.simulation import faults, shapes
from tests.simulation.ranks import steps
from tests.simulation.served import Served
from tests.simulation.watching import Played, Watched

PIPELINED = functools.partial(shapes.pipelined, stages=2, microbatches=4)


def downsampled(shape, fault, size=64, seconds=26, allowed_share=0.7, **how):
    watched = Served(shape(fault, seconds, scale=5), size, allowed_share=allowed_share, **how)
    (note,) = watched.last.notes
    assert "ranks and whichever hold those up" in note
    return watched


def true_cost(shape, fault, size=64):
    slow, healthy = (Played(shape(f, 8, scale=5), size) for f in (fault, faults.nothing))
    return healthy.gain_over(slow)


@pytest.mark.parametrize(
    "shape", [shapes.many_buckets, shapes.prefetching, shapes.tensor_and_data_parallel, PIPELINED]
)
def test_a_rank_that_is_not_followed_is_found_with_its_cause_and_cost(shape):
    fault = faults.spends("data_loading", 0.2, 37)
    watched = downsampled(shape, fault)
    (finding,) = watched.last.findings
    assert (finding.kind, finding.ranks, finding.cause) == ("straggler", (37,), "data_loading")
    assert {ranks for _, ranks, _ in watched.ever_found()} == {(37,)}
    assert finding.lost_fraction == pytest.approx(true_cost(shape, fault), abs=0.05)


@pytest.mark.parametrize("shape", [shapes.ddp, shapes.prefetching, PIPELINED])
def test_a_sound_job_is_healthy(shape):
    watched = downsampled(shape, faults.nothing, noise=0.05)
    assert not watched.ever_found()
    assert watched.last.state == "healthy"


def test_all_of_several_equally_slow_ranks_are_named():
    watched = downsampled(shapes.prefetching, faults.spends("compute", 0.2, *range(41, 47)))
    assert [finding.ranks for finding in watched.last.findings] == [tuple(range(41, 47))]


def test_ranks_that_still_send_buckets_when_the_others_have_sent_all_are_found():
    fault = faults.during(lambda age: age > 4, faults.spends("compute", 0.25, *range(40, 48)))
    watched = Served(shapes.many_buckets(fault, 30, scale=6.3), 64, allowed_share=0.5)
    assert watched.ever_found() == {("straggler", tuple(range(40, 48)), "compute")}


def test_a_slow_stage_is_named_whole_and_with_its_cost():
    fault = faults.slows(1.8, *range(32, 64))
    (finding,) = downsampled(PIPELINED, fault).last.findings
    assert finding.ranks == tuple(range(32, 64))
    assert finding.lost_fraction == pytest.approx(true_cost(PIPELINED, fault), abs=0.05)


def test_a_stall_that_outlasts_the_stored_events_is_charged():
    watched = downsampled(
        shapes.fsdp, faults.spends("checkpoint", 12, 37, every=30), seconds=42, allowed_share=1
    )
    assert watched.snapshot.caused_delay_ns[37, "unknown"] == pytest.approx(2 * 12e9, rel=0.05)


def test_pauses_on_ever_other_ranks_are_no_slow_transfer():
    watched = downsampled(shapes.ddp, lambda rank, step: step * 11 % 64 == rank.rank and rank.collect(0.2))
    assert watched.ever_found() == {("rotating", (), "gc")}


def test_a_slow_link_is_seen_although_the_path_keeps_changing_ranks():
    watched = downsampled(
        shapes.ddp, faults.nothing, seconds=45, transfer=lambda members, age: 0.2 if age > 28 else 0.002
    )
    assert watched.ever_found() == {("slow_transfer", (), "unknown")}


def test_skipped_time_does_not_pass_for_time_without_losses():
    fault = faults.collects(2, seconds=0.06, every=2)
    watched = Served(shapes.fsdp(fault, 80), 4, allowed_share=0.25)
    (finding,) = watched.last.findings
    assert (finding.ranks, finding.cause) == ((2,), "gc")
    slow, healthy = (Played(shapes.fsdp(f, 20)) for f in (fault, faults.nothing))
    assert finding.lost_fraction == pytest.approx(healthy.gain_over(slow), abs=0.03)
    assert finding.evidence["observed_seconds"] < 30
    assert "takes slices that make up 2" in watched.last.notes[0]


def test_a_job_that_has_calmed_down_is_analysed_whole_again(monkeypatch):
    monkeypatch.setattr(controller, "CALM_NS", 5 * SECOND_NS)

    def program(rank):
        for _ in range(3000):
            rank.work(0.001)
            yield from rank.collective()
        for _ in range(300):
            rank.work(0.1)
            if rank.rank == 1:
                rank.collect(0.1)
            yield from rank.collective()

    watched = Served(program, 4, allowed_share=1)
    assert (watched.job.summing.has_begun, watched.job.summing.is_on, watched.last.notes) == (True, False, ())
    assert [finding.ranks for finding in watched.last.findings] == [(1,)]
    assert watched.last.lost_fraction == pytest.approx(Watched(program).last.lost_fraction, abs=0.03)
    assert {info.collectives for info in watched.last.ranks} == {3300}


def in_pairs(fault, seconds):
    @steps(seconds)
    def program(rank, step):
        fault(rank, step)
        rank.work(0.4)
        yield from rank.collective(ranks=[rank.rank & ~1, rank.rank | 1])

    return program


@pytest.mark.usefixtures("few_tracked")
def test_a_rank_that_no_followed_rank_meets_is_found_from_the_sums():
    watched = Served(in_pairs(faults.spends("data_loading", 0.2, 21), 40), 48, seconds=38)
    assert {ranks for _, ranks, _ in watched.ever_found()} == {(21,)}
    assert [finding.cause for finding in watched.last.findings] == ["data_loading"]


@pytest.mark.usefixtures("few_tracked")
@pytest.mark.parametrize("has_world", [False, True], ids=["in pairs", "with a collective of all"])
def test_a_link_that_no_followed_rank_uses_is_found_from_the_sums(has_world):
    @steps(45)
    def program(rank, step):
        rank.work(0.4)
        yield from rank.collective(ranks=[rank.rank & ~1, rank.rank | 1])
        rank.work(0.1)
        yield from rank.collective() if has_world else ()

    def transfer(members, age):
        return 0.25 if age > 14 and tuple(members) == (20, 21) else 0.01

    watched = Served(program, 48, seconds=43, transfer=transfer)
    assert watched.ever_found() == {("slow_transfer", (20, 21), "unknown")}


@pytest.mark.usefixtures("few_tracked")
def test_a_stage_is_named_whole_although_most_of_its_ranks_were_never_tracked():
    watched = Served(PIPELINED(faults.slows(1.8, *range(32, 64)), 20, scale=5), 64)
    (finding,) = watched.last.findings
    assert (finding.ranks, finding.nodes[-1]) == (tuple(range(32, 64)), "node-7")
    assert len(watched.job.ranks) < 32


@pytest.mark.usefixtures("few_tracked")
def test_time_that_is_lost_to_ranks_that_are_not_fetched_is_not_healthy(monkeypatch):
    monkeypatch.setattr(fetcher, "MAX_ROUNDS", 1)
    monkeypatch.setattr(selection, "MIN_GAP", 1)
    watched = Served(shapes.ddp(faults.spends("compute", 0.2, 21), 12, scale=5), 48)
    assert (watched.last.state, watched.ever_found()) == ("unknown", set())
    assert watched.last.lost_fraction == pytest.approx(0.2 / 0.7, abs=0.05)


@pytest.mark.usefixtures("few_tracked")
def test_the_hub_lets_go_of_the_ranks_that_it_has_fetched_once():
    def collects_once_each(rank, step):
        return step == rank.rank < 20 and rank.collect(0.3)

    tracked = []
    watched = Served(
        shapes.ddp(collects_once_each, 32, scale=5),
        48,
        on_tick=lambda job: tracked.append(len(job.job.ranks)),
    )
    assert (
        sum(ns for (_, cause), ns in watched.snapshot.caused_delay_ns.items() if cause == "gc") > 16 * 0.3e9
    )
    assert tracked[-1] < max(tracked) - 5
