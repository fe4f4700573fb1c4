"""The time of `collexport analyze` by the size of a table: `python -m benchmarks.analyze [ROWS ...]`."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.simulation import faults, shapes
from tests.simulation.tables import as_text, rows_of

RANKS = 16
ROWS_PER_SECOND = 120  # of the job below, roughly


def seconds_for(path):
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "collexport", "analyze", path], capture_output=True, text=True
    )
    assert done.stdout.startswith("rank 5 costs"), done
    return time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[70_000, 700_000], metavar="ROWS")
    sizes = sorted(parser.parse_args().sizes)
    job = shapes.pipelined(faults.sleeps(1.0, 5), seconds=sizes[-1] / ROWS_PER_SECOND, scale=20)
    rows = sorted(rows_of(job, RANKS), key=lambda row: float(row[4]))
    assert len(rows) >= sizes[-1], len(rows)
    with tempfile.TemporaryDirectory() as folder:
        for size in sizes:
            Path(folder, f"{size}.csv").write_text(as_text(rows[:size]))
        del rows
        times = [seconds_for(Path(folder, f"{size}.csv")) for size in sizes]
    for size, seconds in zip(sizes, times, strict=True):
        print(f"{size:,} rows: {seconds:.1f} s, {seconds / times[0]:.1f} times the first")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000:.0f} MB")
