"""Step times, their split and the traffic, in simulated jobs."""

import pytest

from collexport.analysis.steps import history
from collexport.protocol.events import Operation
from collexport.report import SHARES, parse_report
from tests.simulation import devices, faults, shapes
from tests.simulation.loops import all_spend, evaluates, training
from tests.simulation.ranks import steps
from tests.simulation.served import Served
from tests.simulation.watching import Watched


def assert_shares(report, **planted):
    assert report.steps.shares == pytest.approx(dict.fromkeys(SHARES, 0) | planted, abs=0.04)
    assert sum(report.steps.shares.values()) == pytest.approx(1, abs=0.001)


def test_each_planted_part_of_a_step_gets_its_share():
    parts = {"data_loading": 0.015, "gc": 0.01, "checkpoint": 0.015, "blocked": 0.04}
    program = training(*(all_spend(*part) for part in parts.items()), seconds=40)
    job = Watched(program, noise=0, transfer=lambda members, age: 0.02)
    assert job.last.steps.seconds == pytest.approx(0.2, rel=0.01)
    assert job.last.steps.count == job.steps
    assert_shares(job.last, compute=0.5, communication=0.1, **{k: v / 0.2 for k, v in parts.items()})


def test_what_one_rank_is_late_by_is_the_others_waiting():
    job = Watched(training(faults.sleeps(0.1, 2), seconds=30), noise=0)
    assert_shares(job.last, compute=0.5, waiting=0.375, blocked=0.125)
    (finding,) = job.last.findings
    assert finding.evidence["step"] <= 1


def test_a_finding_says_in_which_step_it_began():
    job = Watched(training(lambda rank, step: step >= 100 and faults.sleeps(0.1, 2)(rank, step), seconds=30))
    assert {f.evidence["step"] for report in job.reports for f in report.findings} == {100}
    assert job.last.findings[0].evidence["details"][-1] == "It began in step 100."


def test_steps_are_unknown_until_some_have_been_timed():
    job = Watched(training(step_seconds=3, seconds=10))
    assert (job.reports[5].steps, job.reports[5].traffic) == (None, ())
    assert job.last.steps.seconds == pytest.approx(3, rel=0.03)


def test_backward_passes_before_one_optimizer_step_are_one_step():
    @steps(10)
    def accumulates(rank, step):
        for _ in range(4):
            yield from rank.ddp_backward(0.05)
        rank.step_optimizer()

    job = Watched(accumulates)
    assert (job.last.steps.count, job.last.steps.seconds) == (job.steps, pytest.approx(0.206, rel=0.01))


def reduces_each_tensor(fault, seconds):
    @steps(seconds)
    def program(rank, step):
        rank.work(0.1)
        for _ in range(12):
            yield from rank.collective()

    return program


@pytest.mark.parametrize("shape", [*shapes.SHAPES[:3], shapes.pipelined, reduces_each_tensor])
def test_without_an_optimizer_the_calls_show_the_steps(shape):
    job = Watched(shape(faults.nothing, 8))
    assert job.last.steps.seconds == pytest.approx(job.seconds / job.steps, rel=0.03)
    assert job.last.steps.count == pytest.approx(job.steps, abs=6)


def test_the_best_steps_leave_out_evaluation_and_the_mean_does_not():
    job = Watched(training(evaluates(2, every=40), seconds=50), noise=0)
    assert job.last.steps.seconds == pytest.approx(0.15, rel=0.05)
    assert job.last.steps.best_seconds == pytest.approx(0.101, rel=0.01)


@pytest.mark.parametrize("cause", ["data_loading", "gc"])
@pytest.mark.parametrize(("ahead", "share"), [(0, 1 / 3), (2, 0)])
def test_on_a_gpu_the_hosts_work_counts_only_if_no_queue_hides_it(cause, ahead, share):
    report = devices.watched(devices.ddp(all_spend(cause, 0.05), ahead)).last
    assert_shares(report, compute=1 - share, **{cause: share})
    assert [(f.kind, f.cause) for f in report.findings] == [("bottleneck", cause)] * bool(share)


def test_the_replay_of_a_graph_is_not_taken_for_communication():
    report = devices.watched(devices.graph_on_a_mesh(faults.nothing, seconds=10), has_graphs=True).last
    assert_shares(report, compute=1)


def test_time_in_which_events_were_dropped_is_unknown():
    job = Watched(training(seconds=10), size=2, keep=lambda rank, event: rank == 0 or event.call % 4 > 1)
    assert job.last.steps.shares["unknown"] == pytest.approx(0.5, abs=0.01)


def test_a_downsampled_job_has_the_same_steps_split_and_traffic():
    program = training(all_spend("data_loading", 0.1), step_seconds=0.3, seconds=40)
    job = Served(program, size=64, allowed_share=0.5)
    assert job.snapshot.downsampling_note
    assert job.last.steps.seconds == pytest.approx(job.seconds / job.steps, rel=0.01)
    assert_shares(job.last, compute=0.75, data_loading=0.25)
    assert job.last.traffic[0].bytes_per_step == pytest.approx(8192, rel=0.03)
    assert job.ever_found() == {("bottleneck", (), "data_loading")}


@pytest.mark.parametrize(
    ("operation", "bus_factor"),
    [(Operation.ALLREDUCE, 1.5), (Operation.ALLGATHER, 3), (Operation.REDUCE_SCATTER, 0.75)],
)
def test_bus_bandwidth_leaves_out_the_wait_for_a_late_rank(operation, bus_factor):
    @steps(5)
    def program(rank, step):
        rank.work(0.05 + 0.05 * (rank.rank == 1))
        for _ in range(2):
            yield from rank.collective(operation, nbytes=10**6)
        rank.step_optimizer()

    (traffic,) = Watched(program, noise=0, transfer=lambda members, age: 0.01).last.traffic
    assert (traffic.group, traffic.operation) == ("world", operation.name)
    assert traffic.bytes_per_step == pytest.approx(2e6, rel=0.03)
    assert traffic.bus_bytes_per_second == pytest.approx(bus_factor * 1e8, rel=0.01)


def test_bandwidth_is_null_if_no_end_is_known():
    (traffic,) = Watched(training(seconds=5), unknown_ends=1).last.traffic
    assert (traffic.bytes_per_step, traffic.bus_bytes_per_second) == (pytest.approx(8192, rel=0.03), None)


def test_a_long_run_keeps_all_its_steps_in_a_bounded_history():
    job = Watched(training(step_seconds=1, seconds=400), size=2)
    kept = job.snapshot.steps.history
    assert len(kept.periods) == history.MAX_PERIODS
    assert sum(period.sums.steps for period in kept.periods) == kept.count - 1 == job.steps - 1
    assert sum(job.snapshot.steps.time_ns.values()) == pytest.approx(job.seconds * 1e9, rel=0.01)


def test_scalars_are_flat_numbers_and_survive_json():
    report = Watched(training(seconds=5), unknown_ends=1).last
    assert parse_report(report.to_dict()) == report
    scalars = report.scalars()
    assert scalars["collexport/step_seconds"] == report.steps.seconds
    assert scalars["collexport/shares/compute"] == report.steps.shares["compute"]
    assert "collexport/bus_bytes_per_second/world/ALLREDUCE" not in scalars
    assert {type(value) for value in scalars.values()} <= {int, float}
