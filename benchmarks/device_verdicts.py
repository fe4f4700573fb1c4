"""Verdicts on GPU jobs: `python -m benchmarks.device_verdicts`, with a CUDA build of torch.

Each job runs healthy, then with a fault, and at last it hangs. It runs on a GPU if there is one, and else
on the stand-in.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from collexport.native import builds
from tests.device import machine
from tests.harness import Job, verdict, wait_for

SHAPES = ["ddp", "fsdp", "tensor_parallel", "pipeline"]
# Each with its right cause, and the hang that follows it.
FAULTS = {"slow": ("compute", "stuck_kernel"), "sleep": ("blocked", "stuck_host"), "gc": ("gc", "stuck_host")}
FAULTS |= {"loader": ("data_loading", "stuck_kernel")}
MODES = {
    "eager": ([], {}, {}),
    "one_connection": ([], machine.ONE_CONNECTION, {}),
    "graph": (["--graph"], {}, {}),
    "timed_graph": (["--graph"], {}, {"timing": "device"}),
}
COLUMNS = "mode | kernel | shape | fault | before | found | after, s | cost | gain | hang"
HANG_SECONDS = 4


def run(options, mode, kernel, shape, fault):
    """Returns a row of the table."""
    (arguments, env, settings), (cause, hang) = MODES[mode], FAULTS[fault]
    with tempfile.TemporaryDirectory() as folder:
        job = Job(
            Path(options.keep or folder, f"{mode}-{kernel}-{shape}-{fault}"),
            machine.JOBS / "training.py",
            *[shape, *arguments, f"--ahead={options.ahead}"],
            ranks=(ranks := machine.most_ranks()),
            capture=kernel,
            hang_after_seconds=HANG_SECONDS,
            **machine.job_options(env) | settings,
        )
        try:
            wait_for(lambda: steps(job), lambda: f"the first step:\n{job.log}")
            before, healthy_seconds = watch(job, options.healthy_seconds)
            job.tell(fault)
            during, faulty_seconds = watch(job, options.seconds)
            job.tell(hang)
            stuck = wait_for(lambda: [v for v in verdict(job.status()) if v[0] == "hang"], "a hang", 30)
        finally:
            job.kill()
    right = [("straggler", [ranks // 2], cause)]
    found = {str(finding) for _, report in before + during for finding in verdict(report)}
    after = next((f"{seconds:.0f}" for seconds, report in during if verdict(report) == right), "never")
    last, gain = during[-1][1], 1 - healthy_seconds / faulty_seconds
    cost = f"{last['findings'][0]['lost_fraction']:.2f}" if last["findings"] else last["state"]
    named = "right" if found == {str(right[0])} else ", ".join(sorted(found)) or "nothing"
    hung = (
        "right" if stuck == [("hang", [ranks // 2], "compute" if "kernel" in hang else "blocked")] else stuck
    )
    return (
        mode,
        kernel,
        shape,
        fault,
        before[-1][1]["state"],
        named,
        after,
        cost,
        f"{gain:.2f}",
        f"{hang}: {hung}",
    )


def watch(job, seconds):
    """Returns the reports with their times, and how long a step took meanwhile."""
    began, reports = time.monotonic(), []
    while (age := time.monotonic() - began) < seconds:
        time.sleep(0.5)
        reports += [(age + 0.5, report) for report in [job.status()] if report]
    ends = [end for end in steps(job) if end > began + seconds / 4]
    return reports, statistics.mean(later - earlier for earlier, later in itertools.pairwise(ends))


def steps(job):
    path = job.folder / "steps-0"
    return list(map(float, path.read_text().split())) if path.exists() else []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--kernels", nargs="+", choices=["native", "python"], default=["native", "python"])
    parser.add_argument(
        "--shapes", nargs="+", default=SHAPES, help="of tests/device/jobs/shapes_on_device.py"
    )
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=["slow", "sleep", "gc"])
    parser.add_argument("--ahead", type=int, default=0, help="steps that a host may queue ahead")
    parser.add_argument("--healthy-seconds", type=float, default=12)
    parser.add_argument("--seconds", type=float, default=15, help="with the fault")
    parser.add_argument("--at-once", type=int, default=1, help="jobs")
    parser.add_argument("--keep", metavar="FOLDER", help="for the logs and recordings")
    options = parser.parse_args()
    if "native" in options.kernels and not builds.find():
        builds.build(builds.cache_folder())
    os.environ.update(machine.variables())
    cases = itertools.product(options.modes, options.kernels, options.shapes, options.faults)
    print(f"| {COLUMNS} |\n" + "|---" * len(COLUMNS.split("|")) + "|")
    with ThreadPoolExecutor(options.at_once) as pool:
        for row in pool.map(lambda case: run(options, *case), cases):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
