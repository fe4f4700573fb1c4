"""`make test-gpu`: runs tests/device on NCCL and prints the overhead, with the Python that has torch.

It needs no network. The other packages come from the wheels in FOLDER, if that exists.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
HAS_GPU = "import torch; assert torch.cuda.is_available() and torch.distributed.is_nccl_available()"


def main(folder):
    if subprocess.run([sys.executable, "-c", HAS_GPU], stderr=subprocess.DEVNULL).returncode:
        print(f"Skipped: {sys.executable} has no torch with NCCL and a GPU. GPU_PYTHON names another.")
        return 0
    return run(Path(folder), "cuda")


def run(folder, device, *arguments):
    with tempfile.TemporaryDirectory() as packages:
        for wheel in folder.glob("*.whl"):
            zipfile.ZipFile(wheel).extractall(packages)
        environment = os.environ | {"TEST_DEVICE": device, "PYTHONPATH": f"{ROOT}{os.pathsep}{packages}"}
        commands = (["pytest", "tests/device", *arguments], ["benchmarks.device"])
        return max(
            subprocess.run([sys.executable, "-m", *c], cwd=ROOT, env=environment).returncode for c in commands
        )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
