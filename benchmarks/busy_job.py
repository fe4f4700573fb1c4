"""The parts of benchmarks/overhead.py that run a tensor-parallel job with the default settings."""

import re
import tempfile
import time
from bisect import bisect
from contextlib import contextmanager
from pathlib import Path

from collexport.settings import Settings
from tests.harness import ROOT, Job, get, wait_for

SCRIPT = ROOT / "tests" / "jobs" / "tensor_parallel.py"
CALLS_PER_STEP = 100
WORK_SECONDS = 0.0002
# By then the hub has spent what it may save up, and has paused for the first time.
SETTLING_SECONDS = 25


@contextmanager
def running(work_seconds=WORK_SECONDS, **settings):
    with tempfile.TemporaryDirectory() as folder:
        defaults = {"capture": "auto", "cpu_budget": Settings().cpu_budget}
        job = Job(Path(folder), SCRIPT, work_seconds, ranks=2, **defaults | settings)
        try:
            wait_for((job.folder / "running").exists, "the first step")
            yield job
        finally:
            job.kill()


def cpu_seconds(job):
    samples = re.findall(
        r'^collexport_cpu_seconds_total{part="(\w+)".* (.*)$', get(f"{job.url}/metrics"), re.M
    )
    return {part: float(seconds) for part, seconds in samples}


def calls_per_second(ends, since, until):
    """Goes by the whole steps that cover that time."""
    first, last = bisect(ends, since) - 1, bisect(ends, until)
    return CALLS_PER_STEP * (last - first) / (ends[last] - ends[first])


def bare_rate(seconds):
    with running(disabled=1) as job:
        since = time.monotonic()
        time.sleep(seconds)
        return calls_per_second(job.finish()[0], since, since + seconds)


def pace(options):
    """The bare job runs before and after the monitored one."""
    rates = [bare_rate(options.seconds / 4)]
    with running() as job:
        job.wait_for_status(lambda report: report["ranks"])
        time.sleep(min(SETTLING_SECONDS, options.seconds))
        since, before = time.monotonic(), cpu_seconds(job)
        time.sleep(options.seconds)
        until, after, report = time.monotonic(), cpu_seconds(job), job.status()
        rate = calls_per_second(job.finish()[0], since, until)
    rates.append(bare_rate(options.seconds / 4))
    shares = ", ".join(f"{part} {(after[part] - before[part]) / (until - since):.1%}" for part in after)
    print(f"\nWith no spare core: {rate:,.0f} calls a second; bare, {rates[0]:,.0f} and {rates[1]:,.0f}")
    print(f"  {2 * rate / sum(rates):.3f} of the bare pace; of a core: {shares}")
    print(f"  {report['state']}.", *report["notes"], flush=True)


def verdict(options):
    with running() as job:
        time.sleep(options.seconds)
        job.tell("fault")
        since = time.monotonic()
        report = job.wait_for_status(lambda report: any(f["cause"] == "gc" for f in report["findings"]))
        print(
            f"\nAfter {time.monotonic() - since:.1f} s of GC pauses on rank 1: {report['summary']}",
            flush=True,
        )


def build(options):
    with tempfile.TemporaryDirectory() as cache, running(env={"XDG_CACHE_HOME": cache}) as job:
        since = time.monotonic()
        job.wait_for_status(lambda report: {rank["capture"] for rank in report["ranks"]} == {"native"}, 600)
        print(f"\nWith an empty cache, capture was native after {time.monotonic() - since:.0f} s", flush=True)
