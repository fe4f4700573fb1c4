"""A stand-in for the CUDA runtime and NCCL, on which PyTorch's own CUDA build runs with no GPU.

`eval "$(python -m tests.device.stand_in)"` switches it on in a shell.
"""

import fcntl
import hashlib
import re
import subprocess
from pathlib import Path

from collexport.native import compiler

SOURCES = Path(__file__).parent
BUILDS = SOURCES.parents[2] / "build" / "stand-in"
RUNTIME = "libcudart.so.13"
CUDA = compiler.torch_folder().parent / "nvidia" / "cu13"
# The headers in `crt` are a package of their own, nvidia-cuda-crt.
CAN_BE_BUILT = (CUDA / "lib" / RUNTIME).exists() and (CUDA / "include" / "crt").exists()


def variables():
    """Returns those that switch it on. It is built first, unless that has been done."""
    sources = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, CUDA / "lib" / RUNTIME]))
    folder = BUILDS / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (driver := folder / "libcuda.so.1").exists():
            _compile(folder)
            driver.symlink_to(RUNTIME)
    return {"LD_PRELOAD": str(folder / RUNTIME), "LD_LIBRARY_PATH": str(folder)}


def _compile(folder):
    """A call of the runtime that the stand-in lacks says so, and fails with cudaErrorNotSupported."""
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", CUDA / "lib" / RUNTIME], text=True)
    lacking = 'extern "C" [[gnu::weak]] int {0}() {{ fputs("stand-in: no {0}\\n", stderr); return 801; }}\n'
    stubs = "".join(map(lacking.format, re.findall(r" T (\w+)", symbols)))
    (folder / "lacking.cpp").write_text(f"#include <cstdio>\n{stubs}")
    (folder / "versions").write_text(f"{RUNTIME} {{ global: cuda*; __cuda*; }};")
    command = [*compiler.find_compiler(), "-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-pthread"]
    command += [f"-I{CUDA / 'include'}", *SOURCES.glob("*.cpp"), "lacking.cpp", "-o", RUNTIME]
    subprocess.run([*command, f"-Wl,-soname,{RUNTIME},--version-script=versions"], cwd=folder, check=True)
