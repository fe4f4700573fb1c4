"""Real ranks that end before their time."""

import os
import re
import signal

import pytest

from tests.harness import wait_for
from tests.system.stuck import END, PRELUDE, line_of, only_finding

pytestmark = pytest.mark.job

LOOP = """
        def load_batch(step):
            if step == 20 and rank in {ranks}:
                {fault}  # FAULT
        for step in range(100_000):
            load_batch(step)
            time.sleep(0.01)
            steps(1)
"""
KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def failing(start, fault, *ranks, **options):
    return start(PRELUDE + LOOP.format(ranks=ranks, fault=fault), **options)


@pytest.mark.parametrize("torchrun", [[], None], ids=["torchrun", "no launcher"])
@pytest.mark.parametrize(
    ("fault", "culprit", "manner"),
    [
        ("raise ValueError('bad batch')", 2, "failed with ValueError: bad batch"),
        (KILL, 0, "was ended by SIGKILL"),
        ("sys.exit(3)", 1, "exited with code 3"),
    ],
    ids=["exception", "killed", "exit code"],
)
@pytest.mark.whole_exit
def test_the_first_rank_to_go_is_named_and_not_those_that_follow(start, torchrun, fault, culprit, manner):
    job = failing(start, fault, culprit, torchrun=torchrun, node="a")
    job.wait()
    # A launcher leaves nobody alive to log it, unless the culprit itself has the time.
    is_logged = torchrun is None or "raise" in fault
    finding = only_finding(job, "rank_lost", [culprit], logged=is_logged and "exit" not in fault)
    if is_logged and "exit" in fault:  # the log has the words from before the code came, or from after
        job.wait_for_log("at this rank's own output")
        (said,) = job.said()
        assert said.startswith((f"rank {culprit} (a) {manner}", f"rank {culprit} (a) left the job"))
    assert finding["state"] == "failed"
    assert finding["evidence"]["last_call"][str(culprit)].startswith("ALLREDUCE #19 on world")
    if KERNEL >= (6, 15) or "raise" in fault:  # older ones do not always tell the exit code
        # The code comes only when the process has ended, which may be after the verdict.
        job.wait_for_status(lambda report: report["summary"] == f"rank {culprit} (a) {manner}")
    if "raise" in fault:
        assert finding["where"] == line_of(job, "FAULT") + "in load_batch"


def test_ranks_that_fail_together_tie(start):
    only_finding(failing(start, "raise MemoryError", 1, 3), "rank_lost", [1, 3])


@pytest.mark.parallel
@pytest.mark.smoke
def test_a_death_is_named_while_the_others_notice_nothing(start):
    source = f"""
        if rank == 1:
            {KILL}
        until("never")
    """
    only_finding(start(PRELUDE + source, ranks=3), "rank_lost", [1])


@pytest.mark.usefixtures("capture")
@pytest.mark.parallel
def test_a_rank_with_fewer_batches_that_exits_is_named_with_each_ranks_count(start):
    source = """
        steps(7 if rank == 2 else 10)
        dist.destroy_process_group()
    """
    finding = only_finding(start(PRELUDE + source, ranks=3), "rank_lost", [2])
    assert finding["evidence"]["collectives"] == {"0": 8, "1": 8, "2": 7}
    assert "left the job while the others went on to ALLREDUCE #7" in finding["summary"]


@pytest.mark.parallel
def test_a_rank_that_leaves_when_nobody_needs_it_is_not_lost(start):
    source = """
        pair = dist.new_group([0, 1])
        steps(2)
        while rank != 2 and collexport.status().ranks_reporting == 3:
            time.sleep(0.1)
        if rank != 2:
            steps(2, pair)
            print("state", collexport.status().findings)
        dist.destroy_process_group()
    """
    job = start(PRELUDE + source, ranks=3)
    job.finish()
    assert (job.log.count("()"), job.said()) == (2, [])


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=lambda number: number.name
)
@pytest.mark.whole_exit
def test_a_signal_to_all_ranks_is_stopped_with_no_finding(start, number):
    job = failing(start, "pass")
    ranks = job.wait_for_status(lambda report: report["state"] == "healthy")["ranks"]
    for info in ranks:
        os.kill(info["pid"], number)
    report = job.wait_for_status(lambda report: report["state"] in ("stopped", "failed"))
    assert (report["state"], report["findings"]) == ("stopped", [])


def test_ranks_that_exit_with_0_and_no_clean_up_leave_nothing(start):
    job = start(PRELUDE + "        steps(2); time.sleep(0.2); os._exit(0)", ranks=2, linger_seconds=1000)
    job.finish()
    wait_for(lambda: not job.pids() or (job.status() or {}).get("state") == "failed", "the hub's verdict")
    assert job.said() == []
    assert not job.pids() or KERNEL < (6, 15)  # older ones do not always tell the exit code


def test_a_hang_stays_the_verdict_when_the_job_is_then_killed(start):
    source = """
        if rank == 1:
            until("never")
    """
    job = start(PRELUDE + source + END, ranks=3, hang_after_seconds=1)
    only_finding(job, "hang", [1])
    for process in job.processes:
        process.kill()
    job.wait_for_status(lambda report: report["state"] == "failed")
    only_finding(job, "hang", [1])


def test_a_handler_that_exits_on_a_signal_to_all_ranks_is_stopped_too(start):
    source = """
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        try:
            Path(f"ready-{rank}").touch()
            until("never")
        finally:
            dist.destroy_process_group()
    """
    job = start(PRELUDE + source, ranks=3)
    wait_for(lambda: len(list(job.folder.glob("ready-*"))) == 3, "the handlers")
    for process in job.processes:
        process.terminate()
    report = job.wait_for_status(lambda report: report["state"] in ("stopped", "failed"))
    assert (report["state"], report["findings"]) == ("stopped", [])


@pytest.mark.parallel
def test_the_exception_of_a_spawned_worker_is_shown(start):
    source = """
        import time, torch, torch.distributed as dist, collexport

        def work(rank):
            collexport.enable()
            dist.init_process_group("gloo", rank=rank, world_size=2)
            dist.barrier()
            if rank == 1:
                error = ValueError("bad batch")
                error.__notes__ = ["while loading"]
                raise error
            time.sleep(1000)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    finding = only_finding(start(source, ranks=1), "rank_lost", [1], logged=False)
    assert finding["evidence"]["exception"] == "ValueError: bad batch"
