"""What device timing costs: `python -m benchmarks.device`, on the test device or with TEST_DEVICE=cuda."""

import os
import statistics
import tempfile
from pathlib import Path

from collexport.native import builds
from tests.device.conftest import HERE, IS_REAL, START, build_sim
from tests.fork_server import TORCH
from tests.harness import ROOT, Job

ROUNDS = 5
CASES = {
    "bare": {"disabled": 1},
    "native": {"capture": "native"},
    "native, timing=host": {"capture": "native", "timing": "host"},
    "python": {"capture": "python"},
}
COLUMNS = {
    "synchronous": "a synchronous call, µs",
    "asynchronous": "an asynchronous one and its wait, µs",
    "background": "background threads, µs a call",
    "step": "a step of 20 calls, ms",
}


def measure(environment, settings):
    with tempfile.TemporaryDirectory() as folder:
        options = {"preload": TORCH, **START, **settings}
        job = Job(Path(folder), HERE / "jobs/overhead.py", ranks=1, env=environment, **options)
        try:
            return job.finish()[0]
        finally:
            job.kill()


def main():
    path = [HERE / "jobs", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, path))}
    library = builds.find() or builds.build(builds.cache_folder())
    if not IS_REAL:
        environment["SIM_LIBRARY"] = str(build_sim(library.parent))
    rounds = [{name: measure(environment, case) for name, case in CASES.items()} for _ in range(ROUNDS)]
    print(rounds[0]["bare"]["machine"])
    print("| |", " | ".join(COLUMNS.values()), "|\n" + "|---" * (1 + len(COLUMNS)) + "|")
    for name in CASES:
        base = 0 if name == "bare" else 1
        figures = [statistics.median(r[name][key] - base * r["bare"][key] for r in rounds) for key in COLUMNS]
        print(f"| {name} |", " | ".join(f"{figure:{'+' * base}.1f}" for figure in figures), "|")


if __name__ == "__main__":
    main()
