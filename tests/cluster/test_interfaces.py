"""`collexport doctor` on one node, with real interfaces. Each is a mistake from a real cluster."""

import sys

import pytest

pytestmark = [pytest.mark.job, pytest.mark.parallel]

DENY_LIST = "NCCL_SOCKET_IFNAME=^lo,docker,veth"
DOCKER = """ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0
    ip link add veth1a2b3c up master docker0 type veth peer name inner; ip link set inner up
    ip address add fe80::1/64 dev veth1a2b3c nodad
    ip link set inner addrgenmode none; ip address flush inner"""
BINDS = """
import os, socket, sys
import torch.distributed as dist
from collexport.network.interface_selection import select_interfaces
from collexport.network.host import this_host

def listening():
    for fd in os.listdir("/proc/self/fd"):
        try:
            with socket.socket(fileno=os.dup(int(fd))) as each:
                if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    yield each.getsockname()[0].partition("%")[0]
        except OSError:
            pass

for case in sys.argv[1:]:
    os.environ["GLOO_SOCKET_IFNAME"], name = case.split("@")
    socket.sethostname(name)
    (choice,) = select_interfaces(this_host(), ["gloo"])
    try:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    except RuntimeError:
        print(choice.address or "fails", "fails")
    else:
        print(choice.address or "fails", next(listening()))
        dist.destroy_process_group()
"""


def only_finding(node, *flags, **env):
    code, checkup = node.checkup(*flags, **env)
    (finding,) = checkup["findings"]
    assert (code, checkup["state"], finding["kind"]) == (1, "degraded", "network_config")
    return f"{finding['summary']}. {finding['remedy']}"


def after_eval(node, **env):
    """doctor's exit code once a shell has taken its settings, and those settings."""
    doctor = f"{sys.executable} -m collexport doctor"
    script = f'eval "$({doctor} --export)"; {doctor} >&2; echo $? "$NCCL_SOCKET_IFNAME" "$GLOO_SOCKET_IFNAME"'
    return node.run("sh", "-c", script, env=env).stdout.split()


def test_a_container_whose_eth0_is_a_veth_is_normal(cluster):
    code, checkup = cluster.add().checkup()
    eth0 = {"interface": "eth0", "address": "10.7.0.1"}
    assert (code, checkup["state"], checkup["ranks"][0]["interfaces"]) == (
        0,
        "healthy",
        {"nccl": eth0, "gloo": eth0},
    )


def test_so_is_one_whose_only_interface_is_called_veth(cluster):
    node = cluster.add(interface="veth0")
    assert node.doctor().returncode == 0
    assert after_eval(node) == ["0", "=veth0", "veth0"]


def test_loopback_is_normal_on_a_node_with_nothing_else(cluster):
    done = cluster.add(interface=None).doctor()
    assert (done.returncode, "only loopback" in done.stdout) == (0, True)


def test_nccl_would_pick_a_veth(cluster):
    node = cluster.add(interface=None, resolves_to="10.7.0.9")
    cluster.plug(node, "veth9f8e7d", "10.99.0.1/30")
    cluster.plug(node, "ens5", "10.7.0.9/24")
    said = only_finding(node)
    assert "NCCL will use veth9f8e7d (10.99.0.1), the host's end of a container's veth" in said
    assert DENY_LIST in said
    assert after_eval(node) == ["0", "^lo,docker,veth", "ens5"]


def test_nccl_would_spread_its_data_over_a_veth_too(cluster):
    (node := cluster.add()).shell(DOCKER)
    assert "NCCL will also use veth1a2b3c (fe80::" in (said := only_finding(node))
    assert DENY_LIST in said
    assert node.doctor(NCCL_NET="IB").returncode == 0


def test_denying_docker0_admits_loopback(cluster):
    (node := cluster.add()).shell(DOCKER)
    said = only_finding(node, NCCL_SOCKET_IFNAME="^docker0")
    assert "NCCL will use lo (127.0.0.1)" in said
    assert "NCCL_SOCKET_IFNAME=^docker0 admits it" in said
    assert after_eval(node, NCCL_SOCKET_IFNAME="^docker0") == ["0", "^lo,docker,veth", "eth0"]


