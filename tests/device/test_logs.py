"""The log that the real backend and torchrun write when a call times out, with no collexport in the job."""

import pytest

from tests.analysing import analyze
from tests.harness import ROOT, verdict

pytestmark = [pytest.mark.job, pytest.mark.usefixtures("only_on_stand_in")]


def test_a_rank_that_does_not_come_is_named(start):
    env = {"TORCH_FR_DUMP_TEMP_FILE": "dump_", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
    job = start(ROOT / "tests" / "jobs" / "unmonitored.py", "nccl", "sleep", ranks=4, torchrun=[], env=env)
    assert job.wait() == [1]
    assert verdict(analyze(job.folder / "log")) == [("hang", [2], "unknown")]
