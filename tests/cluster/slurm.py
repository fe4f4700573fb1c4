"""A real Slurm, with its controller and each of its nodes in namespaces of their own."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.cluster.nodes import bare_environment
from tests.harness import PATIENCE_SECONDS, ROOT, wait_for

CONFIG = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskEpilog={folder}/task-epilog
SelectType=select/linear
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
NodeName={nodes} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
# Where Slurm tracks a job by its cgroup, all that a task has started ends with it. Here that is a switch.
TASK_EPILOG = """#!{python}
import os, pathlib
if os.path.exists("{folder}/kills-leftovers"):
    for process in pathlib.Path("/proc").glob("[0-9]*"):
        try:
            is_here = os.readlink(process / "ns/net") == os.readlink("/proc/self/ns/net")
            if is_here and b"collexport.hub" in (process / "cmdline").read_bytes():
                os.kill(int(process.name), 9)
        except OSError:
            pass
"""


class Slurm:
    def __init__(self, cluster, folder, size):
        self.folder, self.head = folder, cluster.add("head")
        self.nodes = [cluster.add(f"node-{letter}") for letter in "abcdefgh"[:size]]
        self._daemons = []
        everywhere = [self.head, *self.nodes]
        for node in everywhere:
            node.hosts.write_text(
                "127.0.0.1 localhost\n" + "".join(f"{n.address} {n.name}\n" for n in everywhere)
            )
        (folder / "slurm.conf").write_text(
            CONFIG.format(folder=folder, nodes=",".join(n.name for n in self.nodes))
        )
        (folder / "task-epilog").write_text(TASK_EPILOG.format(python=sys.executable, folder=folder))
        (folder / "task-epilog").chmod(0o755)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        self.environment = bare_environment() | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT / "tests" / "jobs"),
            "COLLEXPORT_RECORDING_DIR": str(folder / "recordings"),
        }

    def start(self):
        files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        options = [f"--{name}={self.folder / file}" for name, file in files.items()]
        self._start(self.head, "munged", "--foreground", "--force", *options)
        wait_for((self.folder / "munge").exists, lambda: f"munged:\n{self.daemons_log}")
        self._start(self.head, "slurmctld", "-D")
        for node in self.nodes:
            self._start(node, "slurmd", "-D", "-N", node.name)
        idle = ["idle"] * len(self.nodes)
        wait_for(lambda: self.run("sinfo", "-hNo", "%t").split() == idle, lambda: self.daemons_log)

    @property
    def daemons_log(self):
        return (self.folder / "daemons.log").read_text()

    def run(self, *command, env=None):
        command = [*self.head.enter, *map(str, command)]
        options = {"cwd": self.folder, "env": self.environment | (env or {}), "timeout": PATIENCE_SECONDS}
        return subprocess.run(command, capture_output=True, text=True, **options).stdout.strip()

    def submit(self, script, *arguments, **settings):
        env = {f"COLLEXPORT_{name.upper()}": str(value) for name, value in settings.items()}
        job = self.run("sbatch", "--parsable", script, *arguments, env=env)
        assert job.isdecimal(), self.daemons_log
        return job

    def about(self, job):
        return dict(
            item.partition("=")[::2] for item in self.run("scontrol", "-o", "show", "job", job).split()
        )

    def log(self, job):
        return "".join(path.read_text() for path in self.folder.glob(f"slurm-{job}.out"))

    def wait_for_end(self, job):
        """Returns what Slurm says of the job then."""

        def ended():
            about = self.about(job)
            return about if about["JobState"] in ("COMPLETED", "FAILED", "CANCELLED") else None

        return wait_for(ended, lambda: f"the end of {self.about(job)}\n{self.log(job)}", 2 * PATIENCE_SECONDS)

    def processes(self):
        """Returns the command of each process in the nodes' namespaces, but for those that hold them."""
        nodes, found = [self.head, *self.nodes], {}
        networks = {os.readlink(f"/proc/{node.pid}/ns/net") for node in nodes}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(process / "ns/net") in networks:
                    found[int(process.name)] = (process / "cmdline").read_text().replace("\0", " ")
        return {pid: command for pid, command in found.items() if "read end" not in command}

    def close(self):
        while pids := self.processes():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        for daemon in self._daemons:
            daemon.wait()

    def _start(self, node, *command):
        with open(self.folder / "daemons.log", "a") as log:
            self._daemons.append(
                subprocess.Popen([*node.enter, *command], env=self.environment, stdout=log, stderr=log)
            )
