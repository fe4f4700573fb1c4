"""Checks simulated jobs in which many ranks are slow, so that curing one would gain nothing."""

import random

import pytest

from benchmarks import simulated_runs
from tests.simulation.faults import both, during, nothing, prefetches, sleeps, spends, stumbles, varies
from tests.simulation.shapes import ddp, fsdp, pipelined
from tests.simulation.watching import Played, Watched


def named(job):
    return {ranks for _, ranks, _ in job.ever_found() if ranks}


def check(program_of, fault, ranks, cause, size=4, seed=0):
    job, cured = Watched(program_of(fault), size, seed=seed), Played(program_of(nothing), size)
    assert job.ever_found() == {("straggler", tuple(ranks), cause)}
    assert job.last.findings[0].lost_fraction == pytest.approx(cured.gain_over(job), abs=0.05)
    assert "healthy" not in {report.state for report in job.reports}
    return job


def short(shape):
    return lambda fault: shape(fault, 25, scale=2)


@pytest.mark.parametrize("shape", [ddp, fsdp])
@pytest.mark.parametrize("cause", ["data_loading", "gc", "checkpoint", "cpu_starved"])
def test_where_most_ranks_waste_time_the_fast_one_is_the_norm(shape, cause):
    job = check(short(shape), spends(cause, 0.2, 1, 2, 3), [1, 2, 3], cause)
    assert job.seconds_with_finding()[0] <= 15


def test_a_large_majority_whose_delays_vary_is_one_finding():
    def fault(rank, step):
        if rank.rank >= 2:
            varies(0.15, "data_loading", sigma=0.2)(rank, step)

    check(short(ddp), fault, range(2, 24), "data_loading", size=24)


def test_a_straggler_is_not_confused_with_a_majority_that_has_more_work():
    def program_of(fault):
        return ddp(both(spends("compute", 0.2, 1, 2, 3), fault), 25, scale=2)

    check(program_of, sleeps(0.1, 2), [2], "blocked")


def reads(seconds, slow):
    return lambda rank: seconds * rank.random.uniform(0.93, 1.07) * (rank.rank in slow)


@pytest.mark.parametrize(("seed", "is_data_loader"), [(2, False), (3, False), (3, True)])
@pytest.mark.parametrize(("workers", "size"), [(1, 2), (2, 4), (4, 8)])
def test_where_all_loaders_are_equally_slow_no_rank_is_named(workers, size, seed, is_data_loader):
    """One rank is ever the last, since the others' workers go on reading while those wait for it."""
    fault = prefetches(reads(0.6 * workers, range(size)), workers, is_data_loader=is_data_loader)
    job = Watched(ddp(fault, 150, scale=2), size, seed=seed)
    assert job.ever_found() == {("bottleneck", (), "data_loading")}


@pytest.mark.parametrize("slow", [[2], [2, 3], [1, 2, 3]])
@pytest.mark.parametrize("seed", range(2))
def test_ranks_whose_loaders_are_equally_slow_are_named_together(slow, seed):
    fault = prefetches(reads(1.0, slow), is_data_loader=bool(seed))
    check(lambda fault: ddp(fault, 90, scale=2), fault, slow, "data_loading", seed=seed)


def test_loaders_whose_workers_stall_in_turn_rotate():
    fault = prefetches(lambda rank: 2.0 if rank.random.random() < 0.05 else 0.05, workers=1)
    assert Watched(ddp(fault, 90, scale=2)).ever_found() == {("rotating", (), "data_loading")}


def test_ranks_that_are_late_together_do_not_rotate_if_one_of_them_was_late_first():
    node = tuple(range(8, 16))

    def fault(rank, step):
        late = node if step > 10 else node[1:2] if step == 10 else ()
        spends("compute", 0.4, *late)(rank, step)

    job = Watched(ddp(fault, 64, scale=16), 32)
    assert job.ever_found() == {("straggler", node, "compute")}
    assert "healthy" not in {report.state for report in job.reports if report.lost_fraction > 0.1}


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("fault", [varies(0.1), varies(0.3, "data_loading", 0.4), stumbles(0.3, 0.1)])
def test_ranks_that_are_equally_noisy_are_not_named(fault, size):
    for seed in range(3):
        assert named(Watched(ddp(fault, 90, scale=10), size, seed=seed)) == set()


@pytest.mark.parametrize("seed", range(4))
def test_ranks_that_happen_to_stumble_in_the_same_steps_are_not_named_together(seed):
    assert named(Watched(ddp(stumbles(0.8, 0.15), 25, scale=10), 16, seed=seed)) == set()


def test_a_straggler_is_named_soon_beside_a_peer_with_a_few_delays_of_another_cause():
    def hiccups(rank, step):
        spends("cpu_starved", 1.8 * (step in (7, 10)), 0)(rank, step)

    fault = during(lambda age: age > 5, spends("data_loading", 1.0, 1))
    job = Watched(ddp(both(fault, hiccups), 60, scale=8), size=2)
    assert named(job) == {(1,)}
    assert [(f.ranks, f.cause) for f in job.reports[2 * 25].findings] == [((1,), "data_loading")]


@pytest.mark.parametrize("slow_at_first", [0, 1])
def test_a_slow_start_does_not_hide_the_fault_that_follows(slow_at_first):
    def start(rank, step):
        spends("compiling", [5, 3, 6, 4][step] if step < 4 else 0, slow_at_first)(rank, step)

    job = Watched(ddp(both(start, spends("data_loading", 0.1, 1)), 60, scale=3), size=2)
    assert ("straggler", (1,), "data_loading") in {(f.kind, f.ranks, f.cause) for f in job.last.findings}


def test_uneven_replicas_of_the_heaviest_stage_are_not_named_one_by_one():
    """The critical path keeps to that stage, so its two ranks get all the delays."""

    def uneven(rank, step):
        rank.stall = random.Random(f"1 {step} {rank.rank % 2}").expovariate(3)

    program = pipelined(uneven, 100, 8, microbatches=4, load=lambda stage: 1.25 if stage == 3 else 1)
    assert named(Watched(program, 8, seed=1)) == set()


def test_on_a_busy_node_a_rank_that_lacks_cores_no_more_than_the_others_is_not_named():
    fault = both(varies(0.01, "cpu_starved"), spends("cpu_starved", 0.015, 0))
    job = Watched(ddp(fault), starved=0.4, accept="cpu_starved")
    assert (named(job), job.last.state) == (set(), "unknown")


@pytest.mark.parametrize("number", [91, 176])
def test_of_two_ranks_that_stumble_at_random_none_is_named_for_three_even_gaps_among_others(number):
    assert not simulated_runs.shared(number).accuses_an_innocent
