"""Jobs on several nodes, with no setting of ours but a shorter window."""

import json
import re
import sys

import pytest

from tests.analysing import analyze
from tests.harness import TRAIN, verdict, wait_for

pytestmark = pytest.mark.job

STEPS = """
    import json, os, time
    from pathlib import Path
    import collexport
    import torch, torch.distributed as dist

    collexport.enable()
    dist.init_process_group("gloo", os.environ.get("MEET"), rank=int(os.environ["RANK"]),
                            world_size=int(os.environ["WORLD_SIZE"]))
    rank, gradients, going = dist.get_rank(), torch.zeros(100_000), True
    while going:
        time.sleep(0.05)
        if str(rank) in os.environ.get("SLOW", "") and Path("fault").exists():
            time.sleep(0.05)
        if rank == 1 and (crash := Path("crash")).exists():
            crash.unlink()
            raise ValueError("planted")
        gradients[0] = Path("stop").exists()
        dist.all_reduce(gradients)
        going = not gradients[0]
    Path(f"result-{rank}.json").write_text(json.dumps(collexport.status().to_dict()))
"""


def is_healthy(report):
    return report["state"] == "healthy"


def has_finding(report):
    return report["findings"]


@pytest.mark.parametrize("ahead", [(1000, 0), (0, 1000)])
def test_a_gc_straggler_on_the_second_node_with_the_clocks_far_apart(cluster, launch, ahead):
    nodes = [cluster.add(clock_seconds=seconds) for seconds in ahead]
    clocks = [
        float(node.run(sys.executable, "-c", "import time; print(time.monotonic())").stdout) for node in nodes
    ]
    assert abs(clocks[0] - clocks[1]) == pytest.approx(1000, abs=100)
    on = [node for node in nodes for _ in range(2)]
    job = launch(TRAIN, "--fault", "hoard", "--culprit", 3, on=on, window_seconds=20)
    report = job.wait_for_status(has_finding)
    assert (verdict(report), report["findings"][0]["nodes"]) == ([("straggler", [3], "gc")], ["node-b"])
    assert report["summary"].startswith("rank 3 (node-b) costs")
    assert [rank["node"] for rank in report["ranks"]] == ["node-a", "node-a", "node-b", "node-b"]


def test_ranks_that_are_late_together_are_their_node(cluster, launch):
    a, b = cluster.add(), cluster.add(clock_seconds=7200)
    job = launch(STEPS, on=[a, a, b, b], env={"SLOW": "2,3"}, window_seconds=20)
    job.tell("fault")
    report = job.wait_for_status(lambda report: ("straggler", [2, 3], "blocked") in verdict(report))
    assert report["summary"].startswith("the whole node node-b (ranks 2, 3) costs")


def test_a_link_that_is_slowed_under_a_running_job(cluster, launch):
    a, b = cluster.add(), cluster.add(clock_seconds=1000)
    job = launch(STEPS, on=[a, a, b, b], window_seconds=20)
    job.wait_for_status(is_healthy)
    b.shell("tc qdisc add dev eth0 root tbf rate 50mbit burst 32kb latency 400ms")
    report = job.wait_for_status(has_finding)
    assert [finding["kind"] for finding in report["findings"]] == ["slow_transfer"]


@pytest.mark.parametrize("way", ["its name is loopback", "localhost", "a file"])
def test_ranks_find_a_hub_whose_node_reaches_the_store_by_loopback(cluster, launch, tmp_path, way):
    a, b = cluster.add(resolves_to="127.0.1.1"), cluster.add()
    with b.hosts.open("a") as hosts:
        hosts.write(f"{a.address} {a.name}\n")
    meet = {"MEET": f"file://{tmp_path}/store"} if way == "a file" else {}
    each = [{"MASTER_ADDR": "localhost"} if way == "localhost" else {}, {}]
    job = launch(STEPS, on=[a, b], master=a.name, each=each, env={"GLOO_SOCKET_IFNAME": "eth0", **meet})
    report = job.wait_for_status(is_healthy)
    assert (report["ranks_reporting"], job.said()) == (2, [])


def test_a_job_on_one_node_opens_no_port_to_others_and_may_use_loopback(cluster, launch):
    node = cluster.add(resolves_to="127.0.1.1")
    job = launch(STEPS, on=[node, node], master="localhost", env={"NCCL_SOCKET_IFNAME": "unused0"})
    job.wait_for_status(is_healthy)
    ours = [
        line.split()[3] for line in node.shell("ss -Hltnp").splitlines() if f"pid={job.hub_pid()}," in line
    ]
    assert [address.partition(":")[0] for address in ours] == ["127.0.0.1"] * 2
    assert job.said() == []


