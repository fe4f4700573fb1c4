"""How a job gets its hub, and when that ends."""

import os
import re
import signal
import socket
import sys
import urllib.request

import pytest

from collexport.protocol.wire import network_id
from tests.harness import free_port, get, get_json, wait_for
from tests.hub.endpoint import SECRET, Endpoint
from tests.system.stuck import END, PRELUDE

pytestmark = pytest.mark.job

JOB = """
    import os, time, torch, torch.distributed as dist, collexport
    from pathlib import Path
    collexport.enable()
    # torchrun's store outlives a restart, and gloo would read its own stale keys there.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
    stop = torch.zeros(1)
    while not stop.item():
        time.sleep(0.02)
        dist.all_reduce(stop.fill_(Path("stop").exists()))
        if rank == 1 and attempt == "0" and Path("crash").exists():
            raise ValueError("planted")
    dist.destroy_process_group()
"""


def all_report(report):
    return report["ranks_reporting"] == 2


def test_after_a_failure_the_hub_lingers_until_the_next_job_takes_its_port(start):
    first = start(JOB, ranks=2, linger_seconds=1000)
    failed = first.wait_for_status(all_report)
    first.tell("crash")
    first.wait()
    first.wait_for_status(lambda report: report["state"] == "failed")

    second = start(JOB, ranks=2, listen=first.url.removeprefix("http://"))
    second.wait_for_status(lambda report: all_report(report) and report["run_id"] != failed["run_id"])
    wait_for(lambda: not first.pids(), "the old hub to end")
    assert second.said() == []


def test_after_sigkill_of_all_ranks_the_state_is_failed_and_lingering_has_an_end(start):
    job = start(JOB, ranks=2, linger_seconds=4)
    job.wait_for_status(all_report)
    for process in job.processes:
        process.kill()
    job.wait_for_status(lambda report: report["state"] == "failed")
    wait_for(lambda: not job.pids(), "the hub to end")


def test_a_job_that_ends_before_its_hub_has_loaded_leaves_nothing(start):
    source = """
        import torch.distributed as dist, collexport
        collexport.enable()
        dist.init_process_group("gloo")
        dist.barrier()
    """
    job = start(source, ranks=2, linger_seconds=1000)
    job.finish()
    wait_for(lambda: not job.pids(), "the hub to end")
    assert job.lines() == []


def test_an_elastic_restart_is_monitored_at_the_same_address(start):
    job = start(JOB, ranks=2, torchrun=["--max-restarts=1"])
    job.wait_for_status(all_report)
    job.tell("crash")
    job.wait_for_status(lambda report: (report["attempt"], report["state"]) == (1, "healthy"))
    assert re.search(
        r'collexport_finding{.*"rank_lost".*rank="1",training_job="job-\w+"} 1', get(f"{job.url}/metrics")
    )
    job.finish()
    wait_for(lambda: not job.pids(), "the hub to end")


def test_ranks_pass_over_a_key_that_an_earlier_run_left_in_the_store(start):
    stale = f"""
    store = dist.PrefixStore(attempt, store)
    if rank == 1:
        store.set("0//collexport/hub", "http://127.0.0.1:{free_port()} old-token {network_id()}")
    store.wait(["0//collexport/hub"])
    if rank == 0:
        collexport.disable()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    while rank == 1 and "takes no events" not in collexport.status().summary:
        time.sleep(0.02)
    dist.barrier()
    collexport.enable()
    """
    job = start(re.sub(r"\n    dist.init_process_group.*", stale, JOB), ranks=2)
    job.wait_for_status(all_report)
    assert job.said() == []


@pytest.mark.parametrize("holder", ["another program", "a running job"])
@pytest.mark.parallel
def test_a_taken_port_gives_a_free_one_and_the_log_says_which(start, holder):
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = f"127.0.0.1:{other.getsockname()[1] if holder == 'another program' else free_port()}"
        if holder == "a running job":
            start(JOB, ranks=2, listen=address, job="first").wait_for_status(all_report)
        job = start(JOB, ranks=2, listen=address, job="second")
        job.wait_for_log("is taken")
        assert get_json(re.search(r"http://\S+", job.log)[0])["job"] == "second"
        assert holder == "another program" or job.status()["job"] == "first"


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_made_by_multiprocessing_are_monitored_and_leave_nothing(start, method):
    source = f"""
        import os, time, torch.distributed as dist, torch.multiprocessing as mp, collexport
        collexport.enable()

        def rank_main(rank):
            dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
            while collexport.status().ranks_reporting < 2:
                time.sleep(0.05)
            dist.barrier()

        if __name__ == "__main__":
            mp.start_processes(rank_main, nprocs=2, start_method="{method}")
    """
    job = start(source, ranks=1, linger_seconds=1000)
    job.finish()
    wait_for(lambda: not job.pids(), "the hub to end")
    assert job.lines() == []


