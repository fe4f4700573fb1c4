"""What timing a GPU costs: `python -m benchmarks.device`, with a CUDA build of torch.

It runs on a GPU if there is one, and else on the stand-in.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from collexport.native import builds
from tests.device import machine
from tests.harness import Job

CONNECTIONS = {"several connections": {}, "one connection": machine.ONE_CONNECTION}
CASES = {
    "bare": {"disabled": 1},
    "native": {"capture": "native"},
    "native, TIMING=device": {"capture": "native", "timing": "device"},
    "python": {"capture": "python"},
}
COLUMNS = {
    "synchronous": "a synchronous call, µs",
    "asynchronous": "an asynchronous one and its wait, µs",
    "background": "other threads, µs a call",
    "step": "a step of 100 calls, ms",
    "overlap": "two kernels of 10 ms that overlap, ms",
    "replay": "the same as a graph, ms",
    "transformer": "a transformer's step with DDP, ms",
}


def measure(repeats, env, settings):
    with tempfile.TemporaryDirectory() as folder:
        options = machine.job_options(env) | settings
        job = Job(Path(folder), machine.JOBS / "overhead.py", repeats, ranks=1, **options)
        try:
            return job.finish()[0]
        finally:
            job.kill()


def show(title, rounds):
    """Each case against the bare job of the same round."""
    print(f"\n{rounds[0]['bare']['machine']}\n")
    print(f"| {title} |", " | ".join(COLUMNS.values()), "|\n" + "|---" * (1 + len(COLUMNS)) + "|")
    for name in CASES:
        base = 0 if name == "bare" else 1
        figures = [statistics.median(r[name][key] - base * r["bare"][key] for r in rounds) for key in COLUMNS]
        print(f"| {name} |", " | ".join(f"{figure:{'+' * base}.2f}" for figure in figures), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="processes for each case")
    parser.add_argument("--repeats", type=int, default=5, help="of each measurement in a process")
    options = parser.parse_args()
    builds.find() or builds.build(builds.cache_folder())
    os.environ.update(machine.variables())
    for title, env in CONNECTIONS.items():
        rounds = [
            {name: measure(options.repeats, env, settings) for name, settings in CASES.items()}
            for _ in range(options.rounds)
        ]
        show(title, rounds)


if __name__ == "__main__":
    main()
