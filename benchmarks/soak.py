"""`python -m benchmarks.soak long|races|exits`: what shows only in a long job, or in many."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from collexport.native import builds
from tests.fork_server import TORCH, WHOLE_EXIT
from tests.harness import ROOT, Job, wait_for

SOURCE = """
    import json, time, torch, torch.distributed as dist, collexport
    from pathlib import Path
    collexport.enable()
    dist.init_process_group("gloo")
    rank, issued, stop, data = dist.get_rank(), 0, torch.zeros(1), torch.ones(1000)
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    with open(f"steps-{rank}", "a", buffering=1) as steps:
        while not stop.item():
            time.sleep(0.1)
            dist.all_reduce(data.zero_(), async_op=True).wait()
            dist.all_gather_into_tensor(torch.empty(2000), data, group=pair)
            dist.recv(data, rank ^ 1) if rank % 2 else dist.send(data, rank ^ 1)
            dist.all_reduce(stop.fill_(Path("stop").exists()))
            issued += 4
            print(time.monotonic(), file=steps)
    Path(f"result-{rank}.json").write_text(json.dumps([issued, time.monotonic()]))
    dist.destroy_process_group()
"""
# The hub's window and what it remembers beyond that are full by then.
WARM_UP_SHARE = 0.3
RACES = "in_flight or exit_while or made_again or another_thread or every_allocation or signal_handler"


@contextmanager
def running(**settings):
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder), SOURCE, preload=TORCH, env={WHOLE_EXIT: "1"}, **settings)
        try:
            wait_for(lambda: _steps(job), lambda: job.log)
            yield job
        finally:
            job.kill()


def long(minutes, capture):
    """Each process's resources once the job has warmed up, and at its end."""
    with running(capture=capture) as job:
        job.wait_for_status(lambda report: report["ranks_reporting"] == 4)
        pids = {f"rank {rank}": process.pid for rank, process in enumerate(job.processes)} | {
            "hub": job.hub_pid()
        }
        readings = []
        for share in (WARM_UP_SHARE, (1 - WARM_UP_SHARE) / 2, (1 - WARM_UP_SHARE) / 2):
            time.sleep(60 * minutes * share)
            readings.append({name: _resources(pid) for name, pid in pids.items()})
        issued = [calls for calls, _ in job.finish()]
        wait_for(lambda: not job.pids(), "the hub to end")
        (path,) = job.folder.glob("recordings/*/report.json")
        report, said = json.loads(path.read_text()), job.said()
    print(f"{capture} capture\n| | MB | threads | file descriptors |\n|---|---|---|---|")
    for name in pids:
        columns = zip(*(reading[name] for reading in readings), strict=True)
        print(f"| {name} |", " | ".join(", ".join(map(str, column)) for column in columns), "|")
    captured, dropped = ([rank[key] for rank in report["ranks"]] for key in ("collectives", "dropped"))
    print(f"issued {issued}, captured {captured}, dropped {dropped}; {report['state']}; the log said {said}")
    return issued != [one + other for one, other in zip(captured, dropped, strict=True)]


def races(rounds):
    command = [sys.executable, "-m", "pytest", "-q", "--keep-duplicates", "-k", RACES]
    command += ["tests/probe/test_harmless.py"] * rounds
    return subprocess.run(command, cwd=ROOT, env=os.environ | {WHOLE_EXIT: "1"}).returncode


def exits(capture):
    """The pace, and the time from the script's end to the processes', with a hub in each state."""
    print("| hub | a step, ms | exit, s |\n|---|---|---|")
    for name in ("none", "running", "killed", "stopped", "stopped at the end"):
        with running(capture=capture, disabled=int(name == "none")) as job:
            if name != "none":
                job.wait_for_status(lambda report: report["ranks_reporting"] == 4)
            if name in ("killed", "stopped"):
                os.kill(job.hub_pid(), signal.SIGKILL if name == "killed" else signal.SIGSTOP)
            first = len(_steps(job))
            time.sleep(8)
            if name == "stopped at the end":
                os.kill(job.hub_pid(), signal.SIGSTOP)
            steps = _steps(job)[first:]
            ended = max(moment for _, moment in job.finish())
            seconds = time.monotonic() - ended
        step = statistics.median(map(float.__sub__, steps[1:], steps))
        print(f"| {name} | {1000 * step:.1f} | {seconds:.2f} |")


def _steps(job):
    path = job.folder / "steps-0"
    return [float(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _resources(pid):
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    megabytes = sum(int(status[name].split()[0]) for name in ("RssAnon", "RssShmem", "VmSwap")) / 1000
    return round(megabytes, 1), int(status["Threads"]), len(list(Path(f"/proc/{pid}/fd").iterdir()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["long", "races", "exits"])
    parser.add_argument("--capture", choices=["python", "native"], default="python")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    if options.capture == "native":
        builds.find() or builds.build(builds.cache_folder())
    parts = {
        "long": lambda: long(options.minutes, options.capture),
        "races": lambda: races(options.rounds),
        "exits": lambda: exits(options.capture),
    }
    sys.exit(parts[options.part]())
