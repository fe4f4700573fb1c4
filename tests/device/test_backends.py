"""NCCL's backends under each of their names."""

import subprocess
import sys

import pytest

from tests.harness import verdict

pytestmark = [pytest.mark.job, pytest.mark.parallel]

SOURCE = """
    import torch.distributed as dist, accelerator, calls, collexport
    ends = []
    collexport.hooks.register_collective_end_hook(ends.append)
    collexport.enable()
    accelerator.init()
    for _ in range(3):
        calls.synchronous()
    accelerator.until(lambda: len(ends) == 3)
    assert None not in [status.duration for status in ends]
    accelerator.until(lambda: False)
"""


def is_available(name):
    source = f"import torch.distributed as dist; raise SystemExit(not dist.is_backend_available({name!r}))"
    return subprocess.run([sys.executable, "-c", source]).returncode == 0


@pytest.mark.usefixtures("only_on_stand_in")  # NCCL itself would not start
@pytest.mark.parametrize("name", ["nccl", "nccl2", "nccl-lazy", "nccl-legacy"])
def test_a_backend_is_timed_and_its_interface_is_checked(start, capture, name):
    if not is_available(name):
        pytest.skip(f"this torch has no {name}")
    job = start(SOURCE, env={"BACKEND": name, "NCCL_SOCKET_IFNAME": "nonesuch"})
    report = job.wait_for_status(lambda report: [rank["collectives"] for rank in report["ranks"]] == [3, 3])
    assert {(rank["capture"], rank["timing"]) for rank in report["ranks"]} == {(capture, "device")}
    assert verdict(report) == [("network_config", [0, 1], "unknown")]
    assert "NCCL_SOCKET_IFNAME" in report["findings"][0]["summary"]
    assert "Traceback" not in job.log
