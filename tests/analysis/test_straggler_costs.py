"""Checks the cost of a finding against what the same simulated job gains without the fault."""

from itertools import cycle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.simulation.faults import DOINGS, both, collects, during, nothing, sleeps, spends
from tests.simulation.ranks import steps
from tests.simulation.shapes import SHAPES, ddp, pipelined, three_dimensions
from tests.simulation.watching import Played, Watched


def test_a_second_slowest_rank_limits_the_gain():
    slow, fixed = Watched(ddp(both(sleeps(0.1, 1), sleeps(0.06, 2)))), Played(ddp(sleeps(0.06, 2)))
    (finding,) = slow.last.findings
    assert finding.ranks == (1,)
    assert finding.lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.02)
    assert slow.last.lost_fraction == pytest.approx(Played(ddp(nothing, 10)).gain_over(slow), abs=0.02)
    assert "would be next" in finding.evidence["details"][-1]


def test_the_rank_that_is_nearly_as_slow_is_shown():
    (finding,) = Watched(ddp(both(sleeps(0.1, 1), sleeps(0.08, 2)))).last.findings
    assert finding.evidence["details"][-1].endswith("but rank 2 would be next.")


def test_a_straggler_is_not_blamed_for_the_pauses_that_all_ranks_have():
    def in_turn(rank, step):
        collects(step // 3 % 4, 0.3, every=3)(rank, step)

    slow, fixed = Watched(ddp(both(in_turn, sleeps(0.05, 2)))), Played(ddp(in_turn))
    (finding,) = (finding for finding in slow.last.findings if finding.ranks)
    assert finding.lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.05)


def test_a_fault_that_moves_to_another_rank_is_not_counted_twice():
    job = Watched(ddp(lambda rank, step: sleeps(0.1, 1 if rank.seconds < 20 else 3)(rank, step)))
    assert max(report.lost_fraction for report in job.reports) < 0.55


@pytest.mark.parametrize("uncertain_seconds", [1, 1.5, 2, 2.5])
def test_a_clock_that_is_uncertain_at_first_does_not_lower_the_cost(uncertain_seconds):
    """A GPU's clock is uncertain in this way."""
    program = ddp(sleeps(0.05, 1), 10)
    job = Watched(program, window=15, uncertainty=lambda seconds: 0.02 * (seconds <= uncertain_seconds))
    costs = [finding.lost_fraction for report in job.reports for finding in report.findings]
    assert min(costs) == pytest.approx(Played(ddp(nothing, 10)).gain_over(job), abs=0.03)


def test_a_rank_that_is_less_late_than_the_clocks_can_tell_is_not_blamed():
    assert Watched(ddp(sleeps(0.05, 1), 10), window=15, uncertainty=lambda _: 0.03).ever_found() == set()


def test_two_stragglers_in_different_groups_that_hide_each_other():
    @steps(30)
    def program(rank, step):
        rank.work(0.04)
        sleeps(0.05, 0)(rank, step)
        yield from rank.collective(ranks=[rank.rank & ~1, rank.rank | 1])
        rank.work(0.04)
        sleeps(0.05, 3)(rank, step)
        yield from rank.collective()

    job = Watched(program)
    assert {ranks for _, ranks, _ in job.ever_found()} == {(0,), (3,)}
    assert "healthy" not in {report.state for report in job.reports}
    assert job.last.lost_fraction == pytest.approx(0.38, abs=0.04)


def test_each_of_two_stragglers_costs_what_its_own_fix_gains():
    faults = {(1,): spends("data_loading", 0.08, 1), (3,): collects(3, 0.3, every=4)}
    slow = Watched(ddp(both(*faults.values())))
    assert {finding.ranks for finding in slow.last.findings} == faults.keys()
    for finding in slow.last.findings:
        (left,) = (fault for ranks, fault in faults.items() if ranks != finding.ranks)
        assert finding.lost_fraction == pytest.approx(Played(ddp(left)).gain_over(slow), abs=0.02)


def test_a_transfer_that_hides_behind_the_fault_limits_the_gain():
    def overlapped(fault):
        @steps(30)
        def program(rank, step):
            handle = rank.issue()
            rank.work(0.05)
            fault(rank, step)
            yield from rank.wait(handle)

        return program

    how = {"transfer": lambda members, seconds: 0.1}
    slow, fixed = Watched(overlapped(sleeps(0.15, 1)), **how), Played(overlapped(nothing), **how)
    assert slow.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.03)


def test_a_late_rank_that_need_not_wait_itself_has_not_made_up_its_delay():
    def program(fault):
        @steps(20)
        def step(rank, number):
            fault(rank, number)
            handle = rank.issue()
            rank.work(0.002)  # which hides the transfer from the last rank
            yield from rank.wait(handle)
            rank.work(0.1)
            yield from rank.collective()

        return step

    slow, fixed = Watched(program(sleeps(0.06, 2)), noise=0), Played(program(nothing), noise=0)
    assert slow.ever_found() == {("straggler", (2,), "blocked")}
    assert slow.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.02)


def test_the_ranks_of_a_slow_node_are_one_finding():
    slow = Watched(ddp(sleeps(0.02, *range(8, 16)), 25), size=32, noise=0.05)
    fixed = Played(ddp(nothing, 25), size=32, noise=0.05)
    assert slow.ever_found() == {("straggler", tuple(range(8, 16)), "blocked")}
    assert slow.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.03)


