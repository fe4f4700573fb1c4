"""Incidents on a device, in jobs/training.py. The last rank has the fault."""

from pathlib import Path

import pytest

from tests.device.conftest import IS_REAL
from tests.harness import verdict

pytestmark = [pytest.mark.job, pytest.mark.parallel]

JOB = Path(__file__).parent / "jobs" / "training.py"
WINDOW_SECONDS = 15
NO_QUEUE, LONG_QUEUE = 0, 8  # steps


@pytest.fixture
def train(start):
    def train(*arguments, **options):
        return start(JOB, *arguments, window_seconds=WINDOW_SECONDS, **options)

    return train


def settled(job):
    """The first report that has a finding with a cause."""
    return job.wait_for_status(lambda report: any(f["cause"] != "unknown" for f in report["findings"]))


@pytest.mark.paired
def test_a_pause_that_queued_work_hides_is_no_finding(train, capture):
    job = train("sync", "pause", LONG_QUEUE, capture=capture)
    # With an empty queue, a third of these steps would show it.
    report = job.wait_for_status(lambda report: any(rank["collectives"] > 100 for rank in report["ranks"]))
    assert (report["state"], job.said()) == ("healthy", [])
    assert [rank["timing"] for rank in report["ranks"]] == ["device"] * 2


@pytest.mark.paired
def test_the_same_pause_with_an_empty_queue_is_gc(train, capture):
    report = settled(train("sync", "pause", NO_QUEUE, capture=capture))
    assert verdict(report) == [("straggler", [1], "gc")]
    assert report["findings"][0]["evidence"]["timing"] == "device"


@pytest.mark.parametrize(
    ("shape", "fault", "kernel"),
    [
        ("sync", "slow+pause", "python"),
        ("overlapped", "slow", "native"),
        ("ddp", "slow", "python"),
        ("ddp", "slow", "native"),
        ("fsdp", "slow", "native"),
        ("ring", "slow", "python"),
    ],
)
@pytest.mark.paired
def test_a_slow_device_behind_a_fast_host_is_compute(train, shape, fault, kernel):
    job = train(shape, fault, LONG_QUEUE, capture=kernel)
    (finding,) = (report := settled(job))["findings"]
    assert verdict(report) == [("straggler", [1], "compute")]
    assert "its GPU takes longer" in finding["summary"]
    (device,) = finding["evidence"]["devices"]
    job.wait_for_log(f"rank 1 runs on {device['type']}:{device['index']} ({device['uuid']})")
    if not IS_REAL:
        assert (device["index"], device["uuid"]) == (1, "00000000-0000-0000-0000-000000000002")
        assert finding["lost_fraction"] == pytest.approx(1 / 3, abs=0.05)


@pytest.mark.paired
def test_a_host_that_sleeps_is_not_taken_for_a_slow_device(train):
    (finding,) = settled(train("sync", "sleep", NO_QUEUE))["findings"]
    assert (finding["ranks"], finding["cause"]) == ([1], "blocked")
    assert finding["where"].endswith("in main")


@pytest.mark.parametrize(
    ("shape", "kernel", "queues"),
    [
        ("sync", "python", 8),
        ("ddp", "python", 8),
        ("fsdp", "native", 8),
        ("pipeline", "native", 8),
        ("ddp", "native", 1),
    ],
)
def test_a_device_that_never_finishes_is_a_hang_of_its_rank(train, shape, kernel, queues):
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": str(queues)}
    job = train(shape, "stuck", LONG_QUEUE, capture=kernel, hang_after_seconds=4, env=env)
    report = job.wait_for_status(lambda report: any(f["kind"] == "hang" for f in report["findings"]))
    assert verdict(report) == [("hang", [1], "compute")]
    assert "is stuck on the GPU" in report["summary"]
    for rank in range(2):  # the hosts are far beyond the sixth step, in which the device has stopped
        assert len((job.folder / f"steps-{rank}").read_text().split()) > LONG_QUEUE


@pytest.mark.paired
def test_a_finding_from_the_hosts_times_says_what_that_leaves_open(train):
    (finding,) = settled(train("sync", "pause", NO_QUEUE, timing="host"))["findings"]
    assert (finding["ranks"], finding["cause"], finding["evidence"]["timing"]) == ([1], "gc", "host")
    assert "may have hidden" in finding["evidence"]["details"][-1]


def test_a_mismatch_is_found_when_the_devices_reach_it(start):
    source = """
        import time, torch.distributed as dist, accelerator, collexport
        collexport.enable()
        accelerator.init()
        dist.all_reduce(accelerator.tensor()[: 8 + accelerator.RANK])
        time.sleep(600)
    """
    assert verdict(start(source).wait_for_status(lambda report: report["findings"])) == [
        ("mismatch", [0, 1], "unknown")
    ]


HANGS = {
    "hosts that run ahead into a barrier on gloo": """
        on_host = dist.new_group(backend="gloo")
        work(3600 * (RANK == 1))
        dist.all_reduce(tensor())
        torch.accelerator.synchronize() if RANK == 0 else dist.barrier(on_host)
    """,
    "a call from a backward pass that is waited for later": """
        pair, pending = [dist.new_group(ranks) for ranks in ([0, 1], [0, 2])], []
        work(3600 * (RANK == 1))
        if RANK < 2:
            (weight := tensor().requires_grad_()).register_hook(
                lambda _: pending.append(dist.all_reduce(tensor(), group=pair[0], async_op=True))
            )
            weight.sum().backward()
        if RANK != 1:
            dist.all_reduce(tensor(), group=pair[1])
            pending and pending[0].wait()
            dist.all_reduce(tensor(), group=pair[1])
    """,
    "a first message that holds the host": """
        time.sleep(600 * (RANK == 1))
        dist.recv(tensor(), 1) if RANK == 0 else dist.all_reduce(tensor())
    """,
    "a batch of which one message has its partner": """
        work(3600 * (RANK == 1))
        peers = [[(dist.irecv, 1), (dist.isend, 2)], [(dist.isend, 0)], [(dist.irecv, 0)]][RANK]
        for handle in dist.batch_isend_irecv([dist.P2POp(op, tensor(), peer) for op, peer in peers]):
            handle.wait()
    """,
}


@pytest.mark.usefixtures("only_simulated")
@pytest.mark.parametrize("scene", HANGS)
def test_those_who_wait_for_a_stuck_rank_are_not_named_with_it(start, scene):
    prelude = """
        import time, torch, torch.distributed as dist, accelerator, collexport
        from accelerator import RANK, tensor, work
        collexport.enable()
        accelerator.init()
        dist.all_reduce(tensor())
    """
    job = start(f"{prelude}\n{HANGS[scene]}\n        time.sleep(600)", ranks=3, hang_after_seconds=4)
    report = job.wait_for_status(lambda report: report["findings"])
    assert [(finding["kind"], finding["ranks"]) for finding in report["findings"]] == [("hang", [1])]


def test_a_job_that_replays_its_calls_from_a_graph_is_not_called_healthy(start):
    source = """
        import torch, torch.distributed as dist, accelerator, collexport
        collexport.enable()
        accelerator.init()
        dist.all_reduce(data := accelerator.tensor())
        with accelerator.capturing():
            dist.all_reduce(data)
        while True:
            accelerator.work(0.05)
            dist.all_reduce(data)
            torch.accelerator.synchronize()
    """
    job = start(source, window_seconds=4)
    report = job.wait_for_status(lambda r: r["state"] == "healthy" or "from a graph" in r["summary"])
    assert report["state"] == "unknown"
