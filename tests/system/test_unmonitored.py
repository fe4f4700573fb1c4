"""A real job that ran without collexport, judged by its traces and by its log alone."""

import pytest

from tests.analysing import analyze
from tests.harness import ROOT, verdict

pytestmark = pytest.mark.job


def test_a_slow_loader_and_then_a_hang(start):
    job = start(ROOT / "tests" / "jobs" / "unmonitored.py", "gloo", "loader", "sleep", torchrun=[])
    assert job.wait() == [1]
    assert verdict(analyze(job.folder / "loader")) == [("straggler", [2], "data_loading")]
    assert verdict(analyze(job.folder / "log")) == [("hang", [2], "unknown")]


def test_calls_on_a_group_that_torch_distributed_did_not_make_are_said_to_be_unseen(start):
    source = """
        import os, time, torch, torch.distributed as dist, collexport
        collexport.enable()
        dist.init_process_group("gloo")
        store, rank = dist.FileStore("own-store", 2), dist.get_rank()
        group = dist.ProcessGroup(store, rank, 2)  # as torchft makes its groups
        group._set_default_backend(gloo := dist.ProcessGroup.BackendType.GLOO)
        group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, 2))
        group.allreduce([total := torch.ones(1)]).wait()
        assert total.item() == 2
        while not os.path.exists("stop"):
            time.sleep(0.05)
    """
    job = start(source, ranks=2)
    note = (
        "Some calls of ranks 0, 1 are not seen, since they go through a group that torch.distributed did not"
    )
    job.wait_for_status(lambda report: any(each.startswith(note) for each in report["notes"]))
    job.finish()
