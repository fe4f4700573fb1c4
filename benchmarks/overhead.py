"""What monitoring costs a rank: `python -m benchmarks.overhead [PART ...]`.

Each case is a process of its own, since a kernel cannot be removed. They take turns on one core.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from statistics import median, quantiles

from benchmarks.busy_job import build, pace, verdict
from collexport.native import builds
from tests.harness import ROOT, clean_environment

CASES = {
    "bare": {},
    "native": {"COLLEXPORT_DISABLED": "0", "COLLEXPORT_CAPTURE": "native"},
    "python": {"COLLEXPORT_DISABLED": "0", "COLLEXPORT_CAPTURE": "python"},
    "torch.profiler": {"WITH_PROFILER": "1"},
    "Flight Recorder": {"TORCH_FR_BUFFER_SIZE": "2000"},
    "DETAIL": {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"},
}
OURS = ["bare", "native", "python"]
KINDS = {"synchronous": (False, False), "asynchronous": (True, False), "each with a new shape": (False, True)}
BASE = {
    "COLLEXPORT_DISABLED": "1",
    "COLLEXPORT_CPU_BUDGET": "0.1",
    "COLLEXPORT_LISTEN": "127.0.0.1:0",
    "COLLEXPORT_RECORDING_DIR": "",
    "TORCH_FR_BUFFER_SIZE": "0",
    "KINETO_LOG_LEVEL": "6",
    "PYTHONPATH": f"{ROOT}:{ROOT / 'examples'}",
}


@contextmanager
def ranks(backend, cases):
    """Yields a function that has one of them measure something."""
    command = [sys.executable, "-m", "benchmarks.overhead_rank", backend]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = {}

    def ask(case, *order):
        print(json.dumps(order), file=processes[case].stdin, flush=True)
        return json.loads(processes[case].stdout.readline())

    try:
        for case in cases:
            processes[case] = subprocess.Popen(command, env=clean_environment() | BASE | CASES[case], **pipes)
        for case in cases:
            assert ask(case, "capture") == (case if case in OURS[1:] else None)
        yield ask
    finally:
        for process in processes.values():
            process.communicate()


def in_turns(ask, cases, rounds, *order):
    results = {case: [] for case in cases}
    for number in range(rounds + 1):
        for case in cases[:: (-1) ** number]:
            results[case].append(ask(case, *order))
    return {case: values[1:] for case, values in results.items()}


def show(title, results, unit, form=lambda own, bare: own - bare):
    """Each against the bare job of the same round: the median, and the quartiles."""
    print(f"\n{title}; bare: {median(bare := results.pop('bare')):.2f}")
    for case, values in results.items():
        low, middle, high = quantiles(map(form, values, bare))
        print(f"  {case:16} {middle:+7.2f} {unit}  ({low:+.2f} to {high:+.2f})", flush=True)


def calls(options):
    for backend, cases in (("fake", [*OURS, "torch.profiler"]), ("gloo", list(CASES))):
        with ranks(backend, cases) as ask:
            for kind, order in KINDS.items():
                results = in_turns(ask, cases, options.rounds, "calls", *order)
                show(f"µs for an all_reduce on {backend}, {kind}", results, "µs")


def steps(options):
    with ranks("gloo", OURS) as ask:
        results = in_turns(ask, OURS, 10 * options.rounds, "steps")
    show("ms for a step of the example", results, "%", lambda own, bare: 100 * (own / bare - 1))


def paced(options):
    with ranks("fake", OURS) as ask:
        show("% of a core at 1,000 calls a second", in_turns(ask, OURS, options.rounds // 8, "paced"), "%")


def gil(options):
    print("\nThe longest holds of the GIL in 10 s, at 1,000 calls a second")
    with ranks("fake", OURS[1:]) as ask:
        for case in OURS[1:]:
            print(f"  {case:16}", ", ".join(f"{ms:.2f} ms" for ms in ask(case, "gil")), flush=True)


def memory(options):
    print("\nMB of resident memory above the bare job's")
    with ranks("fake", OURS[:2]) as ask:
        bare, native = ([ask(case, "paced", 20), ask(case, "memory", 0)][1] for case in OURS[:2])
        print(f"  native, after 20 s at 1,000 calls a second: {native - bare:.1f}", flush=True)
        for tenth in range(1, 11):
            bare, native = (
                ask(case, "memory", options.calls // (10 if case == "native" else 100)) for case in OURS[:2]
            )
            print(f"  native, after {tenth * options.calls // 10:,} calls: {native - bare:.1f}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (calls, steps, paced, gil, memory, pace, verdict, build)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--calls", type=int, default=10**7, help="over which the memory is watched")
    parser.add_argument("--seconds", type=float, default=60, help="for which a busy job is measured")
    options = parser.parse_args()
    builds.find() or builds.build(builds.cache_folder())
    print(f"{len(os.sched_getaffinity(0))} cores")
    for name in options.parts or parts:
        parts[name](options)
