"""Stragglers on a device, in jobs/training.py."""

import pytest

from tests.device import machine
from tests.device.machine import ONE_CONNECTION
from tests.harness import verdict

# Four hosts that queue FSDP2's work need both cores to keep ahead of their devices.
pytestmark = [pytest.mark.job, pytest.mark.alone]

LONG_QUEUE = "--ahead=8"  # steps


def settled(job):
    """The first report that has a finding with a cause."""
    return job.wait_for_status(lambda report: any(f["cause"] != "unknown" for f in report["findings"]))


@pytest.mark.parametrize(
    ("kernel", "env", "states"),
    [
        ("python", {}, ["healthy"]),
        ("native", {}, ["healthy"]),
        ("native", ONE_CONNECTION, ["healthy"]),
        ("python", ONE_CONNECTION, ["healthy", "unknown"]),  # the pauses hold up its polls
    ],
)
def test_a_pause_that_queued_work_hides_is_no_finding(train, kernel, env, states):
    job = train("sync", "gc", LONG_QUEUE, capture=kernel, env=env)
    # With an empty queue, a third of these steps would show it.
    report = job.wait_for_status(lambda report: any(rank["collectives"] > 100 for rank in report["ranks"]))
    assert (report["state"] in states, job.said()) == (True, [])
    assert {rank["timing"] for rank in report["ranks"]} == {"device"}


@pytest.mark.parametrize("env", [{}, ONE_CONNECTION], ids=["timestamps", "polling"])
def test_the_same_pause_with_an_empty_queue_is_gc(train, culprit, capture, env):
    report = settled(train("sync", "gc", env=env))
    assert verdict(report) == [("straggler", [culprit], "gc")]
    assert report["findings"][0]["evidence"]["timing"] == "device"


def test_without_the_devices_times_a_pause_accuses_nobody(train):
    job = train("sync", "gc", timing="host")
    report = job.wait_for_status(lambda report: any(rank["collectives"] > 60 for rank in report["ranks"]))
    assert (report["state"], job.said()) == ("unknown", [])


@pytest.mark.parametrize(
    ("arguments", "kernel", "env"),
    [
        (["sync", "slow", "gc", LONG_QUEUE], "python", {}),
        (["overlapped", "slow", LONG_QUEUE], "native", {}),
        (["ddp", "slow", LONG_QUEUE], "python", {}),
        (["ddp", "slow"], "native", ONE_CONNECTION),
        (["fsdp", "slow", LONG_QUEUE], "native", {}),
        (["fsdp", "slow", "--own-stream"], "python", {}),
        (["tensor_parallel", "slow", "--own-stream"], "native", {}),
        (["tensor_parallel", "slow"], "python", ONE_CONNECTION),
        (["ring", "slow", LONG_QUEUE], "python", {}),
        (["item", "slow"], "native", {}),
        (["fsdp", "slow", "--graph", LONG_QUEUE], "python", {"COLLEXPORT_TIMING": "device"}),
        (["ddp", "slow", "--graph"], "native", {"COLLEXPORT_TIMING": "device"}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list | dict) else value,
)
def test_a_slow_device_is_compute_on_the_device(train, culprit, arguments, kernel, env):
    job = train(*arguments, capture=kernel, env=env)
    (finding,) = (report := settled(job))["findings"]
    assert (verdict(report), finding["where"]) == ([("straggler", [culprit], "compute")], None)
    assert "its GPU takes longer" in finding["summary"]
    (device,) = finding["evidence"]["devices"]
    job.wait_for_log(f"rank {culprit} runs on cuda:{device['index']} ({device['uuid']})")
    if not machine.gpus():
        assert (device["index"], device["uuid"]) == (3, "GPU-00000000-0000-0000-0000-000000000004")
        # Hosts that lack cores make it less. benchmarks/device_verdicts.py sets it against the measured gain.
        assert finding["lost_fraction"] < 1 - 1 / 1.6 + 0.05


def test_a_slow_device_in_a_pipeline_is_named(train, culprit):
    report = settled(train("pipeline", "slow", capture="native", env=ONE_CONNECTION))
    assert verdict(report) == [("straggler", [culprit], "compute")]


@pytest.mark.parametrize("shape", ["sync", "item"])
def test_a_host_that_sleeps_is_not_taken_for_a_slow_device(train, culprit, shape):
    (finding,) = settled(train(shape, "sleep"))["findings"]
    assert (finding["ranks"], finding["cause"]) == ([culprit], "blocked")
    assert finding["where"].endswith("in plant")


@pytest.mark.usefixtures("only_on_stand_in")
def test_a_link_that_becomes_slow_is_no_straggler(train):
    job = train("overlapped")
    job.wait_for_status(lambda report: report["state"] == "healthy")
    job.tell("link")
    assert verdict(job.wait_for_status(lambda report: report["findings"])) == [
        ("slow_transfer", [], "unknown")
    ]


@pytest.mark.parametrize(
    ("shape", "fault", "cause", "kernel"),
    [("fsdp", "gc", "gc", "native"), ("mesh", "loader", "data_loading", "python")],
)
def test_a_rank_that_launches_its_graph_late_is_named(train, culprit, shape, fault, cause, kernel):
    report = settled(train(shape, fault, "--graph", capture=kernel))
    assert verdict(report) == [("straggler", [culprit], cause)]


@pytest.mark.parametrize(("timing", "state"), [("auto", "unknown"), ("device", "healthy")])
def test_a_job_that_replays_a_graph_is_healthy_only_with_event_nodes(train, timing, state):
    job = train("tensor_parallel", "--graph", timing=timing)
    report = job.wait_for_status(
        lambda r: r["state"] == "healthy" or "COLLEXPORT_TIMING=device" in r["summary"]
    )
    assert report["state"] == state
