"""Real jobs on a hub that treats them as it would thousands of ranks: it tracks only a few."""

import os
import signal

import pytest

from tests.harness import get, verdict, wait_for
from tests.system.test_shared_hub import Hub

pytestmark = [pytest.mark.job, pytest.mark.parallel]

JOB = """
    import gc, os, sys, time, torch, torch.distributed as dist, collexport
    from pathlib import Path
    collexport.enable()
    dist.init_process_group("gloo")
    rank, stop, calls = dist.get_rank(), torch.zeros(1), 0
    while not stop.item():
        time.sleep(0.25 if Path(f"slow-{rank}").exists() else 0.05)
        while rank == 3 and Path("hang").exists():
            time.sleep(0.1)
        if rank == 3 and Path("fail").exists():
            raise ValueError("bad sample")
        dist.all_reduce(stop.fill_(Path("stop").exists()))
        calls += 1
    Path(f"result-{rank}.json").write_text(f'[{calls}, "{collexport.status().state}"]')
    dist.destroy_process_group()
"""


class SummingHub(Hub):
    PROGRAM = (
        "-c",
        "import runpy; from collexport.hub.summing import selection as s; "
        "s.MAX_WHOLE_RANKS, s.MIN_BASELINE_RANKS, s.MAX_SHARE = 0, 2, 1; "
        "runpy.run_module('collexport', run_name='__main__')",
    )


@pytest.fixture
def hub(serve):
    return SummingHub(serve)


@pytest.fixture
def job(start, hub):
    """Rank 3 has a node, and so an agent, of its own."""
    source = JOB.replace("enable()", "enable(node=f\"node-{int(os.environ['RANK']) // 3}\")")
    job = start(source, hub=hub.url, hang_after_seconds=8, window_seconds=12)
    job.wait_for_status(lambda report: report["ranks_reporting"] == 4 and "follows" in str(report["notes"]))
    return job


def test_a_straggler_and_a_hang_are_found_and_every_call_is_counted(hub, job):
    job.tell("slow-3")
    job.wait_for_status(lambda report: verdict(report) == [("straggler", [3], "blocked")])
    job.wait_for_log("collexport: rank 3 (node-1) costs this job")
    assert 'collexport_wait_seconds_total{rank="1"' in get(f"{hub.url}/metrics")
    job.tell("hang")
    report = job.wait_for_status(lambda report: report["state"] == "hung")
    assert (verdict(report)[0][:2], report["findings"][0]["where"][:7]) == (("hang", [3]), "job.py:")
    (job.folder / "hang").unlink()
    calls = [calls for calls, _ in job.finish()]
    assert [info["collectives"] for info in hub.wait_for("finished")[0]["ranks"]] == calls
    wait_for(lambda: not job.pids(), "the agents to end")


def test_an_exception_is_blamed_on_its_rank(hub, job):
    job.tell("fail")
    (report,) = hub.wait_for("failed")
    assert (verdict(report)[0][:2], "bad sample" in report["summary"]) == (("rank_lost", [3]), True)


def test_a_node_that_dies_with_its_agent_is_lost(hub, job):
    rank = job.processes[3].pid
    (agent,) = (pid for pid in job.pids(b"collexport.agent") if b"RANK=3\0" in environment_of(pid))
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in (agent, rank):
            os.kill(pid, number)
    assert verdict(hub.wait_for("failed")[0])[0][:2] == ("rank_lost", [3])


def test_the_agents_find_a_restarted_hub(hub, job):
    hub.stop()
    hub.start()
    job.wait_for_status(lambda report: report["ranks_reporting"] == 4 and "follows" in str(report["notes"]))
    job.finish()
    assert not hub.wait_for("finished")[0]["findings"]


def environment_of(pid):
    with open(f"/proc/{pid}/environ", "rb") as file:
        return file.read()
