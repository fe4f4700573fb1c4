"""The Flight Recorder dumps that the real backends write when a call times out."""

import pytest

from tests.analysing import analyze
from tests.harness import verdict, wait_for

pytestmark = [pytest.mark.job, pytest.mark.parallel, pytest.mark.usefixtures("only_on_stand_in")]

SOURCE = """
    import datetime, os, time, torch, torch.distributed as dist, accelerator
    from accelerator import RANK, SIZE, tensor, work

    def collective():
        dist.all_reduce(tensor(), group=pair)
        dist.all_reduce(tensor())

    def message():
        dist.send(tensor(), RANK + 1) if RANK % 2 == 0 else dist.recv(tensor(), RANK - 1)
        dist.all_reduce(tensor())

    def batch():
        peers = [(dist.isend, (RANK + 1) % SIZE), (dist.irecv, (RANK - 1) % SIZE)]
        for handle in dist.batch_isend_irecv([dist.P2POp(op, tensor(), peer) for op, peer in peers]):
            handle.wait()
        dist.all_reduce(tensor())

    step = {step}
    os.makedirs("dumps", exist_ok=True)
    accelerator.init()
    pair, _ = dist.new_subgroups(2)
    for _ in range(3):
        step()
    torch.cuda.synchronize()
    time.sleep(1)  # in which the watchdog notes that those have finished
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=5))
    if RANK == 2:
        {fault}
    step()
    time.sleep(600)
"""
# It comes when the others have timed out, and times out itself a step later.
LATE_HOST = "accelerator.until(lambda: len(os.listdir('dumps')) >= 3), time.sleep(2), step()"


@pytest.fixture(autouse=True)
def _short_hang_limit(monkeypatch):
    """The dumps do not show that the job has shortened its timeout."""
    monkeypatch.setenv("COLLEXPORT_HANG_AFTER_SECONDS", "2")


def dumps_of(start, step, fault, ranks):
    env = {"TORCH_FR_DUMP_TEMP_FILE": "dumps/rank_", "TORCH_FR_BUFFER_SIZE": "2000"}
    job = start(SOURCE.format(step=step, fault=fault), ranks=4, env=env)
    folder = job.folder / "dumps"

    def are_whole():
        paths = [folder / f"rank_{rank}" for rank in ranks]
        return all(path.exists() and path.read_bytes().endswith(b".") for path in paths)

    wait_for(are_whole, lambda: f"the dumps:\n{job.log}")
    return folder


@pytest.mark.parametrize("step", ["collective", "message", "batch"])
def test_a_rank_that_comes_too_late_is_named_with_and_without_its_own_dump(start, step):
    folder = dumps_of(start, step, LATE_HOST, ranks=range(4))
    assert [finding[:2] for finding in verdict(analyze(folder))] == [("hang", [2])]
    (folder / "rank_2").unlink()
    assert [finding[:2] for finding in verdict(analyze(folder))] == [("hang", [2])]


def test_a_stuck_kernel_behind_which_all_hosts_have_queued_the_call_accuses_nobody(start):
    report = analyze(dumps_of(start, "collective", "work(3600)", ranks=range(4)))
    assert [finding[:2] for finding in verdict(report)] == [("hang", [])]
