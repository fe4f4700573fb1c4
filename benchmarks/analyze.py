"""The time and memory of `collexport analyze`: `python -m benchmarks.analyze {table,log,traces} [SIZE ...]`.

A size is in rows for a table, in megabytes for a log, and in steps for the traces of four ranks.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.harness import ROOT
from tests.simulation import faults, kineto, shapes
from tests.simulation.tables import as_text, rows_of

RANKS = 16
ROWS_PER_SECOND = 120  # of the table's job, roughly
KERNELS = 150  # in each layer of the traces' job, which gives 4,000 events in a rank's step
LOG_LINES = (
    "[rank{rank}]: 2026-01-02 03:04:05 INFO step {step} | loss 2.3456 | lr 3.0e-04 | 41,200 tokens/s\n"
    "node-a:4711:4790 [{rank}] NCCL INFO AllReduce: opCount {step:x} count 8388608 datatype 9 op 0 root 0\n"
    "\r\x1b[32m 45%|████▌     | {step}/90000 [00:03<00:04,  2.31it/s]\x1b[0m\n"
)
LOAD_WITH_HTA = (
    "import sys; from hta.trace_analysis import TraceAnalysis; TraceAnalysis(trace_dir=sys.argv[1])"
)


def write_table(folder, size):
    job = shapes.pipelined(faults.sleeps(1.0, 2), seconds=size / ROWS_PER_SECOND, scale=20)
    rows = sorted(rows_of(job, RANKS), key=lambda row: float(row[4]))
    assert len(rows) >= size, len(rows)
    (path := folder / "job.csv").write_text(as_text(rows[:size]))
    return path


def write_log(folder, size):
    lines = (LOG_LINES.format(rank=rank, step=step) for step in range(1000) for rank in range(4))
    megabyte = "".join(lines).encode()[: 10**6 - 1] + b"\n"
    with open(path := folder / "job.log", "wb") as file:
        file.writelines([megabyte] * size)
        file.write((ROOT / "tests" / "importers" / "logs" / "nccl-sleep.log").read_bytes())
    return path


def write_traces(folder, size):
    def fault(own, step):
        own.speed = 0.6 if own.rank == 2 else 1

    return kineto.write(folder, kineto.simulate(kineto.ddp, fault, size, kernels=KERNELS))


KINDS = {
    "table": (write_table, [70_000, 700_000]),
    "log": (write_log, [100, 1000]),
    "traces": (write_traces, [5, 50]),
}


def memory_of(pid):
    """Returns the bytes of a process and its children, in which a page that they share counts once."""
    with suppress(OSError, IndexError):
        own = 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
        children = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return own + sum(memory_of(child) for pids in children for child in pids)
    return 0


def measure(*command):
    """Returns the output, the wall time, the CPU time and the peak memory."""
    began, before, peak = time.perf_counter(), os.times(), 0
    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as process,
    ):
        while process.poll() is None:
            peak = max(peak, memory_of(process.pid))
            time.sleep(0.05)
        output.seek(0)
        cpu_seconds = sum(os.times()[2:4]) - sum(before[2:4])
        return f"{output.read()}exit {process.returncode}", time.perf_counter() - began, cpu_seconds, peak


def show(name, seconds, cpu_seconds, peak):
    print(f"{name}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {peak / 1e6:.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("sizes", nargs="*", type=int, metavar="SIZE")
    parser.add_argument(
        "--hta", metavar="PYTHON", help="a Python with HolisticTraceAnalysis, to compare with"
    )
    options = parser.parse_args()
    write, sizes = KINDS[options.kind]
    for size in options.sizes or sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = write(Path(folder), size)
            megabytes = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6
            output, *figures = measure(sys.executable, "-m", "collexport", "analyze", path)
            assert any(line.startswith("rank 2 ") for line in output.splitlines()), output
            show(f"{options.kind} of {size:,} ({megabytes:,.0f} MB)", *figures)
            if options.hta:
                output, *figures = measure(options.hta, "-c", LOAD_WITH_HTA, path)
                assert output.endswith("exit 0"), output
                show("  HolisticTraceAnalysis loads them", *figures)


if __name__ == "__main__":
    main()
