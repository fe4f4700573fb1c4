"""Checks which ranks are named as stragglers in simulated jobs, and when none is."""

import gc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collexport.analysis.stragglers.graph.matching import RankCall
from collexport.protocol.events import BLOCKING, START, UNTIMED, Operation
from tests.simulation.faults import collects, nothing, sleeps
from tests.simulation.ranks import steps
from tests.simulation.shapes import SHAPES, ddp, fsdp, many_buckets
from tests.simulation.watching import Played, Watched


def pipeline(fault, seconds=40):
    @steps(seconds)
    def program(rank, step):
        fault(rank, step)
        for direction in (1, -1):
            if 0 <= rank.rank - direction < rank.size:
                yield from rank.recv(rank.rank - direction)
            rank.work(0.01 * (1 + (rank.rank == 0)))
            if 0 <= rank.rank + direction < rank.size:
                yield from rank.send(rank.rank + direction)

    return program


every_shape = pytest.mark.parametrize("shape", SHAPES)


@every_shape
def test_the_rank_that_collects_is_named_and_nobody_else(shape):
    job = Watched(shape(collects()))
    assert job.ever_found() == {("straggler", (2,), "gc")}
    assert job.seconds_with_finding()[0] < 10
    (finding,) = job.last.findings
    assert (finding.nodes, finding.where) == (("node-1",), "train.py:88 in log_step")
    assert finding.evidence["generation"] == 2
    assert finding.evidence["mean_pause_seconds"] == pytest.approx(0.25, rel=0.03)
    assert len({(f.id, f.since) for report in job.reports for f in report.findings}) == 1


@every_shape
@pytest.mark.parametrize(
    "fault", [collects(), sleeps(0.008, 1), sleeps(0.1, 1)], ids=["gc", "slight", "slow"]
)
def test_the_cost_is_what_the_job_gains_without_the_fault(shape, fault):
    slow, healthy = Watched(shape(fault), noise=0), Played(shape(nothing), noise=0)
    assert slow.last.findings[0].lost_fraction == pytest.approx(healthy.gain_over(slow), abs=0.02)


@every_shape
def test_a_healthy_job_has_no_finding(shape):
    job = Watched(shape(nothing, seconds=90), noise=0.08)
    assert job.ever_found() == set()
    assert (job.reports[0].state, job.last.state) == ("starting", "healthy")


@every_shape
def test_ranks_that_pause_on_different_steps_rotate(shape):
    job = Watched(shape(lambda rank, step: step % 12 == 3 * rank.rank and rank.collect(0.2)))
    assert job.ever_found() == {("rotating", (), "gc")}


@every_shape
def test_ranks_that_all_collect_on_the_same_step_are_a_bottleneck_and_no_stragglers(shape):
    job = Watched(shape(lambda rank, step: step % 5 == 0 and rank.collect(rank.random.uniform(0.2, 0.35))))
    assert job.ever_found() == {("bottleneck", (), "gc")}


@every_shape
def test_a_pause_while_waiting_is_not_blamed(shape):
    def fault(rank, step):
        sleeps(0.3, 3)(rank, step)
        collects(culprit=0, seconds=0.2, every=1)(rank, step)

    assert Watched(shape(fault)).ever_found() == {("straggler", (3,), "blocked")}


def test_a_pause_that_sometimes_just_outlasts_the_slow_rank_is_not_blamed():
    def fault(rank, step):
        sleeps(0.3, 3)(rank, step)
        collects(culprit=0, seconds=0.32 if step % 5 == 0 else 0.2, every=1)(rank, step)

    assert Watched(ddp(fault)).ever_found() == {("straggler", (3,), "blocked")}


def test_a_pause_between_issuing_and_waiting_is_not_blamed():
    @steps(30)
    def program(rank, step):
        rank.work(0.3 if rank.rank == 1 else 0.05)
        handle = rank.issue()
        collects(culprit=0, seconds=0.2, every=1)(rank, step)
        yield from rank.wait(handle)

    assert Watched(program).ever_found() == {("straggler", (1,), "compute")}


def test_small_pauses_on_a_slow_rank_are_not_the_cause():
    def fault(rank, step):
        sleeps(0.1, 2)(rank, step)
        collects(seconds=0.03, every=1)(rank, step)

    assert Watched(ddp(fault)).ever_found() == {("straggler", (2,), "blocked")}


def test_two_stragglers_are_both_named_with_the_worse_first():
    def fault(rank, step):
        collects(culprit=1, seconds=0.3, every=4)(rank, step)
        sleeps(0.1 * (step % 4 == 2), 3)(rank, step)

    assert [(f.ranks, f.cause) for f in Watched(ddp(fault)).last.findings] == [
        ((1,), "gc"),
        ((3,), "blocked"),
    ]


