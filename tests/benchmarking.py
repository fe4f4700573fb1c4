"""Runs a benchmark as its user does."""

import subprocess
import sys

from tests.harness import ROOT, clean_environment


def output_of(command, cache):
    """`cache` is the XDG_CACHE_HOME with the native kernel."""
    name, *arguments = command.split()
    done = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", *arguments],
        cwd=ROOT,
        env=clean_environment() | {"XDG_CACHE_HOME": str(cache)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
