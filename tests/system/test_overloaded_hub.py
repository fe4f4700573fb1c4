"""A real job on a hub that may take far fewer events than it makes."""

import sys

import pytest

from tests.harness import free_port, get, get_json, wait_for

pytestmark = pytest.mark.job

HUB = """
from collexport.analysis.downsampling import controller
controller.ALLOWANCE, controller.STORED_RATIO, controller.SURE_FACTOR = 5000, 0.02, 1e-9
from collexport.cli.main import main
main()
"""
JOB = """
    import time, torch, torch.distributed as dist, collexport
    from pathlib import Path
    collexport.enable()
    dist.init_process_group("gloo")
    rank, stop, calls = dist.get_rank(), torch.zeros(1), 0
    while not (stop.item() and rank == 1):
        time.sleep(0.002)
        dist.all_reduce(stop.fill_(not stop.item() and Path("hang").exists()))
        calls += 1
        if calls % 200 == 0 and rank == 0:
            Path("calls.new").write_text(str(calls))
            Path("calls.new").replace("calls")
    time.sleep(1000)
"""


@pytest.mark.alone
def test_ranks_send_only_slices_when_asked_and_a_hang_is_still_found(serve, start):
    url = f"http://{(address := f'127.0.0.1:{free_port()}')}"
    serve(sys.executable, "-c", HUB, "serve", "--listen", address)
    wait_for(lambda: get(f"{url}/healthz"), "the hub")
    job = start(JOB, ranks=2, hub=url, hang_after_seconds=2)

    def has_left_out_calls():
        made = int((job.folder / "calls").read_text()) if (job.folder / "calls").exists() else 0
        report = get_json(f"{url}/status")
        is_noted = any("The ranks send those of the same" in note for note in report["notes"])
        return is_noted and report["ranks"][0]["collectives"] < made - 1000

    wait_for(has_left_out_calls, "slices")
    (job.folder / "hang").touch()
    (finding,) = wait_for(
        lambda: [f for f in get_json(f"{url}/status")["findings"] if f["kind"] == "hang"], "the hang"
    )
    assert finding["ranks"] == [1]
    assert [info["dropped"] for info in get_json(f"{url}/status")["ranks"]] == [0, 0]