@pytest.mark.smoke
def test_a_job_can_use_a_hub_that_is_already_running(start, serve):
    address = f"127.0.0.1:{free_port()}"
    serve(
        sys.executable, "-m", "collexport", "serve", "--listen", address, env={"COLLEXPORT_TOKEN": "secret"}
    )
    wait_for(lambda: get(f"http://{address}/healthz"), "the hub")

    refused = start(JOB, ranks=2, hub=f"http://{address}", token="wrong")
    refused.wait_for_log("set COLLEXPORT_TOKEN")
    refused.finish()

    job = start(JOB, ranks=2, hub=f"http://{address}", token="secret")
    job.wait_for_status(lambda report: report["state"] == "healthy")
    assert job.pids(b"collexport.hub") == []
    job.finish()
    job.wait_for_status(lambda report: report["state"] == "finished")


def scrape_as_prometheus(job):
    request = urllib.request.Request(
        f"{job.url}/metrics", headers={"X-Prometheus-Scrape-Timeout-Seconds": "10"}
    )
    return get(request) or ""


def test_a_hub_that_prometheus_scrapes_stays_until_the_finish_is_seen_and_removes_its_target(start, tmp_path):
    job = start(JOB, ranks=2, file_sd_dir=tmp_path / "targets")
    job.wait_for_status(all_report)
    (target,) = (tmp_path / "targets").iterdir()
    assert job.url.removeprefix("http://") in target.read_text()
    assert scrape_as_prometheus(job)
    job.finish()
    wait_for(lambda: (get_json(f"{job.url}/jobs")["jobs"][0]["silence_seconds"]) > 5, "the usual end to pass")
    assert 'collexport_job_state{state="finished",training_job="job"} 1' in scrape_as_prometheus(job)
    wait_for(lambda: not job.pids(), "the hub to end")
    assert (list(target.parent.iterdir()), job.said()) == ([], [])


def test_sigterm_to_job_and_hub_leaves_a_stopped_run_and_no_target(start, tmp_path):
    job = start(JOB, ranks=2, file_sd_dir=tmp_path / "targets", linger_seconds=1000)
    job.wait_for_status(all_report)
    for pid in job.pids():
        os.kill(pid, signal.SIGTERM)
    wait_for(lambda: not job.pids(), "the hub to end")
    (report,) = job.folder.glob("recordings/*/report.json")
    assert '"state": "stopped"' in report.read_text()
    assert list((tmp_path / "targets").iterdir()) == []


def test_a_folder_that_cannot_be_written_gives_one_warning(start, tmp_path):
    (tmp_path / "file").touch()
    job = start(JOB, ranks=2, file_sd_dir=tmp_path / "file" / "targets")
    job.wait_for_log("Set COLLEXPORT_FILE_SD_DIR")
    job.finish()
    assert len(job.said()) == 1


def test_a_failure_reaches_the_webhook_before_a_hub_that_does_not_linger_ends(start):
    source = JOB.replace('Path("crash").exists()', "True")
    with Endpoint() as endpoint:
        job = start(source, ranks=2, torchrun=[], linger_seconds=0, webhook=endpoint.url)
        job.wait()
        wait_for(lambda: not job.pids(), "the hub to end")
    assert [(post["kind"], post["ranks"]) for post in endpoint.posts] == [("rank_lost", [1])]
    assert not [
        path for path in job.folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ]


@pytest.mark.parallel
def test_after_a_clean_finish_the_hub_stays_for_a_webhook_that_has_asked_it_to_wait(start):
    source = """
        dist.send(torch.ones(4), 1) if rank == 0 else dist.recv(torch.ones(4, dtype=torch.int32), 0)
    """
    with Endpoint(429, 200, retry_after="5") as endpoint:
        job = start(PRELUDE + source + END, ranks=2, webhook=endpoint.url)
        wait_for(lambda: endpoint.posts, "the first try")
        job.finish()
        wait_for(lambda: not job.pids(), "the hub to end")
    assert [post["kind"] for post in endpoint.posts] == ["mismatch"] * 2


def test_ranks_leave_a_replaced_hub_also_if_its_successor_cannot_ask_for_its_port(start):
    source = """
        import time, torch.distributed as dist, collexport
        collexport.enable(job="first")
        dist.init_process_group("gloo")
        while collexport.status().ranks_reporting < 2:
            time.sleep(0.05)
        dist.barrier()
        for rank in (1, 0):  # so rank 1 finds the old hub in the store
            if dist.get_rank() == rank:
                collexport.disable()
                collexport.enable(job="second")
                while not collexport.status().run_id:
                    time.sleep(0.05)
            dist.barrier()
        while rank == dist.get_rank() and collexport.status().ranks_reporting < 2:
            time.sleep(0.05)
        dist.barrier()
        dist.destroy_process_group()
    """
    start(source, ranks=2, listen="127.0.0.1:0").finish()
