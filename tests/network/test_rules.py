"""Tests the rules that a real network namespace cannot exercise: InfiniBand, NCCL's files, and many nodes."""

import subprocess
import sys
from ipaddress import ip_interface

import pytest

from collexport.network.backend_rules import predict_nccl
from collexport.network.cross_rank_checks import RankInterface, find_problems
from collexport.network.host import Host, Interface
from collexport.protocol.events import InterfaceSelection
from tests.harness import clean_environment

ADDRESSES = {
    "lo": "127.0.0.1/8",
    "docker0": "172.17.0.1/16",
    "eth0": "10.0.0.5/24",
    "eth01": "10.1.0.5/24",
    "ib0": "10.2.0.5/24",
}


def chosen(names, has_rdma=False, **environment):
    interfaces = [Interface(name, ip_interface(ADDRESSES[name])) for name in names.split()]
    return [found.name for found in predict_nccl(Host(interfaces, [], environment, has_rdma)).interfaces]


@pytest.mark.parametrize(
    ("names", "environment", "expected"),
    [
        ("lo eth0 ib0", {}, ["ib0"]),
        ("lo docker0 eth0 eth01", {}, ["eth0", "eth01"]),
        ("lo eth0 eth01", {"NCCL_COMM_ID": "10.1.0.9:1234"}, ["eth01"]),
        ("lo docker0", {}, ["docker0"]),
        ("lo eth0 eth01", {"NCCL_SOCKET_IFNAME": "=eth0"}, ["eth0"]),
        ("lo eth0 eth01", {"NCCL_SOCKET_IFNAME": "^=lo,eth0"}, ["eth01"]),
        ("lo eth0", {"NCCL_SOCKET_IFNAME": "l"}, ["eth0"]),
        ("lo eth0", {"NCCL_SOCKET_IFNAME": "ib"}, []),
        ("lo eth0", {"NCCL_SOCKET_FAMILY": "AF_INET6"}, []),
    ],
)
def test_nccl_picks_interfaces_in_its_order_of_preference(names, environment, expected):
    assert chosen(names, **environment) == expected


def test_with_infiniband_only_the_first_interface_is_used():
    assert chosen("eth0 eth01", has_rdma=True) == ["eth0"]
    assert chosen("eth0 eth01", has_rdma=True, NCCL_IB_DISABLE="1") == ["eth0", "eth01"]


def test_the_variable_overrides_the_file(tmp_path):
    (tmp_path / ".nccl.conf").write_bytes(b"# \xff\r\nNCCL_DEBUG=INFO\r\nNCCL_SOCKET_IFNAME=docker\r\n")
    assert chosen("docker0 eth0", HOME=str(tmp_path)) == ["docker0"]
    assert chosen("docker0 eth0", HOME=str(tmp_path), NCCL_SOCKET_IFNAME="eth") == ["eth0"]


def found(*nodes, flaw=None):
    """Each node is its network namespace, its address, and what it has a route to."""
    interfaces = [
        RankInterface(rank, network, InterfaceSelection("gloo", "eth0", address, [route], flaw))
        for rank, (network, address, route) in enumerate(nodes)
    ]
    return [(problem.flaw, problem.ranks) for problem in find_problems(interfaces)]


def test_only_the_node_that_the_others_cannot_reach_is_named():
    healthy = [(f"net{n}", f"10.0.0.{n}", "10.0.0.0/24") for n in range(1, 30)]
    assert found(*healthy) == []
    assert found(("odd", "192.168.0.1", "192.168.0.0/24"), *healthy) == [("unreachable", [0])]


def test_two_containers_with_one_address():
    assert found(*[(net, "172.17.0.2", "0.0.0.0/0") for net in "ab"]) == [("same_address", [0, 1])]
    assert found(*[("a", "172.17.0.2", "0.0.0.0/0")] * 2) == []


def test_loopback_is_a_problem_only_between_networks():
    assert found(*[("a", "127.0.0.1", "127.0.0.0/8")] * 2, flaw="loopback") == []
    assert found(*[(net, "127.0.0.1", "127.0.0.0/8") for net in "ab"], flaw="loopback") == [
        ("loopback", [0, 1])
    ]


def test_doctor_shows_a_name_that_the_locale_lacks():
    env = clean_environment() | {"PYTHONIOENCODING": "ascii", "GLOO_SOCKET_IFNAME": "nétz"}
    command = [sys.executable, "-m", "collexport", "doctor", "--backend=gloo"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, r"there is no n\xe9tz" in done.stdout) == (1, True)
