"""Run a small real job with a planted fault, and show the verdict."""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from collexport.cli.output import CommandError
from collexport.demo.scenarios import RANKS, SCENARIOS
from collexport.export import text
from collexport.native import builds
from collexport.report import Finding, Report, parse_report

STOP_SECONDS = 10.0
RUN_SECONDS = 8
# Two runs' step times can be compared only if each has averaged over many pauses.
MEASURING_SECONDS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "scenario",
        nargs="?",
        default="gc",
        choices=SCENARIOS,
        metavar="SCENARIO",
        help="see --list; gc by default",
    )
    parser.add_argument("--list", action="store_true", help="show the scenarios")
    parser.add_argument(
        "--fix",
        action="store_true",
        help="for gc: run the job again with planned_gc(), and compare the gains",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.list:
        width = max(map(len, SCENARIOS))
        print("\n".join(f"{name:{width}}  {scenario.description}" for name, scenario in SCENARIOS.items()))
        return 0
    if arguments.fix and arguments.scenario != "gc":
        raise CommandError(
            "--fix shows planned_gc(), which cures the scenario gc. Run `collexport demo gc --fix`."
        )
    if importlib.util.find_spec("torch") is None:
        raise CommandError("the demo trains a model, and torch is not installed. Run `pip install torch`.")
    scenario = SCENARIOS[arguments.scenario]
    print(f"Training a small model on {RANKS} ranks, where {scenario.description}.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report, step_seconds = _train(arguments.scenario, MEASURING_SECONDS if arguments.fix else RUN_SECONDS)

    print(f"\nThe verdict, as `collexport status` shows it:\n\n{text.full(report)}", flush=True)
    if not scenario.matches(report):
        raise CommandError("that is not what was planted. Is this machine very busy?")
    if arguments.fix:
        _measure_fix(arguments.scenario, report.findings[0], step_seconds)
    return 0


def _measure_fix(scenario: str, finding: Finding, step_seconds: float) -> None:
    every = finding.evidence["suggested_every"]
    print(f"\nTraining it again, with collexport.planned_gc(every={every}).", flush=True)
    _, fixed_seconds = _train(scenario, MEASURING_SECONDS, every)
    before_ms, after_ms = 1000 * step_seconds, 1000 * fixed_seconds
    print(f"\nA step took {before_ms:.0f} ms without it, and {after_ms:.0f} ms with it.")
    print(f"Predicted gain: {finding.evidence['planned_gc_gain']:.0%}")
    print(f"Measured gain: {1 - fixed_seconds / step_seconds:.0%}")


def _train(scenario: str, min_seconds: float, every: int = 0) -> tuple[Report, float]:
    """Runs the demo's job, and returns its report and the mean time of a step."""
    with tempfile.TemporaryDirectory(prefix="collexport-demo-") as folder:
        result = Path(folder, "result.json")
        code = _run_torchrun(scenario, str(result), str(min_seconds), str(every))
        if code != 0 or not result.exists():
            raise CommandError(f"the demo's job failed with exit code {code}. Its output is above.")
        report, step_seconds = json.loads(result.read_text())
    return parse_report(report), step_seconds


def _run_torchrun(*arguments: str) -> int:
    environment = {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "PYTHONWARNINGS": "ignore:Failed to initialize NumPy",
        "COLLEXPORT_CAPTURE": "auto" if builds.find() else "python",  # it would end before a build
        **os.environ,
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = subprocess.Popen([*torchrun, *rendezvous, "-m", "collexport.demo.job", *arguments], env=environment)
    try:
        return job.wait()
    finally:
        job.terminate()  # torchrun forwards the signal to the ranks.
        job.wait(STOP_SECONDS)
