"""A job hangs and then fails, which is when the hub knows most about it."""

import re
import struct
import urllib.request
import zlib

import pytest

from tests.harness import get, wait_for

pytestmark = [pytest.mark.job, pytest.mark.parallel]

VALUE = 31415926
JOB = f"""
    import os, time, torch, torch.distributed as dist, collexport
    from pathlib import Path
    collexport.enable()
    dist.init_process_group("gloo")

    def upload(tensor, password="local-s3cret"):
        while not Path("fail").exists():
            time.sleep(0.02)
        raise ValueError("planted")

    dist.all_reduce(tensor := torch.tensor([{VALUE}, {VALUE}]), dist.ReduceOp.MAX)
    if dist.get_rank() == 1:
        while not collexport.status().ranks:
            time.sleep(0.02)
        Path("token").write_text(collexport.probe.lifecycle._monitor.senders[-1]._link.address.token)
        upload(tensor)
    dist.all_reduce(tensor)
"""


@pytest.mark.smoke
def test_no_route_and_no_recording_has_values_variables_tokens_or_the_environment(start):
    settings = {"read_token": "read-s3cret", "token": "rank-s3cret", "hang_after_seconds": 1}
    job = start(JOB, ranks=2, env={"CLOUD_KEY": "variable-s3cret"}, **settings)
    paths = ["/", "/status", "/jobs", "/metrics", "/healthz", "/openapi.json", "/page.json?job=job"]
    headers = {"Authorization": "Bearer read-s3cret"}

    def read(path):
        return get(urllib.request.Request(job.url + path, headers=headers)) or ""

    wait_for(lambda: "in upload" in read("/status"), "the hang")
    given = [read(path) for path in paths]
    job.tell("fail")
    wait_for(lambda: "ValueError: planted" in read("/status"), "the failure")
    given += [read(path) for path in paths]
    assert all(given)
    # Every user of the node may read the metrics.
    assert not re.search(
        r"upload|job\.py|ValueError|planted", "".join(given[paths.index("/metrics") :: len(paths)])
    )

    def recorded():
        files = [path for path in job.folder.glob("recordings/*/*") if path.suffix in (".gz", ".json")]
        unzip = {".gz": lambda data: zlib.decompressobj(31).decompress(data), ".json": bytes}
        return b"".join(unzip[path.suffix](path.read_bytes()) for path in files)

    wait_for(lambda: b'"farewell":["failed"' in recorded(), "the recording")
    everything = "".join(given).encode() + recorded()
    for secret in (b"s3cret", (job.folder / "token").read_bytes(), struct.pack("<q", VALUE)):
        assert secret not in everything
    assert not re.search(rb"(?<![\d.])%d(?!\d)" % VALUE, everything)