def test_an_allow_list_misses_wifi_and_the_deny_list_keeps_it(cluster):
    node = cluster.add(interface="wlp2s0")
    said = only_finding(node, NCCL_SOCKET_IFNAME="en,eth,bond")
    assert "nothing matches NCCL_SOCKET_IFNAME=en,eth,bond" in said
    assert DENY_LIST in said
    assert after_eval(node, NCCL_SOCKET_IFNAME="en,eth,bond") == ["0", "^lo,docker,veth", "wlp2s0"]


def test_a_host_name_that_resolves_to_loopback(cluster):
    node = cluster.add(resolves_to="127.0.1.1")
    said = only_finding(node)
    assert "gloo will use lo (127.0.1.1)" in said
    assert "Set GLOO_SOCKET_IFNAME=eth0." in said
    assert node.doctor("--backend=nccl").returncode == node.doctor("--fail-on=hang").returncode == 0


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("NCCL", "ib0", "there is no ib0"),
        ("GLOO", "eth7", "there is no eth7"),
        ("NCCL", "eth1", "eth1 is down"),
        ("GLOO", "eth1", "eth1 (10.8.0.1, down)"),
        ("NCCL", "10.7.0.1", "10.7.0.1 is an address, and not an interface's name such as eth0"),
        ("GLOO", "10.7.0.1", "10.7.0.1 is an address"),
        ("GLOO", "^lo,docker", "gloo takes exact names only"),
        ("GLOO", "eth", "gloo takes no prefixes"),
    ],
)
def test_a_setting_that_cannot_work_is_explained_and_replaced(cluster, variable, value, words):
    cluster.plug(node := cluster.add(), "eth1", "10.8.0.1/24")
    node.shell("ip link set eth1 down")
    setting = {f"{variable}_SOCKET_IFNAME": value}
    assert words in (said := only_finding(node, **setting))
    assert "The node has lo (127.0.0.1), eth0 (10.7.0.1), eth1 (10.8.0.1, down)" in said
    assert after_eval(node, **setting) == ["0", "^lo,docker,veth", "eth0"]


def test_export_leaves_alone_what_works(cluster):
    cluster.plug(node := cluster.add(), "eth1", "10.8.0.1/24")
    done = node.doctor("--export", NCCL_SOCKET_IFNAME="=eth1", GLOO_SOCKET_IFNAME="eth1")
    assert (done.returncode, done.stdout) == (0, "")
    assert after_eval(node, MASTER_ADDR="10.8.0.77") == ["0", "^lo,docker,veth", "eth1"]


def test_the_prediction_is_the_address_that_gloo_really_binds(cluster):
    node = cluster.add()
    for number, address in enumerate(["10.8.0.1/24", "10.9.0.1/24", "fd07::1/64 nodad"], 1):
        cluster.plug(node, f"eth{number}", address)
    node.shell("ip link set eth2 down; ip address add 10.8.5.5/24 dev eth1 label eth1:x")
    with node.hosts.open("a") as hosts:
        hosts.write("127.0.1.1 debian\n10.7.0.99 moved\n10.8.0.1 other\nfd07::1 six\n")
    cases = {
        "@node-a": "10.7.0.1",
        "@debian": "127.0.1.1",
        "@moved": "127.0.0.1",
        "@nameless": "127.0.0.1",
        "@other": "10.8.0.1",
        "@six": "fd07::1",
        "x@node-a": "10.7.0.1",
        "lo@node-a": "127.0.0.1",
        "eth1@debian": "10.8.0.1",
        "eth1,@debian": "10.8.0.1",
        "eth1:x@debian": "10.8.5.5",
        "eth2@debian": "10.9.0.1",
        "eth3@debian": "fd07::1",
        "eth1,eth0@debian": "10.8.0.1",
        **dict.fromkeys(["eth@node-a", "^lo@node-a", "=eth0@node-a", "eth0,eth9@node-a"], "fails"),
    }
    done = node.run(sys.executable, "-c", BINDS, *cases)
    lines = done.stdout.splitlines()
    assert dict(zip(cases, lines, strict=False)) == {case: f"{at} {at}" for case, at in cases.items()}, (
        done.stderr
    )
