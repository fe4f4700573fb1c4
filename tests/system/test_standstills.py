"""Real ranks that hang outside any call, or in the clean-up after an exception, and how their jobs end."""

import os
import signal

import pytest

from tests.harness import Job, verdict, wait_for
from tests.system.stuck import PRELUDE, line_of, only_finding
from tests.system.test_shared_hub import Hub, nginx  # noqa: F401

pytestmark = [pytest.mark.job, pytest.mark.parallel]

JOINING = """
    import datetime, os, time, torch.distributed as dist, collexport
    from pathlib import Path
    collexport.enable()
    while os.environ["RANK"] == os.environ["LATE"] and not Path("go").exists():
        time.sleep(0.05)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=100))
    while not Path("stop").exists():
        time.sleep(0.05)
"""


@pytest.mark.parametrize(
    ("late", "torchrun", "is_shared"),
    [(2, None, False), (0, [], False), (0, None, True)],
    ids=["the last", "rank 0 under torchrun", "rank 0 on a shared hub"],
)
def test_a_rank_that_has_not_joined_is_named_until_it_has(start, serve, late, torchrun, is_shared):
    hub = {"hub": Hub(serve).url} if is_shared else {}
    job = start(JOINING, ranks=3, torchrun=torchrun, env={"LATE": str(late)}, hang_after_seconds=2, **hub)
    job.wait_for_log(f"collexport: rank {late} has not joined")
    assert verdict(job.wait_for_status(lambda report: report["state"] == "hung")) == [
        ("hang", [late], "unknown")
    ]
    job.tell("go")
    job.wait_for_status(lambda report: report["ranks_reporting"] == 3 and not report["findings"])
    job.finish()


def test_ranks_that_all_wait_for_a_lock_hang_with_their_stack(start):
    source = """
        from torch.utils.file_baton import FileBaton
        steps(3)
        FileBaton("job.py").wait()  # LOCK
    """
    job = start(PRELUDE + source, ranks=2, hang_after_seconds=2)
    finding = only_finding(job, "hang", [])
    assert (finding["state"], finding["where"]) == ("hung", line_of(job, "LOCK") + "in <module>")
    assert "file_baton.py" in job.log


def test_a_rank_whose_exit_handler_blocks_hangs_and_keeps_no_hub_alive(start):
    source = """
        import atexit, threading
        def finish_logger():
            rank == 0 and threading.Event().wait()  # LOGGER
        atexit.register(finish_logger)
    """
    job = start(
        source + PRELUDE + "        steps(1); dist.destroy_process_group()",
        ranks=2,
        hang_after_seconds=2,
        linger_seconds=3,
    )
    assert only_finding(job, "hang", [0])["where"].startswith(line_of(job, "LOGGER"))
    wait_for(lambda: not job.pids(b"collexport.hub"), "the hub to end")
    assert len(job.said()) == 1


@pytest.mark.usefixtures("capture")
@pytest.mark.parametrize(("clean_up", "kind"), [("dist.barrier()", "mismatch"), ("until('never')", "hang")])
def test_an_exception_that_its_clean_up_hides_is_shown(start, clean_up, kind):
    source = f"""
        try:
            steps(3)
            if rank == 1:
                raise ValueError("bad sample")  # RAISE
            steps(1)
        finally:
            {clean_up}
    """
    job = start(PRELUDE + source, ranks=2, hang_after_seconds=2)
    summary = only_finding(job, kind, [1])["summary"]
    assert f"rank 1 is handling ValueError: bad sample, raised at {line_of(job, 'RAISE')}" in summary


def test_a_stuck_side_thread_is_shown_and_a_copy_of_the_world_is_called_so(start):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        def write():
            rank == 1 and threading.Event().wait()  # WRITE
            steps(1, group)
        group = dist.new_group(range(size))
        ThreadPoolExecutor(1).submit(write).result()
    """
    job = start(PRELUDE + source, ranks=2, hang_after_seconds=2)
    assert only_finding(job, "hang", [1])["evidence"]["collective"] == "ALLREDUCE #0 on world"
    assert line_of(job, "WRITE") in job.log.partition("stack of rank 1, thread ThreadPoolExecutor")[2]


@pytest.mark.usefixtures("capture")
def test_a_mismatch_among_thousands_of_shapes_is_found_although_the_hub_stalls(start):
    source = """
        Path(f"ready-{rank}").touch()
        until("go")
        for n in range(5000):
            dist.all_reduce(torch.ones(1 + n, dtype=torch.int32 if (n, rank) == (900, 1) else torch.float32))
        Path(f"done-{rank}").touch()
        until("stop")
    """
    job = start(PRELUDE + source, ranks=2)
    wait_for(lambda: len(list(job.folder.glob("ready-*"))) == 2, "the ranks")
    os.kill(hub := job.hub_pid(), signal.SIGSTOP)
    job.tell("go")
    wait_for(lambda: len(list(job.folder.glob("done-*"))) == 2, "the calls")
    os.kill(hub, signal.SIGCONT)
    (finding,) = job.wait_for_status(lambda report: report["findings"])["findings"]
    assert (finding["kind"], finding["evidence"]["field"]) == ("mismatch", "dtypes")


def ending(job: Job):
    return job.wait_for_status(lambda report: report["state"] in ("finished", "failed", "stopped"))


@pytest.mark.parametrize("is_handled", [False, True], ids=["by default", "killed after its handler"])
def test_a_shared_hub_knows_a_stop_by_sigterm(start, serve, is_handled):
    source = f"""
        {is_handled} and signal.signal(signal.SIGTERM, lambda *_: None)
        Path(f"ready-{{rank}}").touch()
        until("never")
    """
    job = start(PRELUDE + source, ranks=2, hub=Hub(serve).url)
    wait_for(lambda: len(list(job.folder.glob("ready-*"))) == 2, "the handlers")
    for process in job.processes:
        process.terminate()
    if is_handled:
        for _ in range(3):  # each rank sends a batch in that time
            seen = job.status()["generated_at"]
            job.wait_for_status(lambda report, seen=seen: report["generated_at"] != seen)
        for process in job.processes:
            process.kill()
    assert job.wait() == [-signal.SIGKILL if is_handled else -signal.SIGTERM] * 2
    assert (ending(job)["state"], ending(job)["findings"], job.lines()) == ("stopped", [], [])


@pytest.mark.parametrize("is_encrypted", [False, True], ids=["http", "https"])
def test_a_shared_hub_learns_an_exit_code_after_the_group_is_destroyed(start, serve, request, is_encrypted):
    hub = Hub(serve, token="secret")
    _, url, env = request.getfixturevalue("nginx")(hub) if is_encrypted else (None, None, {})
    source = """
        dist.barrier()
        dist.destroy_process_group()
        raise SystemExit(rank)
    """
    job = start(PRELUDE + source, ranks=2, hub=f"{url}/plain" if url else hub.url, token="secret", env=env)
    assert job.wait() == [0, 1]
    (report,) = hub.wait_for("failed")
    assert report["summary"].endswith("exited with code 1")
