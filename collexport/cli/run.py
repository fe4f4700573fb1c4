"""Run a job monitored, with no change to its code. Passes on its signals and its exit code."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from collexport.cli import build
from collexport.cli.child import Child
from collexport.cli.exit_codes import CommandError, say
from collexport.cli.log_follower import Following
from collexport.export.text import printable
from collexport.protocol.wire import RUN_VARIABLE
from collexport.settings import load

STARTUP_FOLDER = Path(__file__).resolve().parents[1] / "probe" / "startup"
# As a shell has them.
NOT_EXECUTABLE, NOT_FOUND, SIGNALLED = 126, 127, 128
EXAMPLE = "collexport run -- torchrun --nproc-per-node 8 train.py"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] -- COMMAND..."
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help=f"as in `{EXAMPLE}`")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not command:
        raise CommandError(f"there is no command to run. Give one, as in `{EXAMPLE}`.")
    if load({}, warn=lambda problem: None).disabled:  # the ranks warn of wrong variables
        return _run(command, None)
    build.on_first_use()
    try:
        folder = tempfile.TemporaryDirectory(prefix="collexport-run-", ignore_cleanup_errors=True)
        following = Following(Path(folder.name, "ranks"))
    except OSError as error:
        say(f"the job runs unmonitored: no pipe can be made ({error}). Set TMPDIR to a local folder.")
        return _run(command, None)
    with folder:
        return _run(command, following)


def _run(command: list[str], following: Following | None) -> int:
    environment = dict(os.environ)
    if following:
        path = os.pathsep.join(filter(None, [str(STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
        environment |= {"PYTHONPATH": path, RUN_VARIABLE: str(following.pipe)}
    try:
        child = Child(command, environment)
    except OSError as error:
        is_script = command[0].endswith(".py")
        remedy = (
            f"Put `{Path(sys.executable).name}` or `torchrun` before it" if is_script else "Check it and PATH"
        )
        say(printable(f"cannot run {command[0]!r}: {error.strerror}. {remedy}."))
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE
    with child:
        code = child.wait()
        if following:
            following.finish(is_interrupted=lambda: child.is_signalled)
    return code if code >= 0 else SIGNALLED - code
