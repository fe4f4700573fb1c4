"""Jobs on a device that stop."""

import pytest

from tests.device.machine import ONE_CONNECTION
from tests.harness import verdict

pytestmark = [pytest.mark.job, pytest.mark.parallel]

PRELUDE = """
        import datetime, os, time, torch, torch.distributed as dist, accelerator, collexport
        from accelerator import RANK, tensor, work
        collexport.enable()
"""


def hung(job):
    return job.wait_for_status(lambda report: any(f["kind"] == "hang" for f in report["findings"]))


@pytest.mark.parametrize(
    ("shape", "kernel", "env"),
    [
        ("sync", "python", {}),
        ("ddp", "python", {}),
        ("fsdp", "native", {}),
        ("gpipe", "native", {}),
        ("pipeline", "python", ONE_CONNECTION),
        ("ddp", "native", ONE_CONNECTION),
    ],
)
def test_a_device_that_never_finishes_is_a_hang_of_its_rank(train, culprit, shape, kernel, env):
    job = train(shape, "stuck_kernel", "--ahead=8", capture=kernel, hang_after_seconds=4, env=env)
    assert verdict(report := hung(job)) == [("hang", [culprit], "compute")]
    assert "is stuck on the GPU" in report["summary"]
    for rank in range(2):  # the hosts are far beyond the fourth step, in which the device has stopped
        assert len((job.folder / f"steps-{rank}").read_text().split()) > 8


def test_a_kernel_that_never_ends_while_the_host_waits_in_item_is_stuck_on_the_gpu(train, culprit):
    job = train("item", "stuck_kernel", hang_after_seconds=4)
    assert verdict(hung(job)) == [("hang", [culprit], "compute")]
    stuck = "is stuck on the GPU, with the host at shapes_on_device.py"
    report = job.wait_for_status(lambda report: stuck in report["summary"])
    assert verdict(report) == [("hang", [culprit], "compute")]


@pytest.mark.parametrize(("arguments", "kernel"), [(["ddp"], "python"), (["mesh", "--graph"], "native")])
def test_a_host_that_is_stuck_is_named_with_its_line(train, culprit, arguments, kernel):
    shape, *options = arguments
    report = hung(train(shape, "stuck_host", *options, capture=kernel, hang_after_seconds=4))
    assert verdict(report) == [("hang", [culprit], "blocked")]
    assert report["findings"][0]["where"].endswith("in plant")


def test_a_kernel_that_is_stuck_in_a_graph_is_a_hang_whose_rank_only_event_nodes_tell(train, culprit):
    whole, timed = (
        hung(train("fsdp", "stuck_kernel", "--graph", timing=timing, hang_after_seconds=4))
        for timing in ("auto", "device")
    )
    assert verdict(whole) == [("hang", [], "unknown")]
    assert "COLLEXPORT_TIMING=device" in whole["findings"][0]["remedy"]
    assert verdict(timed) == [("hang", [culprit], "compute")]


def test_a_kernel_that_is_stuck_after_the_last_call_of_a_graph_is_named_without_nodes(start):
    source = """
        accelerator.init()
        dist.all_reduce(data := tensor())
        graph = accelerator.graph_of(lambda: [dist.all_reduce(data), work(3600 * RANK)])
        while True:
            graph.replay()
            torch.cuda.synchronize()
    """
    assert verdict(hung(start(PRELUDE + source, hang_after_seconds=4))) == [("hang", [1], "compute")]


@pytest.mark.parametrize(("kernel", "env"), [("python", {}), ("native", ONE_CONNECTION)])
def test_a_sticky_error_is_the_failure_of_its_rank_before_the_host_notices(start, kernel, env):
    source = """
        accelerator.init()
        dist.all_reduce(data := tensor())
        graph = accelerator.graph_of(lambda: dist.all_reduce(data))  # the watchdog does not look at a replay
        accelerator.until(lambda: len(collexport.status().ranks) == 2)
        work(0.5)
        RANK and accelerator.fail()
        graph.replay()
        time.sleep(600)
    """
    job = start(PRELUDE + source, capture=kernel, env=env | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"})
    (finding,) = (report := job.wait_for_status(lambda report: report["findings"]))["findings"]
    assert (report["state"], finding["kind"], finding["ranks"]) == ("failed", "rank_lost", [1])
    assert "failed with CUDA error: " in finding["summary"]
    assert "timing has failed" not in job.log
    assert not any("not timed" in note for note in report["notes"])


def test_a_sticky_error_that_ends_the_job_names_its_rank(train, culprit):
    report = train("ddp", "device_error", capture="native").wait_for_status(lambda r: r["findings"])
    assert [(f["kind"], f["ranks"]) for f in report["findings"]] == [("rank_lost", [culprit])]


@pytest.mark.usefixtures("only_on_stand_in")
@pytest.mark.parametrize(("blocked", "words"), [(0, "is blocked at job.py"), (2, "driver does not answer")])
def test_a_rank_whose_queries_block_is_named_only_if_no_other_is_missing(start, blocked, words):
    source = f"""
        accelerator.init()
        dist.all_reduce(data := tensor())
        accelerator.until(lambda: [rank.collectives for rank in collexport.status().ranks] == [1] * 3)
        accelerator.controls.switch("blocks_our_queries", RANK == {blocked})
        time.sleep(600 * (RANK == 2 != {blocked}))
        work(3600 * (RANK == 2))
        dist.all_reduce(data)
        time.sleep(600)
    """
    report = hung(start(PRELUDE + source, ranks=3, hang_after_seconds=4))
    assert [finding["ranks"] for finding in report["findings"]] == [[2]]
    assert words in report["summary"]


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


@pytest.mark.usefixtures("only_on_stand_in")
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


def test_ranks_that_replay_a_graph_without_calls_do_not_stand_still(start):
    source = """
        accelerator.init()
        dist.all_reduce(tensor())
        graph, replays = accelerator.graph_of(lambda: work(0.3)), 0
        while (replays := replays + 1) < 45:
            graph.replay()
            torch.cuda.synchronize()
        dist.destroy_process_group()
    """
    job = start(PRELUDE + source, hang_after_seconds=2)
    job.finish()
    assert job.said() == []
