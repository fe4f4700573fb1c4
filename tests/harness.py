"""Starts real jobs and servers on loopback, and ends what it has started."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request
import uuid
from collections import defaultdict
from contextlib import suppress
from itertools import product
from pathlib import Path

from collexport.settings import Settings
from tests.fork_server import COLD, MARK, can_fork, fork
from tests.invariants import recorded_violations, violations

ROOT = Path(__file__).parent.parent
TRAIN = ROOT / "tests" / "jobs" / "train.py"
PLANTED = ROOT / "tests" / "jobs" / "planted.py"
STEPPING = ROOT / "tests" / "jobs" / "stepping.py"
# Far beyond what anything takes, even on a busy machine. It only keeps a broken test from hanging.
PATIENCE_SECONDS = 120
RUN = (sys.executable, "-m", "collexport", "run", "--")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
CLOSING_SUMMARY = "this run has made "
GREETINGS = ("the report is at ", "this run is recorded in ", CLOSING_SUMMARY)
GLOO_GREETING = re.compile(r"\[Gloo\] Rank \d+ is connected to .*\n")

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_ports_given = set()


def wait_for(condition, what, seconds=PATIENCE_SECONDS):
    """Returns the condition's first true value. `what` may be a function, for a message about the end."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.1)
    return value


def free_port():
    """From below the kernel's ephemeral range, so that no connection takes it before it is used."""
    # Tests that run side by side draw from different ports.
    lanes = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    lane = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    for port in range(20000 + os.getpid() % 100 * 100, 32000):
        if port % lanes == lane and port not in _ports_given:
            _ports_given.add(port)
            with suppress(OSError), socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
                return port
    raise AssertionError("no free port")


def get(url):
    """The body, or None if nothing answers."""
    with suppress(OSError), _opener.open(url, timeout=10) as response:
        return response.read().decode()
    return None


def get_json(url):
    body = get(url)
    return body and json.loads(body)


def verdict(report):
    return [(finding["kind"], finding["ranks"], finding["cause"]) for finding in report["findings"]]


def clean_environment():
    # Without bytecode, each rank and each hub would compile the package anew.
    unwanted = ("COLLEXPORT_", "OTEL_", "SLURM", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    return {
        **kept,
        "COLLEXPORT_CAPTURE": "python",
        # Tests run side by side, so any job may really lack cores or slow down.
        "COLLEXPORT_ACCEPT": "cpu_starved,slowdown",
        "COLLEXPORT_CPU_BUDGET": "1",  # Their tiny steps would get most jobs analysed in slices.
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONUNBUFFERED": "1",
    }


def _message(line):
    return line.partition("collexport: ")[2]


def _start(command, folder, environment, preload):
    if preload and can_fork(command, environment, clean_environment()):
        return fork(command, folder, environment, folder / "log", preload)
    with open(folder / "log", "a") as log:
        return subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)


class Job:
    """`program` is a script's path, or its source. Each rank runs in `folder`.

    `wrapper` is what comes before each Python command, such as `RUN`. With modules to `preload`, the
    processes come from `fork_server` where they can: not behind a wrapper, and not torchrun's workers.
    """

    def __init__(
        self,
        folder,
        program,
        *arguments,
        ranks=4,
        torchrun=None,
        env=None,
        wrapper=(),
        preload=COLD,
        **settings,
    ):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        if isinstance(program, str):
            (folder / "job.py").write_text(textwrap.dedent(program))
            program = folder / "job.py"
        settings.setdefault("listen", f"127.0.0.1:{free_port()}")
        settings.setdefault("recording_dir", folder / "recordings")
        self.url = settings.get("hub") or f"http://{settings['listen']}"
        self._reports = defaultdict(list)  # by run
        self._min_lost_fraction = float(settings.get("min_lost_fraction", Settings().min_lost_fraction))
        # Every process that the job starts inherits this, which is how we know our own.
        self._mark = f"{MARK}={uuid.uuid4().hex}"
        environment = {
            **clean_environment(),
            **dict([self._mark.split("=")]),
            **{f"COLLEXPORT_{name.upper()}": str(value) for name, value in settings.items()},
            "PYTHONPATH": str(ROOT / "tests" / "jobs"),
            **(env or {}),
        }
        (folder / "log").touch()
        self.processes = [
            _start([*wrapper, *command], folder, environment | own, preload)
            for command, own in self.commands([str(program), *map(str, arguments)], ranks, torchrun)
        ]

    def commands(self, script, ranks, torchrun):
        """Each with the variables that it gets in addition."""
        if torchrun is not None:
            launcher = [*TORCHRUN, f"--nproc-per-node={ranks}", *torchrun]
            return [([*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *script], {})]
        world = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        return [([sys.executable, *script], {**world, "RANK": str(rank)}) for rank in range(ranks)]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def lines(self):
        """The job's log, without the messages that every job gets from us or from an older gloo."""
        lines = GLOO_GREETING.sub("", self.log).splitlines()
        return [line for line in lines if not _message(line).startswith(GREETINGS)]

    def said(self):
        """The first line of each of our other messages."""
        return list(filter(None, map(_message, self.lines())))

    def status(self):
        if report := get_json(f"{self.url}/status"):
            self._reports[report["run_id"]].append(report)
        return report

    def violations(self):
        """Checks the reports that the test has asked for, and all that the job's recordings hold."""
        asked = [text for run in self._reports.values() for text in violations(run, self._min_lost_fraction)]
        return [*asked, *recorded_violations(self.folder / "recordings")]

    def wait_for_status(self, condition, seconds=PATIENCE_SECONDS):
        def check():
            report = self.status()
            return report if report and condition(report) else None

        return wait_for(check, lambda: f"the report to change from {self.status()}\n{self.log}", seconds)

    def wait_for_log(self, text):
        wait_for(lambda: text in self.log, lambda: f"{text!r} in the log:\n{self.log}")

    def tell(self, word):
        (self.folder / word).touch()

    def wait(self):
        return [process.wait(PATIENCE_SECONDS) for process in self.processes]

    def finish(self):
        """Let the job end, and return what its ranks have left in `result-RANK.json`."""
        self.tell("stop")
        assert set(codes := self.wait()) == {0}, f"{codes}\n{self.log}"
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("result-*.json"))]

    def pids(self, command=b""):
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                ours = self._mark.encode() in (process / "environ").read_bytes()
                if ours and command in (process / "cmdline").read_bytes():
                    found.append(int(process.name))
        return found

    def hub_pid(self):
        (pid,) = self.pids(b"collexport.hub")
        return pid

    def kill(self):
        while pids := self.pids():
            # Stopped first, so that none answers another's death with an error in the log.
            for number, pid in product((signal.SIGSTOP, signal.SIGKILL), pids):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        self.wait()


class Failing(Job):
    """Its log may have our errors, which fail any other test."""

    @property
    def log(self):
        return super().log.replace("internal error", "expected error")
