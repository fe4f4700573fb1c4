"""`collexport doctor` under a launcher."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.harness import wait_for

pytestmark = pytest.mark.job

DOCTOR = (Path("-m"), "collexport", "doctor")
SLOW = "tc qdisc add dev eth0 root tbf rate 40mbit burst 32kb latency 400ms"
# Otherwise a link is as fast as the cores that other tests leave it.
STEADY = "tc qdisc add dev eth0 root tbf rate 1gbit burst 1mb latency 400ms"


def checkup(job):
    codes = job.wait()
    start = job.log.index('{\n  "schema_version"')
    return set(codes), json.JSONDecoder().raw_decode(job.log, start)[0]


def states(result):
    return {(link["source"], link["destination"]): link["state"] for link in result["links"]}


def test_two_sound_nodes_under_torchrun(cluster, launch):
    nodes = [cluster.add("twin"), cluster.add("twin")]
    for node in nodes:
        node.shell(STEADY)
    job = launch(
        Path("-m"), "collexport", "doctor", "--group=0,2", "--timeout=60", on=nodes, ranks=2, torchrun=[]
    )
    assert job.wait() == [0, 0], job.log
    rows = [" ".join(line.split()) for line in job.log.splitlines()]
    assert {"twin ranks 0, 1 gloo eth0 10.7.0.1", "twin#2 ranks 2, 3 gloo eth0 10.7.0.2"} < set(rows)
    checks = {"token round the ring ranks 0-3 ok", "all-reduce ranks 0-3 ok", "all-reduce ranks 0, 2 ok"}
    assert checks < set(rows)
    assert [row.endswith("bit/s ok") and " ms " in row for row in rows if " -> " in row] == [True] * 8
    assert rows.count("nothing is wrong.") == 1
    assert nodes[0].segments() == nodes[1].segments() == []


def test_a_slow_link_among_three_nodes_is_named(cluster, launch):
    nodes = [cluster.add() for _ in range(3)]
    for node, shaping in zip(nodes, (STEADY, SLOW, STEADY), strict=True):
        node.shell(shaping)
    codes, result = checkup(launch(*DOCTOR, "--json", "--timeout=60", on=nodes))
    assert (codes, states(result)) == ({1}, {(0, 1): "ok", (1, 2): "slow", (2, 0): "ok"})
    (finding,) = result["findings"]
    assert finding["kind"] == "slow_transfer"
    assert finding["summary"].startswith("the link rank 1 (node-b) -> rank 2 (node-c) is slow")
    assert result["links"][1]["bytes_per_second"] < 1.1 * 40e6 / 8
    assert [check["passed"] for check in result["checks"]] == [True, True]


def test_a_link_at_half_speed_is_found_between_equal_local_ranks(cluster, launch):
    nodes = [cluster.add(), cluster.add()]
    for node, rate in zip(nodes, ("200mbit", "100mbit"), strict=True):
        node.shell(f"tc qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 400ms")
    job = launch(*DOCTOR, "--json", "--timeout=60", on=nodes, ranks=2, torchrun=[])
    _, result = checkup(job)
    like = {tuple(f["ranks"]) for f in result["findings"] if "like links carry at least" in f["summary"]}
    assert like == {(0, 2), (1, 3)}, result
    assert states(result)[2, 0] == states(result)[3, 1] == "slow"


def test_a_link_that_is_slow_both_ways_and_the_only_one_under_srun(cluster, launch):
    nodes = [cluster.add(), cluster.add()]
    for node in nodes:
        node.shell(SLOW)
    each = [{"RANK": "", "SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "2"} for rank in range(2)]
    codes, result = checkup(launch(*DOCTOR, "--json", "--timeout=60", on=nodes, each=each))
    assert (codes, states(result)) == ({1}, {(0, 1): "slow", (1, 0): "slow"})


def test_a_dead_link_between_two_of_three_nodes_is_named(cluster, launch):
    a, b, c = (cluster.add() for _ in range(3))
    c.shell(f"ip route add blackhole {b.address}")
    codes, result = checkup(launch(*DOCTOR, "--json", "--timeout=60", on=[a, b, c]))
    assert (codes, states(result)) == ({1}, {(1, 2): "dead", (2, 1): "dead"})
    assert [(f["kind"], f["nodes"]) for f in result["findings"]] == [("network_config", ["node-b", "node-c"])]


def test_a_link_that_loses_only_large_packets_does_not_hang_doctor(cluster, launch):
    a, b = cluster.add(), cluster.add()
    a.drop("iif eth0 meta length > 1400")
    codes, result = checkup(launch(*DOCTOR, "--json", "--timeout=10", on=[a, b]))
    assert (codes, states(result)) == ({1}, {(0, 1): "ok", (1, 0): "dead"})
    assert "small messages pass, large ones not" in result["summary"]


def test_a_wrong_interface_is_named_and_not_tried(cluster, launch):
    nodes = [cluster.add(), cluster.add(resolves_to="127.0.1.1")]
    codes, result = checkup(launch(*DOCTOR, "--json", "--timeout=60", on=nodes))
    assert (codes, [finding["ranks"] for finding in result["findings"]]) == ({1}, [[1]])
    assert "gloo will use lo (127.0.1.1)" in result["summary"]


def test_a_rank_that_never_comes_is_missed_and_not_accused(cluster, launch):
    codes, result = checkup(
        launch(*DOCTOR, "--json", "--timeout=2", on=[cluster.add()], each=[{"WORLD_SIZE": "2"}])
    )
    assert (codes, result["state"], result["findings"]) == ({2}, "unknown", [])
    assert "rank 1 has not come in time" in result["summary"]


def test_a_store_that_is_frozen_does_not_hang_doctor(cluster, launch):
    a, b = cluster.add(), cluster.add()
    first = launch(*DOCTOR, "--timeout=100", on=[a], each=[{"WORLD_SIZE": "2"}])
    wait_for(lambda: ":29500" in a.shell("ss -Hltn"), "the store")
    os.kill(first.processes[0].pid, signal.SIGSTOP)
    second = launch(
        *DOCTOR, "--json", "--timeout=1", on=[b], master=a.address, each=[{"WORLD_SIZE": "2", "RANK": "1"}]
    )
    codes, result = checkup(second)
    assert (codes, "the store at 10.7.0.1:29500 cannot be used" in result["summary"]) == ({2}, True)
