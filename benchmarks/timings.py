"""How long things take on real four-rank jobs: `python -m benchmarks.timings [NAME ...]`."""

import argparse
import re
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.harness import TRAIN, Job, verdict, wait_for
from tests.system.stuck import PRELUDE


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


def stuck(runs):
    """From the fault to the finding in /status. For a hang, from the end of HANG_AFTER_SECONDS."""
    faults = {
        "hang, asleep": "time.sleep(1000)",
        "hang, holding the GIL": "ctypes.PyDLL(None).sleep(1000)",
        "mismatch that aborts the job": "dist.all_reduce(torch.ones(999))",
        "SIGKILL": "os.kill(os.getpid(), 9)",
        "exception": "raise ValueError",
    }
    for name, fault in faults.items():
        source = f"""{PRELUDE}
        steps(5)
        if rank == 1:
            Path("fault").write_text(str(time.time()))
            {fault}
        steps(1)
        """
        took = []
        for _ in range(runs):
            with running(source, torchrun=[], hang_after_seconds=5) as job:
                report = job.wait_for_status(lambda report: report["findings"])
                took.append(time.time() - float((job.folder / "fault").read_text()) - 5 * ("hang" in name))
                assert [ranks for _, ranks, _ in verdict(report)] == [[1]], report
        show(name, took, "s")


def enable(runs):
    """The call itself, on four ranks that start together."""
    torch, init = "import torch.distributed as dist", "dist.init_process_group('gloo')"
    timed = "t = time.perf_counter(); collexport.enable(); print(f'took {time.perf_counter() - t:.6f}')"
    orders = {
        "before importing torch": [timed, torch, init],
        "before init_process_group": [torch, timed, init],
        "after init_process_group": [torch, init, timed],
    }
    # Without the barrier, a rank can close its sockets while another is still connecting to them.
    end = "dist.barrier(); dist.destroy_process_group()"
    for name, lines in orders.items():
        took = []
        for _ in range(runs):
            with running("\n".join(["import time, collexport", *lines, end])) as job:
                job.finish()
                took += [1000 * float(seconds) for seconds in re.findall(r"took (\d+\.\d{6})", job.log)]
        show(f"enable() {name}", took, "ms")


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (enable, finding, stuck)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(benchmarks))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    for name in options.names or benchmarks:
        benchmarks[name](options.runs)
