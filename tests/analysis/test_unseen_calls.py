"""Tests simulated jobs in which some waits, or some of the loaders' work, cannot be seen."""

import pytest

from tests.simulation.faults import DOINGS, prefetches, spends
from tests.simulation.ranks import steps
from tests.simulation.shapes import ddp
from tests.simulation.watching import Watched

UNSEEN = {"unseen_calls": ["DeepEP"]}


def passing_on(fault):
    """Rank 3 waits for rank 2 in a call that is not seen, and then has a little more to do."""

    @steps(40)
    def program(rank, step):
        rank.work(0.1)
        fault(rank, step)
        if rank.rank in (2, 3):
            before_ns = rank.now_ns
            yield from rank.unseen_collective((2, 3))
            rank.doings.append((rank.now_ns, before_ns, DOINGS["blocked"]))
            rank.work(0.003 * (rank.rank == 3))
        yield from rank.collective()

    return program


@pytest.mark.parametrize("cause", ["gc", "data_loading", "compute"])
def test_a_rank_that_waits_in_an_unseen_call_is_not_named_and_the_job_is_not_healthy(cause):
    job = Watched(passing_on(spends(cause, 0.1, 2)), size=8, **UNSEEN)
    assert {rank for _, ranks, _ in job.ever_found() for rank in ranks} <= {2}
    assert "healthy" not in {report.state for report in job.reports}
    assert "are not seen, since they go through DeepEP" in job.last.notes[0]


@pytest.mark.parametrize("cause", ["gc", "blocked", "compute"])
def test_a_rank_that_is_late_alone_is_named_despite_unseen_calls(cause):
    job = Watched(ddp(spends(cause, 0.05, 2)), **UNSEEN)
    assert [(finding.ranks, finding.cause) for finding in job.last.findings] == [((2,), cause)]


@pytest.mark.parametrize("is_data_loader", [False, True])
def test_the_cost_of_a_loader_whose_peers_spare_time_is_unseen_is_given_as_a_bound(is_data_loader):
    loaders = prefetches(lambda rank: 0.4 if rank.rank == 1 else 0.2, is_data_loader=is_data_loader)
    (finding,) = Watched(ddp(loaders)).last.findings
    assert (finding.ranks, "costs this job up to " in finding.summary) == ((1,), not is_data_loader)