@pytest.mark.parametrize(("cause", "dropping_rank"), [("blocked", 1), ("blocked", 2), ("gc", 1), ("gc", 2)])
def test_a_fault_goes_on_costing_while_events_are_dropped(cause, dropping_rank):
    slow = Watched(
        ddp(spends(cause, 0.1, 1), 20), keep=lambda rank, event: rank != dropping_rank or event.call % 20 > 3
    )
    assert slow.last.findings[0].lost_fraction == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("cause", ["cpu_starved", "gil_contention"])
def test_a_bubble_hides_a_part_of_contention_too(cause):
    slow = Watched(pipelined(spends(cause, 0.25, 7), 20, 5, microbatches=4), size=8)
    fixed = Played(pipelined(nothing, 20, 5, microbatches=4), size=8)
    assert slow.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.02)


def starving(own_seconds, late_seconds, cause="cpu_starved"):
    """Rank 1 waits for a core or the GIL in its own work, and in the last part of each transfer."""

    @steps(20)
    def step(rank, number):
        starved = own_seconds > 0 and rank.rank == 1
        rank.work(0.05)
        rank.work(own_seconds * starved, DOINGS[cause])
        yield from rank.collective()
        if starved:
            rank.doings.append((rank.now_ns, rank.now_ns - int(late_seconds * 1e9), DOINGS[cause]))

    return step


@pytest.mark.parametrize("waking_seconds", [0, 0.03])
def test_a_starved_rank_is_blamed_for_waking_late_but_not_for_the_link(waking_seconds):
    slow = Watched(starving(0.15, waking_seconds), transfer=lambda members, age: 0.05 + waking_seconds)
    fixed = Played(starving(0, 0), transfer=lambda members, age: 0.05)
    assert slow.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.03)


@pytest.mark.parametrize("since", [0, 10])
def test_a_starved_rank_is_blamed_for_what_its_transfers_take_beyond_the_link(since):
    """Its thread sleeps meanwhile, so no sample shows that gloo's threads wait for the core."""
    delays = cycle([0, 0.08, 0.08, 0.08])

    def transfer(members, age):
        return 0.02 + (age >= since) * next(delays)

    fault = during(lambda age: age >= since, spends("cpu_starved", 0.3, 1))
    slow = Watched(ddp(fault, since + 25), transfer=transfer)
    steady = Played(ddp(spends("cpu_starved", 0.3, 1), 25), transfer=lambda _, age: transfer(_, age + since))
    fixed = Played(ddp(nothing, 10), transfer=lambda members, age: 0.02)
    assert slow.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(steady), abs=0.03)


@pytest.mark.parametrize("delays", [[0], [0, 0.06]])
def test_a_rank_that_lacks_the_gil_is_blamed_only_for_transfers_that_it_made_longer(delays):
    more = cycle(delays)
    slow = Watched(starving(0.1, 0.12, "gil_contention"), transfer=lambda members, age: 0.12 + next(more))
    fixed = Played(starving(0, 0), transfer=lambda members, age: 0.12)
    assert slow.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.02)


def test_a_stage_that_has_just_become_slow_costs_its_whole_loss():
    fault = sleeps(0.25, 2)
    late = Watched(pipelined(during(lambda age: age > 8, fault), 21, microbatches=4))
    slow, fixed = (Played(pipelined(f, 20, microbatches=4)) for f in (fault, nothing))
    assert late.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.02)


def test_too_many_threads_are_not_blamed_for_transfers_that_take_their_usual_time():
    """The sampler takes gloo's threads for helpers too."""
    slow = Watched(starving(0.06, 0.08), transfer=lambda members, age: 0.08, of_helpers=0.8)
    fixed = Played(starving(0, 0), transfer=lambda members, age: 0.08)
    assert slow.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.02)


def test_uneven_work_costs_what_evening_it_out_gains():
    slow = Watched(ddp(lambda rank, step: rank.work(rank.random.uniform(0, 0.1))))
    even = Played(ddp(lambda rank, step: rank.work(0.05)))
    assert slow.last.findings[0].lost_fraction == pytest.approx(even.gain_over(slow), abs=0.03)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    shape=st.sampled_from([*SHAPES, pipelined, three_dimensions]),
    size=st.sampled_from([8, 16]),
    cause=st.sampled_from(["gc", *DOINGS]),
    culprit=st.integers(0, 3),
    seconds=st.floats(0.03, 0.2),
    every=st.integers(1, 3),
    seed=st.integers(0, 1000),
)
def test_rank_cause_and_cost_hold_with_noise_and_clocks_of_their_own(
    shape, size, cause, culprit, seconds, every, seed
):
    how = {"size": size, "seed": seed, "noise": 0.04, "own_clocks": True, "unknown_ends": 0.01}
    slow = Watched(shape(spends(cause, 3 * seconds * every, culprit, every=every), 30, scale=3), **how)
    assert {found[:2] for found in slow.ever_found()} == {("straggler", (culprit,))}
    (finding,) = slow.last.findings
    assert finding.cause == cause
    gain = Played(shape(nothing, 10, scale=3), size, seed, how["noise"]).gain_over(slow)
    assert finding.lost_fraction == pytest.approx(gain, abs=0.05)
