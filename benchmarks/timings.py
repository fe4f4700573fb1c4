"""How long things take on real four-rank jobs: `python -m benchmarks.timings [NAME ...]`."""

import argparse
import re
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.harness import TRAIN, Job, verdict, wait_for


@contextmanager
def running(*arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder), *arguments, **options)
        try:
            yield job
        finally:
            job.kill()


def first_step(job):
    path = job.folder / "first-step"
    return float(wait_for(lambda: path.exists() and path.read_text(), "the first step"))


def show(what, values, unit):
    print(
        f"{what}: median {statistics.median(values):.1f} {unit}, {min(values):.1f} to {max(values):.1f}",
        flush=True,
    )


def finding(runs):
    """From first step to finding, from cure to clearing, and from the end of the job to that of its hub."""
    for parallel in ("ddp", "fsdp"):
        found, cleared, gone = [], [], []
        for _ in range(runs):
            with running(TRAIN, "--parallel", parallel, "--fault", "hoard", torchrun=[]) as job:
                began = first_step(job)
                report = job.wait_for_status(lambda report: report["findings"])
                found.append(time.time() - began)
                assert verdict(report) == [("straggler", [2], "gc")], report
                time.sleep(15)
                job.tell("cure")
                cured = time.time()
                job.wait_for_status(lambda report: not report["findings"])
                cleared.append(time.time() - cured)
                job.finish()
                ended = time.time()
                wait_for(lambda job=job: not job.pids(), "the hub to end")
                gone.append(time.time() - ended)
        show(f"{parallel}: first step to finding", found, "s")
        show(f"{parallel}: cure to clearing", cleared, "s")
        show(f"{parallel}: job's end to hub's end", gone, "s")


def cost(runs):
    """The reported loss, beside what the same job gains when the fault is taken away."""
    for parallel in ("ddp", "fsdp"):
        with running(TRAIN, "--parallel", parallel, "--fault", "hoard") as job:

            def pace(job=job):
                before = job.status()["ranks"][0]["collectives"]
                time.sleep(30)
                return job.status()["ranks"][0]["collectives"] - before

            job.wait_for_status(lambda report: report["findings"])
            slow, predicted = pace(), job.status()["findings"][0]["lost_fraction"]
            job.tell("cure")
            print(f"{parallel}: reported {predicted:.2f}, gained {1 - slow / pace():.2f}", flush=True)


def healthy(runs):
    """Five minutes each, with sleep standing for a GPU and with all ranks competing for the cores."""
    for arguments in ("--parallel ddp", "--parallel fsdp", "--parallel buckets --sleep 0"):
        with running(TRAIN, *arguments.split()) as job:
            first_step(job)
            time.sleep(300)
            report = job.status()
            job.finish()
            print(
                f"{arguments}: {report['state']}, lost {report['lost_fraction']}, logged {job.said()}",
                flush=True,
            )


def enable(runs):
    """The call itself, on four ranks that start together."""
    torch, init = "import torch.distributed as dist", "dist.init_process_group('gloo')"
    timed = "t = time.perf_counter(); collexport.enable(); print(f'took {time.perf_counter() - t:.6f}')"
    orders = {
        "before importing torch": [timed, torch, init],
        "before init_process_group": [torch, timed, init],
        "after init_process_group": [torch, init, timed],
    }
    for name, lines in orders.items():
        took = []
        for _ in range(runs):
            with running(
                "\n".join(["import time, collexport", *lines, "dist.destroy_process_group()"])
            ) as job:
                job.finish()
                took += [1000 * float(seconds) for seconds in re.findall(r"took (\d+\.\d{6})", job.log)]
        show(f"enable() {name}", took, "ms")


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (enable, finding, cost, healthy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(benchmarks))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    for name in options.names or benchmarks:
        benchmarks[name](options.runs)
