"""The time for which each rank has waited, which the hub and the agents count by one rule."""

import pytest

from collexport.protocol.events import SECOND_NS
from collexport.sums import counts
from tests.simulation import devices, faults, shapes
from tests.simulation.watching import Played, Watched


def shares(job):
    return (job.snapshot.counters.totals[counts.WAITED_NS] / SECOND_NS / job.seconds).tolist()


@pytest.mark.parametrize("shape", [shapes.ddp, shapes.prefetching, shapes.tensor_and_data_parallel])
def test_ranks_on_different_clocks_wait_for_as_long_as_the_straggler_costs(shape):
    job = Watched(shape(faults.sleeps(0.05, 9), 8), size=16, own_clocks=True)
    cost = Played(shape(faults.nothing, 8), size=16).gain_over(job)
    assert shares(job) == pytest.approx([cost * (rank != 9) for rank in range(16)], abs=0.03)


@devices.shape
def graph_with_two_groups(rank):
    def inside():
        rank.kernel(0.1)
        yield from rank.unseen_collective(range(rank.size))

    yield from rank.replay([None, range(rank.size)], inside())


@pytest.mark.parametrize("shape", [devices.ddp, devices.fsdp, devices.prefetches, graph_with_two_groups])
def test_a_gpus_waits_count_once_also_on_side_streams_and_in_graphs(shape):
    job = devices.watched(shape(faults.sleeps(0.05, 2), seconds=8))
    cost = Played(shape(faults.nothing, seconds=8), kind=devices.DeviceRank).gain_over(job)
    assert shares(job) == pytest.approx([cost, cost, 0, cost], abs=0.03)
