"""Compile native capture for the installed torch."""

import argparse
import threading
import time
from pathlib import Path

from collexport.cli.output import CommandError, print_message
from collexport.native import builds, compiler
from collexport.native.compiler import BuildError

PROGRESS_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--environment",
        action="store_true",
        help="keep it in this Python's environment, as for an image, and not in your cache",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        if arguments.environment:
            print(_build(builds.environment_folder()))
        else:
            print(builds.find() or _build(builds.cache_folder()))
    except BuildError as error:
        raise CommandError(f"native capture was not built: {error}") from None
    return 0


def _build(folder: Path) -> Path:
    def show_progress(began: float) -> None:
        while not done.wait(PROGRESS_SECONDS):
            print_message(f"still compiling, after {time.monotonic() - began:.0f} s")

    if (library := folder / builds.file_name()).exists():
        return library
    compiler.find_compiler()
    print_message("compiling native capture for this torch. That takes about half a minute, once.")
    done = threading.Event()
    threading.Thread(target=show_progress, args=[time.monotonic()], daemon=True).start()
    try:
        return builds.build(folder)
    finally:
        done.set()
