"""Flight Recorder dumps that real gloo ranks have written, with no collexport in the job."""

import os
import shutil
import time

import pytest

from tests.analysing import analyze
from tests.fork_server import TORCH
from tests.harness import Job, verdict

pytestmark = [pytest.mark.job, pytest.mark.parallel]

# Rank 3 stops. Rank 2 then waits for it in their pair, and ranks 0 and 1 for both.
SOURCE = """
    import contextlib, datetime, os, time, torch, torch.distributed as dist
    from pathlib import Path
    from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json

    def dump(moment):
        for name, content in ((moment, _dump_fr_trace()), (f"{moment}-json", _dump_fr_trace_json())):
            Path(name).mkdir(exist_ok=True)
            Path(name, f"trace_{rank}").write_bytes(content)
        while len(list(Path(name).iterdir())) < 4:
            time.sleep(0.05)

    dist.init_process_group("gloo")
    rank, pairs = dist.get_rank(), [dist.new_group([0, 1]), dist.new_group([2, 3])]
    dist.all_gather([torch.ones(2) for _ in range(4)], torch.ones(2))
    for group in (pairs[rank // 2], None):
        dist.all_reduce(torch.ones(4), group=group)
    while b'"retired":false' in _dump_fr_trace_json():  # gloo marks a call a moment after it has returned
        time.sleep(0.01)
    dump("sound")

    # gloo lists no send or receive, so no dump shows that these ranks wait.
    unanswered = dist.irecv(torch.ones(1), rank ^ 1, tag=7)
    dump("receiving")

    group = [None, None, pairs[1], None][rank]
    if rank != 3:
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=TIMEOUT), group)
        work = dist.all_reduce(torch.ones(4), group=group, async_op=True)
        with contextlib.suppress(RuntimeError):
            if TIMEOUT < 60:
                work.wait()
    dump("stuck")
    os._exit(0)
"""


@pytest.fixture(scope="module", params=[1, 600], ids=["after the timeout", "while they wait"])
def dumps(request, tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("job"), SOURCE.replace("TIMEOUT", str(request.param)), preload=TORCH)
    try:
        job.finish()
    finally:
        job.kill()
    return job.folder


@pytest.fixture(params=["", "-json"])
def without(request, dumps, tmp_path):
    def without(moment, rank=None):
        folder = dumps / f"{moment}{request.param}"
        copy = shutil.copytree(folder, tmp_path / "copy", ignore=lambda *_: [f"trace_{rank}"])
        for path in copy.iterdir():  # as if they were taken after the hang limit
            os.utime(path, (time.time() + 100,) * 2)
        return analyze(copy)

    return without


@pytest.mark.parametrize("missing", [None, 3])
def test_the_rank_that_stopped_is_named(without, missing):
    assert verdict(without("stuck", missing)) == [("hang", [3], "unknown")]


@pytest.mark.parametrize("missing", [None, 3])
def test_a_sound_job_has_no_finding(without, missing):
    report = without("sound", missing)
    assert (report["state"], report["findings"], report["world_size"]) == ("unknown", [], 4)


def test_a_job_that_waits_in_receives_is_not_called_healthy(without):
    report = without("receiving")
    assert (report["state"], report["findings"]) == ("unknown", [])
