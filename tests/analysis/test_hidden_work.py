"""On GPUs, a host that is ahead does its work while its device waits for the last rank."""

import pytest

from tests.simulation import devices, faults
from tests.simulation.loops import all_spend
from tests.simulation.ranks import steps
from tests.simulation.watching import Played


def loop(*parts):
    """Each step reads its loss before the gradients are reduced. Rank 1 is late once."""

    @steps(45)
    def program(rank, step):
        faults.both(*parts, faults.sleeps(0.2 * (step == 20), 1))(rank, step)
        rank.kernel(0.1)
        rank.item()
        yield from rank.collective()
        rank.step_optimizer()

    return program


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("cause", ["blocked", "data_loading", "gc"])
def test_the_rank_that_stays_last_is_not_named_for_work_that_all_hosts_do(cause, size):
    job = devices.watched(loop(all_spend(cause, 0.05)), size=size)
    assert job.ever_found() == ({("bottleneck", (), cause)} if cause != "blocked" else set())
    for finding in job.last.findings:
        assert finding.lost_fraction == pytest.approx(1 / 3, abs=0.05)


def test_a_host_with_more_work_costs_only_what_it_has_more():
    common = all_spend("blocked", 0.05)
    job = devices.watched(loop(common, faults.sleeps(0.05, 1)))
    (finding,) = job.last.findings
    cured = Played(loop(common), kind=devices.DeviceRank)
    assert (finding.ranks, finding.lost_fraction) == ((1,), pytest.approx(cured.gain_over(job), abs=0.05))
