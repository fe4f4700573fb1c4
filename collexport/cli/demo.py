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

from collexport.cli.outcome import CommandError
from collexport.demo.scenarios import RANKS, SCENARIOS
from collexport.export import text
from collexport.report import parse_report

STOP_SECONDS = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    described = "; ".join(f"{name}: {scenario.story}" for name, scenario in SCENARIOS.items())
    parser.add_argument(
        "scenario", nargs="?", default="gc", choices=SCENARIOS, metavar="SCENARIO", help=described
    )


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise CommandError("the demo trains a model, and torch is not installed. Run `pip install torch`.")
    scenario = SCENARIOS[arguments.scenario]
    print(f"Training a small model on {RANKS} ranks, where {scenario.story}.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="collexport-demo-") as folder:
        result = Path(folder, "report.json")
        code = _launch(arguments.scenario, result)
        if code != 0 or not result.exists():
            raise CommandError(f"the demo's job failed with exit code {code}. Its output is above.")
        report = parse_report(json.loads(result.read_text()))

    print(f"\nThe verdict, as `collexport status` shows it:\n\n{text.full(report)}")
    if not scenario.is_answered_by(report):
        raise CommandError("that is not what was planted. Is this machine very busy?")
    return 0


def _launch(scenario: str, result: Path) -> int:
    environment = {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "PYTHONWARNINGS": "ignore:Failed to initialize NumPy",
        **os.environ,
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = subprocess.Popen(
        [*torchrun, *rendezvous, "-m", "collexport.demo.job", scenario, result], env=environment
    )
    try:
        return job.wait()
    finally:
        job.terminate()  # torchrun passes it on to the ranks
        job.wait(STOP_SECONDS)
