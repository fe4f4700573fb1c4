"""Run a job monitored, with no change to its code. Passes on its signals and its exit code."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from collexport.cli.child_process import ChildProcess
from collexport.cli.job_watcher import JobWatcher
from collexport.cli.log_follower import LogFollower
from collexport.cli.options import parse_kinds
from collexport.cli.output import CommandError, print_message
from collexport.export.text import printable
from collexport.protocol.wire import RUN_VARIABLE
from collexport.settings import load

STARTUP_FOLDER = Path(__file__).resolve().parents[1] / "probe" / "startup"
# These exit codes are the shell's.
NOT_EXECUTABLE, NOT_FOUND, SIGNALLED = 126, 127, 128
EXAMPLE = "collexport run -- torchrun --nproc-per-node 8 train.py"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--stop-on KIND,...] -- COMMAND..."
    usage = f"end the job on such a finding, once it is recorded, and exit with {os.EX_TEMPFAIL}"
    parser.add_argument("--stop-on", type=parse_kinds, default=[], metavar="KIND,...", help=usage)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help=f"as in `{EXAMPLE}`")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not command:
        raise CommandError(f"there is no command to run. Give one, as in `{EXAMPLE}`.")
    if load({}, warn=lambda problem: None).disabled:  # The ranks will warn of wrong variables.
        return _run(command, None)
    try:
        folder = tempfile.TemporaryDirectory(prefix="collexport-run-", ignore_cleanup_errors=True)
        follower = LogFollower(Path(folder.name, "ranks"))
    except OSError as error:
        print_message(
            f"the job runs unmonitored: no pipe can be made ({error}). Set TMPDIR to a local folder."
        )
        return _run(command, None)
    with folder:
        return _run(command, follower, arguments.stop_on)


def _run(command: list[str], follower: LogFollower | None, stop_on: Sequence[str] = ()) -> int:
    environment = dict(os.environ)
    if follower:
        path = os.pathsep.join(filter(None, [str(STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
        environment |= {"PYTHONPATH": path, RUN_VARIABLE: str(follower.pipe)}
    try:
        child = ChildProcess(command, environment)
    except OSError as error:
        remedy = "Check it and PATH"
        if command[0].endswith(".py"):
            remedy = f"Put `{Path(sys.executable).name}` or `torchrun` before it"
        print_message(printable(f"cannot run {command[0]!r}: {error.strerror}. {remedy}."))
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE
    with closing(child):
        code = _supervise(child, follower, stop_on) if follower else child.wait() or 0
    return code if code >= 0 else SIGNALLED - code


def _supervise(child: ChildProcess, follower: LogFollower, stop_on: Sequence[str]) -> int:
    watcher = JobWatcher(lambda: follower.latest, stop_on)
    code = child.wait(until=lambda: watcher.stop_reason)
    if code and not child.is_stopping:  # Another node may have begun to end the job.
        watcher.wait_for_verdict(is_interrupted=lambda: child.is_signalled)
    if code != 0 and watcher.stop_reason:
        print_message(printable(f"ending the job on this node, as --stop-on asks: {watcher.stop_reason}."))
        child.end()
        watcher.wait_for_verdict(is_interrupted=lambda: child.is_signalled)
        code = os.EX_TEMPFAIL
    follower.finish(is_interrupted=lambda: child.is_signalled)
    return code or 0