def test_two_equally_slow_ranks_are_named_together():
    assert {ranks for _, ranks, _ in Watched(ddp(sleeps(0.1, 0, 3))).ever_found()} == {(0, 3)}


def test_a_visible_wait_does_not_hide_those_of_ddp():
    @steps(30)
    def program(rank, step):
        yield from rank.wait(rank.issue(nbytes=4))
        collects()(rank, step)
        yield from rank.ddp_backward(0.1, buckets=3)

    assert Watched(program).ever_found() == {("straggler", (2,), "gc")}


def test_losses_that_are_small_on_each_of_several_ranks_add_up():
    job = Watched(
        ddp(
            lambda rank, step: (
                step % 128 == 4 * rank.rank < 4 * 32 and not rank.rank % 4 and rank.collect(0.5)
            ),
            90,
        ),
        size=32,
    )
    assert [(f.kind, f.cause) for f in job.last.findings] == [("rotating", "gc")]


@pytest.mark.parametrize("seconds", [{0: 0.6, 1: 0.2}, {0: 0.4, 1: 0.4, 2: 0}])
def test_no_large_loss_falls_between_straggler_and_rotating(seconds):
    def fault(rank, step):
        if step % 10 == 3 * rank.rank and seconds[rank.rank]:
            rank.collect(seconds[rank.rank])

    assert Watched(ddp(fault), size=len(seconds)).last.findings


@pytest.mark.parametrize(("seconds", "every"), [(4, 210), (6, 300)])
def test_long_and_rare_pauses_give_one_steady_finding(seconds, every):
    job = Watched(ddp(collects(seconds=seconds, every=every), seconds=250))
    assert len({f.id for report in job.reports for f in report.findings}) == len(job.last.findings) == 1


def test_a_rare_large_collective_is_not_taken_for_the_step():
    @steps(200)
    def program(rank, step):
        yield from rank.ddp_backward(0.5)
        if step % 80 == 0:
            yield from rank.collective(Operation.ALLGATHER, nbytes=10**6)

    assert {report.window_seconds for report in Watched(program).reports} == {60}


def uneven(rank, step):
    rank.work(rank.random.uniform(0, 0.1))


def test_uneven_work_rotates_and_is_not_put_down_to_gc():
    assert Watched(ddp(uneven)).ever_found() == {("rotating", (), "compute")}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("size", [4, 16])
def test_where_pauses_fall_at_random_no_rank_is_blamed_by_chance(size, seed):
    job = Watched(
        ddp(lambda rank, step: rank.random.random() < 0.5 / size and rank.collect(0.3)), size, seed=seed
    )
    assert job.ever_found() == {("rotating", (), "gc")}


def test_the_jitter_of_ranks_that_share_cores_is_no_finding():
    assert Watched(ddp(uneven), starved=0.4).ever_found() == set()


@every_shape
@pytest.mark.parametrize(("what", "when"), [("work", (0, 1, 100)), ("collect", (0, 100))])
def test_a_slow_start_and_one_checkpoint_are_no_finding(shape, what, when):
    def fault(rank, step):
        if rank.rank == 0 and step in when:
            getattr(rank, what)(4.0)

    assert Watched(shape(fault)).ever_found() == set()


def test_a_checkpoint_of_many_collectives_is_one_delay():
    @steps(50)
    def program(rank, step):
        yield from rank.ddp_backward(0.1)
        for _ in range(8 * (step == 100)):
            rank.work(2.0 * (rank.rank == 0))
            yield from rank.collective(Operation.BARRIER, nbytes=0)

    assert Watched(program).ever_found() == set()


@pytest.mark.parametrize("window", [4, 10, 60])
def test_the_finding_clears_within_one_window_and_stays_away(window):
    job = Watched(ddp(collects(seconds=0.5, every=1, until=30), seconds=110), window=window)
    active = job.seconds_with_finding()
    assert 30 <= active[-1] < 30 + window
    assert len(active) == 1 + 2 * (active[-1] - active[0])
    assert job.last.state == "healthy"


def test_the_window_grows_to_hold_five_steps():
    @steps(400)
    def program(rank, step):
        collects(seconds=10, every=1)(rank, step)
        yield from rank.ddp_backward(20)

    job = Watched(program)
    assert job.last.window_seconds == pytest.approx(150, rel=0.05)
    assert job.ever_found() == {("straggler", (2,), "gc")}
    assert len({f.id for report in job.reports for f in report.findings}) == 1


