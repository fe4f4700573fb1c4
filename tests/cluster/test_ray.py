"""A hub with shards on real Ray. That asks the clouds' metadata addresses, so it runs only on our nodes."""

import json
import sys
import urllib.error
import urllib.request
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from collexport.protocol import wire
from tests.harness import Job, verdict, wait_for
from tests.launchers.conftest import framework  # noqa: F401
from tests.system.test_summed_jobs import JOB

pytestmark = pytest.mark.job

RAY = str(Path(sys.executable).with_name("ray"))
SMALL = ("--num-cpus=1", "--object-store-memory=100000000", "--block", "--disable-usage-stats")


class Daemon(Job):
    """One command on a node, with all the processes that it starts."""

    def __init__(self, folder, node, *command, **options):
        self._command = [*node.enter, *command]
        super().__init__(folder, folder, **options)

    def commands(self, script, ranks, torchrun):
        return [(self._command, {})]


@pytest.fixture
def daemon(start, framework):  # noqa: F811
    framework("ray")
    with TemporaryDirectory() as short_path:  # Ray's sockets are in it.
        environment = {"RAY_TMPDIR": short_path, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "ray-secret"}
        daemons = []

        def daemon(node, *command, **options):
            daemons.append(start(node, *command, kind=Daemon, preload=(), env=environment, **options))
            return daemons[-1]

        yield daemon
        for each in daemons:
            each.kill()


def serve_on(daemon, node, address, listen, **settings):
    command = sys.executable, "-m", "collexport", "serve", "--ray", address, "--shards", "2"
    hub = daemon(node, *command, listen=listen, **settings)
    hub.wait_for_log("collexport: serving at")
    return hub


def post(node, url, token):
    def ask():
        request = urllib.request.Request(url, b"", {"Authorization": f"Bearer {token}"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, b""

    return node.within(ask)


def shard_of(node, hub, report, rank, token=""):
    url = f"{hub.url}{wire.SHARD_PATH}?run={report['run_id']}&rank={rank}"
    return wire.Assignment(*json.loads(post(node, url, token)[1]))


def test_a_job_gets_its_verdict_from_two_ray_nodes_and_outlives_the_loss_of_one(cluster, launch, daemon):
    head, worker, one, other = (cluster.add(clock_seconds=1000 * number) for number in range(4))
    address = f"{head.address}:6379"
    first = daemon(
        head, RAY, "start", "--head", f"--node-ip-address={head.address}", "--include-dashboard=false", *SMALL
    )
    first.wait_for_log("This command will now block")
    second = daemon(
        worker, RAY, "start", f"--address={address}", f"--node-ip-address={worker.address}", *SMALL
    )
    second.wait_for_log("This command will now block")
    hub = serve_on(daemon, head, address, f"{head.address}:10074", token="secret")

    job = launch(JOB, on=[one, one, other, other], hub=hub.url, token="secret", window_seconds=20)
    report = job.wait_for_status(lambda report: report["ranks_reporting"] == 4)
    shards = {rank: shard_of(one, hub, report, rank, "secret") for rank in (0, 3)}
    (culprit,) = (rank for rank, shard in shards.items() if shard.url.startswith(f"http://{worker.address}:"))
    url, tokens = shards[culprit].url + wire.SUMS_PATH, ("secret", shards[culprit].token)
    assert [post(one, url, token)[0] for token in tokens] == [401, 400]
    job.tell(f"slow-{culprit}")
    found = [("straggler", [culprit], "blocked")]
    job.wait_for_status(lambda report: verdict(report) == found)

    second.kill()
    report = job.wait_for_status(lambda report: report["ranks_reporting"] == 2)
    assert (report["state"], report["findings"]) == ("unknown", [])
    lost = "ranks 2, 3 (node-d)" if culprit else "ranks 0, 1 (node-c)"
    assert report["summary"].endswith(f"nothing comes from {lost}, as a shard of the hub is down")
    hub.wait_for_log("is back")
    job.wait_for_status(lambda report: (report["ranks_reporting"], verdict(report)) == (4, found))
    job.finish()
    job.wait_for_status(lambda report: report["state"] == "finished")


def test_a_local_ray_stays_on_loopback_and_ends_with_the_hub(cluster, launch, daemon):
    node = cluster.add()
    hub = serve_on(daemon, node, "local", "127.0.0.1:10074")
    listening = [line.split()[3] for line in node.shell("ss -Hltn").splitlines()]
    assert len(listening) > 4
    assert [
        own for own in listening if not own.startswith(("127.0.0.1:", "[::1]:", "[::ffff:127.0.0.1]:"))
    ] == []
    (raylet,) = hub.pids(b"raylet/raylet")
    assert b"RAY_USAGE_STATS_ENABLED=0" in Path(f"/proc/{raylet}/environ").read_bytes()

    job = launch(JOB, on=[node] * 4, hub=hub.url, master="127.0.0.1", window_seconds=12)
    job.tell("slow-3")
    job.wait_for_status(lambda report: verdict(report) == [("straggler", [3], "blocked")])
    job.finish()
    hub.processes[0].terminate()
    assert hub.wait() == [0]
    wait_for(lambda: not hub.pids(), "Ray to end")
