import functools
import subprocess

import pytest

from tests.cluster.nodes import NAMESPACES, Cluster, ClusterJob


@pytest.fixture
def cluster(tmp_path, program):
    """Skips where there is no right to make namespaces, also in CI."""
    program("tc", "install Debian's iproute2")
    program("nft", "install Debian's nftables")
    trial = [
        "unshare",
        *NAMESPACES,
        "--fork",
        "sh",
        "-ec",
        "mount -t tmpfs x /dev/shm; ip link add type veth",
    ]
    if (done := subprocess.run(trial, capture_output=True, text=True)).returncode:
        pytest.skip(f"nodes need the right to make namespaces and veths, as root has: {done.stderr.strip()}")
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture
def launch(cluster, start):
    return functools.partial(start, kind=ClusterJob)
