"""A GPU's own account, from the stand-in for NVML beside that for CUDA."""

import pytest

from tests.agent.nvml import HEAT, Nvml
from tests.device import machine
from tests.harness import verdict

pytestmark = [pytest.mark.job, pytest.mark.alone, pytest.mark.usefixtures("only_on_stand_in")]

CULPRITS_GPU = "GPU-00000000-0000-0000-0000-000000000004"


def test_a_throttled_gpu_is_named_as_such(train, culprit, tmp_path):
    nvml = Nvml(tmp_path / "nvml")
    nvml.set(CULPRITS_GPU, megahertz=1110, reasons=HEAT, celsius=92)
    job = train("ddp", "slow", env=nvml.variables(machine.variables()["LD_LIBRARY_PATH"]))
    report = job.wait_for_status(lambda report: any(f["cause"] != "unknown" for f in report["findings"]))
    assert verdict(report) == [("straggler", [culprit], "hardware")]
    job.wait_for_log("of its time: its GPU is throttled by heat (1,110 MHz; the others 1,980).")
