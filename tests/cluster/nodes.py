"""Nodes made of namespaces: each has its own network, shared memory, host name and clock.

Nothing here touches the machine's own network, and it all goes with the processes that hold it.
"""

import ctypes
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.harness import PATIENCE_SECONDS, TORCHRUN, Job, clean_environment, get_json, wait_for

NAMESPACES = {"--net": "net", "--mount": "mnt", "--uts": "uts", "--ipc": "ipc", "--time": "time"}
STORE_PORT = 29500


class Node:
    def __init__(self, folder, name, address=None, resolves_to=None, clock_seconds=0):
        self.name, self.address = name, address
        (hosts := folder / f"hosts-{id(self)}").write_text(
            f"127.0.0.1 localhost\n{resolves_to or address or '127.0.1.1'} {name}\n"
        )
        self.hosts = hosts
        set_up = f"""mount -t tmpfs tmpfs /dev/shm; mount --bind {hosts} /etc/hosts
            echo {name} > /proc/sys/kernel/hostname; ip link set lo up; echo $$; read end"""
        command = ["unshare", *NAMESPACES, f"--monotonic={clock_seconds}", "--fork", "sh", "-ec", set_up]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pid = int(self._holder.stdout.readline())
        namespaces = (f"{option}=/proc/{self.pid}/ns/{file}" for option, file in NAMESPACES.items())
        self.enter = ("nsenter", *namespaces, "--wd=.", "--")

    def run(self, *command, env=None):
        return subprocess.run(
            [*self.enter, *map(str, command)],
            env=bare_environment() | (env or {}),
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )

    def shell(self, script):
        done = self.run("sh", "-ec", script)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def drop(self, packets):
        """Loses the incoming packets that this nftables expression matches."""
        chain = "add chain ip wall way_in { type filter hook input priority 0; }"
        self.shell(f"nft 'add table ip wall; {chain}; add rule ip wall way_in {packets} drop'")

    def doctor(self, *flags, **env):
        return self.run(sys.executable, "-m", "collexport", "doctor", *flags, env=env)

    def checkup(self, *flags, **env):
        done = self.doctor("--json", *flags, **env)
        return done.returncode, json.loads(done.stdout)

    def within(self, function):
        """Calls it on a thread that has this node's network."""

        def enter_and_call():
            with open(f"/proc/{self.pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_call).result()

    def segments(self):
        return self.shell("ls -A /dev/shm").split()

    def close(self):
        self._holder.communicate()


class Cluster:
    """Its nodes have `eth0` on one switch, at 10.7.0.1 and so on."""

    def __init__(self, folder):
        self.nodes = []
        self._folder = folder
        self._switch = Node(folder, "switch")
        self._switch.shell("ip link add lan type bridge; ip link set lan up")
        self._cables = 0

    def add(self, name=None, interface="eth0", **how):
        number = len(self.nodes) + 1
        address = f"10.7.0.{number}" if interface else None
        self.nodes.append(node := Node(self._folder, name or f"node-{chr(96 + number)}", address, **how))
        if interface:
            self._switch.shell(f"ip link set {self.plug(node, interface, f'{address}/24')} master lan")
        return node

    def plug(self, node, interface, address=None):
        """Gives the node an interface that is up and leads nowhere. Returns the name of its far end."""
        self._cables += 1
        end = f"port{self._cables}"
        self._switch.shell(f"ip link add {end} up type veth peer name {interface} netns {node.pid}")
        node.shell(
            f"ip link set {interface} up" + f"; ip address add {address} dev {interface}" * bool(address)
        )
        wait_for(lambda: "state UP" in node.shell(f"ip link show {interface}"), f"{interface} to come up")
        return end

    def close(self):
        for node in (*self.nodes, self._switch):
            node.close()


class ClusterJob(Job):
    """`on` has the node of each rank or, with `torchrun`, of each launcher; `each`, their variables."""

    def __init__(self, folder, *arguments, on, each=None, master=None, **options):
        self._nodes, self._each = on, each or [{}] * len(on)
        self._master = master or on[0].address
        options["env"] = {"GLOO_SOCKET_IFNAME": "", **options.get("env", {})}
        super().__init__(folder, *arguments, **options)

    def commands(self, script, ranks, torchrun):
        count, commands = len(self._nodes), []
        for number, (node, own) in enumerate(zip(self._nodes, self._each, strict=True)):
            if torchrun is None:
                world = {
                    "WORLD_SIZE": count,
                    "RANK": number,
                    "MASTER_ADDR": self._master,
                    "MASTER_PORT": STORE_PORT,
                }
                command, own = [sys.executable], {name: str(value) for name, value in world.items()} | own
            else:
                command = [
                    *TORCHRUN,
                    f"--nnodes={count}",
                    f"--node-rank={number}",
                    f"--nproc-per-node={ranks}",
                ]
                command += [f"--master-addr={self._master}", f"--master-port={STORE_PORT}", *torchrun]
            commands.append(([*node.enter, *command, *script], own))
        return commands

    def status(self):
        return self._nodes[0].within(lambda: get_json(f"{self.url}/status"))


def bare_environment():
    return {
        name: value for name, value in clean_environment().items() if not name.startswith(("GLOO_", "NCCL_"))
    }