def test_a_pipeline_with_bubbles_has_no_finding():
    assert Watched(pipeline(nothing)).ever_found() == set()


def test_a_pipeline_stage_that_collects_is_named():
    assert Watched(pipeline(collects())).ever_found() == {("straggler", (2,), "gc")}


def test_a_straggler_is_found_among_groups_that_never_meet():
    @steps(40)
    def program(rank, step):
        collects()(rank, step)
        rank.work(0.05 if rank.rank < 2 else 0.1)
        yield from rank.collective(ranks=[rank.rank & ~1, rank.rank | 1])

    assert Watched(program).ever_found() == {("straggler", (2,), "gc")}


def test_a_job_of_one_rank_has_no_straggler():
    assert Watched(ddp(nothing), size=1).last.state == "healthy"
    assert Watched(ddp(collects(culprit=0)), size=1).ever_found() == {("bottleneck", (), "gc")}


def test_with_a_rank_that_does_not_report_nobody_is_blamed_and_the_job_is_not_healthy():
    def fault(rank, step):
        sleeps(0.3, 3)(rank, step)
        collects(culprit=0, seconds=0.2, every=1)(rank, step)

    job = Watched(ddp(fault), silent=[3])
    assert job.ever_found() == set()
    assert (job.last.state, job.last.summary) == (
        "unknown",
        "only 3 of 4 ranks report: nothing comes from rank 3",
    )


def test_a_job_that_has_stopped_moving_is_not_healthy():
    assert Watched(ddp(nothing, seconds=10), idle_seconds=15).last.state == "unknown"


def test_a_job_with_dropped_events_is_not_healthy():
    job = Watched(ddp(nothing), keep=lambda rank, event: rank != 1 or event.call % 50)
    assert job.last.state == "unknown"
    assert "COLLEXPORT_QUEUE_SIZE" in job.last.summary


def test_ranks_that_count_from_different_points_blame_nobody():
    shared = ddp(nothing)

    def program(rank):
        yield from shared(rank)
        if rank.rank == 1:
            rank.events = [event._replace(sequence=event.sequence + 1) for event in rank.events]

    job = Watched(program)
    assert job.ever_found() == set()
    assert job.last.state != "healthy"


def on_a_gpu(fault):
    @steps(40)
    def program(rank, step):
        """The host runs ahead of its collectives until it reads the loss."""
        rank.flags, handles = UNTIMED, []
        fault(rank, step)
        for _ in range(10):
            rank.work(0.005)
            handles.append(rank.issue(flags=BLOCKING))
        rank.work(0.05)
        yield from rank.wait(handles[-1], in_sight=False)

    return program


def test_a_host_that_only_trails_its_peers_on_a_gpu_is_neither_blamed_nor_called_healthy():
    job = Watched(on_a_gpu(sleeps(0.004, 1)))
    assert job.ever_found() == set()
    assert job.last.state == "unknown"


def test_a_pause_that_queued_work_may_have_hidden_blames_nobody():
    job = Watched(on_a_gpu(collects()))
    assert (job.ever_found(), job.last.state) == (set(), "unknown")


def test_the_late_collective_carries_the_pause():
    late = [c for c in Watched(many_buckets(collects())).collectives if c.delay_ns > 100_000_000]
    assert len(late) > 30
    for collective in late:
        (pause,) = collective.pauses
        assert (collective.late_rank, collective.sequence % 6) == (2, 0)
        assert pause.end_ns <= collective.calls[2].start_ns


def test_memory_is_flat():
    def calls_alive(seconds):
        job = Watched(fsdp(collects(), seconds))
        job.collectives.clear()
        gc.collect()
        return sum(isinstance(thing, RankCall) for thing in gc.get_objects())

    assert 0 < calls_alive(120) < 1.2 * calls_alive(30)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    shape=st.sampled_from(SHAPES),
    size=st.sampled_from([2, 4, 8]),
    seed=st.integers(0, 1000),
    gap=st.tuples(st.integers(0, 7), st.integers(3, 40), st.booleans()),
)
def test_whatever_is_dropped_no_healthy_rank_is_blamed(shape, size, seed, gap):
    dropping_rank, period, starts_only = gap

    def keep(rank, event):
        return (
            rank != dropping_rank % size
            or bool(event.call % period)
            or (starts_only and event.phase != START)
        )

    job = Watched(shape(collects(seed % size), seconds=20), size=size, seed=seed, noise=0.05, keep=keep)
    assert {ranks for _, ranks, _ in job.ever_found()} <= {(seed % size,)}
    assert job.last.state != "healthy"