def test_a_firewall_before_the_hub_gives_one_warning_and_no_harm(cluster, launch):
    a, b = cluster.add(), cluster.add()
    # The hub's address is the one that leads to the store; gloo keeps to another.
    a.shell("ip address add 10.7.0.100/32 dev eth0")
    a.drop("iif eth0 ip daddr 10.7.0.100 tcp dport != 29500")
    job = launch(STEPS, on=[a, b, b], master="10.7.0.100")
    job.wait_for_log("Open TCP port")
    report = job.wait_for_status(lambda report: report["state"] == "unknown")
    assert report["summary"] == "only 1 of 3 ranks report: nothing comes from ranks 1, 2"
    assert report["findings"] == []
    assert [own["state"] for own in job.finish()[1:]] == ["unknown"] * 2
    (warning,) = job.said()
    assert re.search(r"hub at http://10.7.0.100:(\d+) .* Open TCP port \1 on 10.7.0.100", warning)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("loopback", "on node-b, gloo will use lo (127.0.1.1)"),
        (
            "no route",
            "on node-b, gloo will use eth1 (10.200.0.1), to which rank 0 on eth0 (10.7.0.1) has no route",
        ),
    ],
)
def test_a_mistake_is_logged_and_reported_although_the_ranks_never_connect(cluster, launch, mistake, words):
    a, b = cluster.add(), cluster.add(resolves_to="127.0.1.1")
    cluster.plug(b, "eth1", "10.200.0.1/24")
    # Whichever side calls the other, the call is lost.
    b.drop("iif lo")
    own = {"GLOO_SOCKET_IFNAME": "eth1"} if mistake == "no route" else {}
    job = launch(STEPS, on=[a, b], each=[{}, own])
    job.wait_for_log(words)
    report = job.wait_for_status(has_finding)
    assert (verdict(report), report["findings"][0]["nodes"]) == (
        [("network_config", [1], "unknown")],
        ["node-b"],
    )
    assert report["state"] != "healthy"


def test_a_certain_mistake_is_logged_even_before_the_other_ranks_come(cluster, launch):
    node = cluster.add()
    job = launch(STEPS, on=[node], each=[{"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "eth7"}])
    job.wait_for_log("there is no eth7")
    assert "Fix: Set GLOO_SOCKET_IFNAME=eth0." in job.log
    assert job.processes[0].poll() is None


def test_a_docker_bridge_is_reported_in_a_job_that_runs_and_nothing_is_changed(cluster, launch):
    a, b = cluster.add(), cluster.add(interface="docker0")
    job = launch(STEPS + '    assert os.environ["GLOO_SOCKET_IFNAME"] == ""\n', on=[a, b])
    report = job.wait_for_status(lambda report: report["findings"] and report["ranks"][1]["collectives"] > 5)
    assert (report["state"], verdict(report)) == ("degraded", [("network_config", [1], "unknown")])
    job.finish()
    (folder,) = (job.folder / "recordings").iterdir()
    wait_for(
        lambda: json.loads((folder / "report.json").read_text())["state"] == "finished", "the last report"
    )
    assert verdict(analyze(folder)) == verdict(report)


def test_an_elastic_restart_after_a_failure_on_the_second_node(cluster, launch):
    a, b = cluster.add(), cluster.add(clock_seconds=1000)
    for node, other in ((a, b), (b, a)):
        with node.hosts.open("a") as hosts:
            hosts.write(f"{other.address} {other.name}\n")
    elastic = ["--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint={a.address}:29400", "--rdzv-id=7"]
    # In a store that outlives the restart, gloo may read its own stale keys.
    job = launch(STEPS, on=[a, b], ranks=1, torchrun=elastic, env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    before = job.wait_for_status(
        lambda report: is_healthy(report) and report["ranks"][0]["collectives"] > 150
    )
    job.tell("crash")
    after = job.wait_for_status(
        lambda report: report["attempt"] and len(report["ranks"]) == 2 and report["notes"]
    )
    assert after["ranks"][0]["collectives"] < before["ranks"][0]["collectives"]
    assert after["notes"][0].startswith(
        f"Attempt 0 (run {before['run_id']}) failed: rank 1 (node-b) failed with"
    )
    job.wait_for_log(f"the job has been restarted. {after['notes'][0]}")
