"""Compares the reported steps with a real job's own times: `python -m benchmarks.steps [LOOP...] [--device]`.

Each job has two ranks. It starts with a slow loader, is then cured of that, and at last slows down.
"""

import argparse
import json
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.device import machine
from tests.harness import STEPPING, Job

LOOPS = ["plain", "trainer", "lightning", "deepspeed"]
OTHER_PARTS = "model=0.12 upload=0.015 gc=0.01 save=0.01"
LOADER = "read=0.03 decode=0.015"
SLOWDOWN = "upload=0.06"
CURED_SECONDS = 12
# The first run of DeepSpeed compiles for minutes.
START_SECONDS = 600


def own_times(job, since, until):
    """Returns the loop's own step time in this period, and the ranks' mean share of each planted part."""
    shares, files = Counter(), sorted(job.folder.glob("times-*"))
    for path in files:
        rows = [
            row for row in map(json.loads, path.read_text().splitlines()) if since <= row["time"] <= until
        ]
        seconds = rows[-1]["time"] - rows[0]["time"]
        for row in rows[1:]:
            shares.update(
                {name: spent / seconds / len(files) for name, spent in row.items() if name != "time"}
            )
    return seconds / (len(rows) - 1), shares


def plant(job, parts):
    (job.folder / "parts.new").write_text(parts)
    (job.folder / "parts.new").rename(job.folder / "parts")
    return time.monotonic()


def wait_for_finding(job, kind):
    def found(report):
        return next((finding for finding in report["findings"] if finding["kind"] == kind), None)

    return found(job.wait_for_status(found)), time.monotonic()


def measure(job, is_brief):
    job.wait_for_status(lambda report: report["steps"] or report["state"] == "failed", START_SECONDS)
    assert job.status()["state"] != "failed", job.log
    began = json.loads((job.folder / "times-0").read_text().partition("\n")[0])["time"]
    bottleneck, found_at = (None, time.monotonic()) if is_brief else wait_for_finding(job, "bottleneck")
    steps, (seconds, shares) = job.status()["steps"], own_times(job, began, found_at)
    del shares["compute"]  # the framework's own work adds to what is planted
    errors = {name: steps["shares"][name] - share for name, share in shares.items()}
    worst = max(errors, key=lambda name: abs(errors[name]))
    cells = [f"{steps['seconds'] / seconds - 1:+.1%}", f"{errors[worst]:+.3f} ({worst})"]
    if is_brief:
        return cells

    cured_at = plant(job, OTHER_PARTS)
    time.sleep(CURED_SECONDS)
    slowed_at = plant(job, f"{OTHER_PARTS} {SLOWDOWN}")
    cured_seconds = own_times(job, cured_at + 1, slowed_at)[0]
    slowdown, slow_at = wait_for_finding(job, "slowdown")
    slow_seconds = own_times(job, slowed_at + 1, slow_at)[0]
    return [
        *cells,
        f"{bottleneck['cause']} after {found_at - began:.0f} s",
        f"{bottleneck['lost_fraction']:.2f}, {1 - cured_seconds / seconds:.2f}",
        f"{slowdown['cause']} after {slow_at - slowed_at:.0f} s",
        f"{slowdown['lost_fraction']:.2f}, {1 - cured_seconds / slow_seconds:.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", default=LOOPS)
    parser.add_argument("--device", action="store_true", help="use a GPU, or else the stand-in")
    parser.add_argument("--brief", action="store_true", help="stop at the first report that has steps")
    options = parser.parse_args()
    os.environ.update(machine.variables() if options.device else {})
    print("| loop | step time | worst share | bottleneck | said, gained | slowdown | said, lost |")
    print("|---" * 7 + "|")
    for loop in options.loops:
        how = machine.job_options() if options.device else {}
        with tempfile.TemporaryDirectory() as folder:
            job = Job(
                Path(folder),
                STEPPING,
                loop,
                *f"{OTHER_PARTS} {LOADER}".split(),
                ranks=2,
                accept="cpu_starved",
                **how,
            )
            try:
                print(f"| {' | '.join([loop, *measure(job, options.brief)])} |", flush=True)
            finally:
                job.kill()


if __name__ == "__main__":
    main()
