"""Compiles the native kernel for the installed torch, which it does not import."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path
from typing import Any

from collexport.native import device_constants, work_methods
from collexport.protocol import events, ring

SOURCES = Path(__file__).parent
MODULE = "collexport_native"
# A compiler or a smoke test that runs for longer than this is assumed to hang.
LIMIT_SECONDS = 600
_FLAGS = ("BLOCKING", "UNTIMED", "FAILED", "REJECTED", "DEVICE", "SIDE_STREAM", "INEXACT", "POLLED", "HOOKED")
_OF_EVENTS = ("CAPTURED_FIELDS", "LEAD_SHIFT", "MAX_POLL_GAP_NS", "MAX_TAGS", "NO_BACKWARD")
_OF_RING = ("MAX_DESCRIPTIONS", "RECORDS_AT", "SHAPES_AT", "SHAPES_SHIFT", "SHAPE_SLOTS", "SHAPE_SLOT_BYTES")
# What the C++ shares with Python is declared once, in Python.
CONSTANTS = {
    **{name: getattr(events, name) for name in _OF_EVENTS},
    **{name: getattr(ring, name) for name in _OF_RING},
    **{name: value for name, value in vars(device_constants).items() if name.isupper()},
    **{f"OPERATION_{name}": int(events.Operation[name]) for name in ("BARRIER", "SEND")},
    **{f"PHASE_{name}": getattr(events, name) for name in ("START", "WAIT", "END")},
    **{f"FLAG_{name}": getattr(events, name) for name in _FLAGS},
    **{f"CURSOR_{name}": getattr(ring, name) for name in ("DROPPED", "HEAD", "TAIL", "SKIPPED")},
}


class BuildError(Exception):
    """A build has failed. The message gives the cause and the remedy, and `output` is the compiler's."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


def torch_folder() -> Path:
    if (torch := sys.modules.get("torch")) is not None:
        origin = getattr(torch, "__file__", None)
    else:
        origin = getattr(importlib.util.find_spec("torch"), "origin", None)
    if origin is None:
        raise BuildError("torch is not installed. Run this with the job's Python.")
    return Path(origin).parent


def find_compiler() -> list[str]:
    """Returns the compiler's command. Raises BuildError if anything that a build needs is missing."""
    if sys.platform != "linux":
        raise BuildError("native capture needs Linux.")
    if ring.IS_FREE_THREADED:
        raise BuildError("native capture would turn the GIL of this free-threaded Python back on.")
    wanted = [shlex.split(given)] if (given := os.environ.get("CXX", "").strip()) else [["c++"], ["clang++"]]
    if (command := next((words for words in wanted if shutil.which(words[0])), None)) is None:
        raise BuildError(f"there is no compiler {wanted[0][0]!r}. Install g++, or name one in CXX.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError("Python's headers are missing. Install them, as with `apt install python3-dev`.")
    return command


def compile_in(folder: Path, limit_seconds: float | None) -> Path:
    """Returns the library, which has passed a smoke test in a process of its own."""
    compiler, torch, library = find_compiler(), torch_folder(), folder / f"{MODULE}.so"
    stack_hash, run = folder / "stack_hash.o", partial(_run, folder, limit_seconds)
    common = [*compiler, "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-w"]
    common += {f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")}
    macros = [f"-D{name}={value}" for name, value in CONSTANTS.items()]
    (folder / "work_methods.inc").write_text(work_methods.overrides(_work_header(torch)))
    run("the compiler", [*common, "-x", "c", "-c", SOURCES / "stack_hash.c", "-o", stack_hash])
    sources: list[str | Path] = [
        "-std=c++20",
        "-fno-access-control",
        *macros,
        f"-I{folder}",
        f"-I{torch / 'include'}",
    ]
    sources += [SOURCES / "module.cpp", stack_hash]
    sources += [f"-idirafter{Path(sys.prefix, 'include')}"]  # conda keeps pybind11 apart from torch
    links = ["-shared", "-s", f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10", "-o", library]
    run("the compiler", [*common, *sources, *links])
    run("its trial", [sys.executable, "-m", "collexport.probe.capture.native_smoke_test", library])
    return library


def _work_header(torch: Path) -> str:
    try:
        return (torch / "include/torch/csrc/distributed/c10d/Work.hpp").read_text()
    except OSError as error:
        raise BuildError(f"torch's headers are missing ({error}). Install torch from a wheel.") from None


def environment() -> dict[str, str]:
    """Returns the variables of a build. It lacks the job's own, so that the smoke test becomes no rank."""
    kept = {n: v for n, v in os.environ.items() if not n.startswith(("COLLEXPORT_", "TORCH"))}
    return kept | {"PYTHONPATH": os.pathsep.join([str(SOURCES.parents[1]), str(torch_folder().parent)])}


def _run(folder: Path, limit_seconds: float | None, what: str, command: list[Any]) -> None:
    remedy = "It needs C++20, as in g++ 11 or later; name another compiler in CXX."
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment() | {"TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=limit_seconds,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"{what} could not be run ({type(error).__name__}). {remedy}", str(error)) from None
    if done.returncode:
        raise BuildError(f"{what} has failed with code {done.returncode}. {remedy}", done.stderr)
