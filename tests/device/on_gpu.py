"""`make test-gpu`: runs tests/device on a GPU and prints the overhead, with the Python that has torch.

It needs no network. The other packages come from the wheels in FOLDER, if that exists.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
HAS_GPU = "import torch; assert torch.cuda.is_available() and torch.distributed.is_nccl_available()"
INSTALL = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target"]
# An interrupted part still prints what it has found.
WITHIN_EIGHT_MINUTES = ["timeout", "--signal=INT", "--kill-after=15", "460"]


def pytest_on(*names, named=""):
    return ["pytest", "-v", "--tb=short", *(f"tests/device/test_{name}.py" for name in names), "-k", named]


# The most telling first.
PARTS = {
    "harmless": pytest_on("harmless", "real_gpu"),
    "gc": pytest_on("verdicts", named="pause"),
    "slow": pytest_on("verdicts", named="not pause and not graph"),
    "hang": pytest_on("hangs", named="not graph"),
    "overhead": ["benchmarks.device"],
    "graphs": pytest_on("verdicts", "hangs", named="graph"),
    "timing": pytest_on("timing", "clock"),
    "others": pytest_on("native", "planned_gc", "steps"),
}


def run(part, packages):
    """Returns whether the part has passed."""
    variables = {"PYTHONPATH": f"{ROOT}{os.pathsep}{packages}", "PYTHONUNBUFFERED": "1"}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    variables["PATH"] = f"{os.environ['PATH']}{os.pathsep}{packages}/bin"
    command, began = [*WITHIN_EIGHT_MINUTES, sys.executable, "-m", *PARTS[part]], time.monotonic()
    has_passed = subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode == 0
    print(f"{part}: {'passed' if has_passed else 'FAILED'} in {time.monotonic() - began:.0f} s", flush=True)
    return has_passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    if subprocess.run([sys.executable, "-c", HAS_GPU], stderr=subprocess.DEVNULL).returncode:
        print(f"Skipped: {sys.executable} has no torch with NCCL and a GPU. GPU_PYTHON names another.")
        return 0
    with tempfile.TemporaryDirectory() as packages:
        if wheels := list(options.folder.glob("*.whl")):
            subprocess.run([sys.executable, *INSTALL, packages, *wheels], check=True)
        failed = [part for part in options.parts or PARTS if not run(part, packages)]
    return f"These parts have failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
