"""Checks the verdicts on simulated jobs whose hosts queue work for a GPU."""

import pytest

from collexport.protocol.events import SIDE_STREAM, WAIT, Operation
from tests.simulation import devices
from tests.simulation.devices import DeviceRank, PolledRank, PolledWithGilRank, watched
from tests.simulation.faults import both, collects, during, nothing, slows, spends
from tests.simulation.ranks import steps
from tests.simulation.watching import Played

SHAPES = [devices.ddp, devices.fsdp, devices.tensor_parallel]
each_way = pytest.mark.parametrize("kind", [DeviceRank, PolledRank, PolledWithGilRank])


def check(shape, fault, cause, ahead=0, culprit=2, kind=DeviceRank, size=4, **how):
    job = watched(shape(fault, ahead), kind, size=size, **how)
    gain = Played(shape(nothing, ahead), size, kind=kind).gain_over(job)
    assert job.ever_found() == {("straggler", (culprit,), cause)}
    assert job.last.findings[0].lost_fraction == pytest.approx(gain, abs=0.05)
    return job.last.findings[0]


@pytest.mark.parametrize("kind", [DeviceRank, PolledRank])
@pytest.mark.parametrize("shape", [*SHAPES, devices.short_layers, devices.reads_its_loss])
def test_a_slow_gpu_is_compute_on_the_device_and_its_twin_is_healthy(shape, kind):
    finding = check(shape, slows(1.6, 2), "compute", kind=kind)
    assert (finding.evidence["on_device"], finding.where) == (True, None)
    twin = watched(shape(nothing), kind)
    assert (twin.ever_found(), twin.last.state) == (set(), "healthy")


@each_way
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("ahead", [0, 1])
def test_a_pause_costs_the_time_for_which_the_gpu_was_idle(shape, kind, ahead):
    check(shape, collects(seconds=0.3), "gc", ahead, kind=kind)


@each_way
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_pause_that_queued_work_hides_blames_nobody(shape, kind, size):
    fault = during(lambda seconds: seconds > 10, collects(1, seconds=0.25, every=3))
    job = watched(shape(fault, ahead=8), kind, size=size)
    assert job.ever_found() == set()
    assert job.last.state == "healthy" or kind is PolledWithGilRank


def test_a_wait_for_a_side_stream_is_seen_although_its_end_is_read_late():
    job = watched(devices.prefetches(spends("blocked", 0.08, 2)), devices.SeldomPolledRank)
    assert job.ever_found() == {("straggler", (2,), "blocked")}


def test_peers_whose_polls_are_held_up_do_not_hide_a_rank_that_came_just_before_the_end():
    check(devices.tensor_parallel, collects(seconds=0.08, every=1), "gc", kind=devices.BusyLaunchingRank)


def test_a_slow_gpu_whose_polls_are_held_up_is_not_called_healthy():
    fault = both(slows(1.6, 2), collects(seconds=0.14, every=1))
    job = watched(devices.tensor_parallel(fault, ahead=8), PolledWithGilRank)
    assert job.ever_found() <= {("straggler", (2,), "compute")}
    assert job.last.state != "healthy"


@pytest.mark.parametrize("shape", [devices.ddp, devices.reads_its_loss])
def test_a_slow_host_is_not_taken_for_a_slow_gpu(shape):
    assert check(shape, spends("blocked", 0.05, 2), "blocked").where == "train.py:60 in upload"


@pytest.mark.parametrize("cause", ["gc", "data_loading"])
def test_a_late_launch_is_found_through_the_groups_of_a_graph(cause):
    fault = spends(cause, 0.25, 5, every=4)
    check(devices.graph_on_a_mesh, fault, cause, culprit=5, size=8, has_graphs=True)


def test_a_gpu_that_slows_inside_a_graph_is_no_slow_link_and_the_job_is_not_healthy():
    fault = during(lambda seconds: seconds > 10, slows(3, 2))
    job = watched(devices.graph_on_a_mesh(fault), has_graphs=True)
    assert job.ever_found() <= {("straggler", (2,), "compute")}
    assert "healthy" not in {report.state for report in job.reports}


def test_a_wait_whose_end_is_recorded_a_little_late_does_not_lower_the_cost():
    @devices.shape
    def gathers_twice(rank):
        rank.kernel(0.002)
        first = rank.issue(Operation.ALLGATHER, flags=SIDE_STREAM)
        rank.kernel(0.0008)  # so the late rank finds the transfer over
        rank.events.append(first.start._replace(phase=WAIT, time_ns=rank.now_ns))
        yield from rank.wait(first, in_sight=False)
        second = rank.aside(Operation.ALLGATHER)
        rank.kernel(0.1)
        yield from rank.wait(second, in_sight=False)
        yield from rank.collective()

    fault, kind = collects(seconds=0.08, every=1), devices.LateEndsRank
    check(gathers_twice, fault, "gc", kind=kind, transfer=lambda *_: 0.0001)


def overlapping(hidden_seconds):
    """Work on the GPU hides a transfer for this long, by the job's age."""

    @steps(40)
    def program(rank, step):
        rank.kernel(0.08)
        handle = rank.issue()
        rank.kernel(hidden_seconds(step * 0.12))
        yield from rank.wait(handle)
        rank.end_step(ahead=0)

    return program


def test_a_link_whose_transfers_were_always_hidden_is_found_when_it_slows():
    program, kind = overlapping(lambda age: 0.04), devices.UnknownEndsRank
    job = watched(program, kind, transfer=lambda members, age: 0.001 if age < 10 else 0.1)
    assert job.ever_found() == {("slow_transfer", (), "unknown")}
    fixed, slow = (Played(program, kind=kind, transfer=lambda *_, s=s: s) for s in (0.001, 0.1))
    assert job.last.findings[0].lost_fraction == pytest.approx(fixed.gain_over(slow), abs=0.04)


def test_a_transfer_that_less_work_no_longer_hides_is_no_slow_link():
    program = overlapping(lambda age: 0.04 if age < 10 else 0.001)
    assert watched(program, devices.UnknownEndsRank, transfer=lambda *_: 0.03).ever_found() == set()
