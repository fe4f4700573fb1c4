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
