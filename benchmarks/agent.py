"""What a node's agent costs, and how soon `--stop-on` ends a job: `python -m benchmarks.agent [--seconds S]`.

The ranks report to a shared hub, so that their agent is a process of its own. Each makes 50 calls a second.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from collexport.agent.thread_dumps import dump_threads
from tests.harness import RUN, Job, clean_environment, free_port, get, wait_for

JOB = """
    import os, signal, time, torch, torch.distributed as dist, collexport
    collexport.enable()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dist.init_process_group("gloo")
    while True:
        time.sleep(1000 if dist.get_rank() == 1 and os.path.exists("hang") else 0.02)
        dist.all_reduce(torch.ones(4))
"""
# This hub treats a job of any size as a large one.
SUMMING = (
    "import runpy; from collexport.hub.summing import selection; selection.MAX_WHOLE_RANKS = 0; "
    "runpy.run_module('collexport', run_name='__main__')"
)


@contextmanager
def running(ranks, has_sums=False, **options):
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            *(("-c", SUMMING) if has_sums else ("-m", "collexport")),
            "serve",
            "--listen",
            address,
        ]
        environment = clean_environment() | {"COLLEXPORT_RECORDING_DIR": f"{folder}/runs"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as hub:
            wait_for(lambda: get(f"http://{address}/healthz"), "the hub")
            job = Job(Path(folder), JOB, ranks=ranks, hub=f"http://{address}", **options)
            try:
                job.wait_for_status(lambda report: report["ranks_reporting"] == ranks and report["steps"])
                yield job, hub.pid
            finally:
                job.kill()
                hub.terminate()


def cpu_seconds(job, *pids):
    """Returns those of each process, and then those of the ranks' background threads."""
    threads = (Path(f"/proc/{pid}/task").glob("*/schedstat") for pid in pids)
    seconds = [sum(int(path.read_text().split()[0]) for path in own) / 1e9 for own in threads]
    probes = re.search(r'^collexport_cpu_seconds_total{part="probe".* (.*)$', get(f"{job.url}/metrics"), re.M)
    return [*seconds, float(probes[1])]


def cost(ranks, seconds, has_sums):
    with running(ranks, has_sums) as (job, hub):
        (agent,) = job.pids(b"collexport.agent")
        before = cpu_seconds(job, agent, hub)
        time.sleep(seconds)
        after = cpu_seconds(job, agent, hub)
        own, hubs, probes = ((now - then) / seconds for then, now in zip(before, after, strict=True))
        kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{agent}/status").read_text())[1])
        print(
            f"{ranks} ranks, {'sums' if has_sums else 'whole batches'}: the agent takes {own:.1%} of a core",
            end="",
        )
        print(f" and {kilobytes / 1000:.0f} MB, the hub {hubs:.1%}, and the ranks' threads {probes:.1%}")
        began = time.monotonic()
        threads = dump_threads(job.processes[0].pid).threads
        assert threads
        print(f"py-spy reads a rank's stacks in {time.monotonic() - began:.2f} s")


def stop():
    with running(2, wrapper=(*RUN[:-1], "--stop-on", "hang", "--"), hang_after_seconds=5) as (job, _):
        job.tell("hang")
        job.wait_for_status(lambda report: report["findings"])
        began, codes = time.monotonic(), job.wait()
        print(f"with SIGTERM ignored: exit codes {codes}, {time.monotonic() - began:.1f} s after the finding")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    for has_sums in False, True:
        cost(options.ranks, options.seconds, has_sums)
    stop()
