"""Checks simulated jobs that make and drop thousands of process groups."""

from tests.simulation.faults import nothing, sleeps
from tests.simulation.watching import Watched


def trainers_and_evaluators(temporary_groups, fault):
    """Four ranks train. Two slower ones run another program, with the same kind of call."""

    def program(rank):
        for _ in range(temporary_groups):
            rank.make_group()
            yield from rank.collective()
        for step in range(80):
            fault(rank, step)
            rank.work(0.2 if rank.rank < 4 else 0.3)
            yield from rank.collective(ranks=range(4) if rank.rank < 4 else range(4, 6))
            yield from rank.collective() if step % 4 == 3 else ()

    return program


def test_the_verdict_is_the_same_however_many_groups_have_gone():
    for fault, found in [(nothing, set()), (sleeps(0.3, 1), {("straggler", (1,), "blocked")})]:
        for count in (10, 4200):
            assert Watched(trainers_and_evaluators(count, fault), size=6).ever_found() == found


def test_groups_that_have_gone_are_forgotten():
    def kept(count):
        job = Watched(trainers_and_evaluators(count, nothing), size=6)
        return len(job.analyzer._stragglers.ranks[0]._groups)

    assert kept(1100) == kept(2200)
