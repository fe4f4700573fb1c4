"""Parses the command line and hands over to one command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from collexport.cli import analyze, build, compare, demo, doctor, nodes, run, serve, status
from collexport.cli.output import INCONCLUSIVE, INTERRUPTED, CommandError, print_message
from collexport.export.text import printable
from collexport.version import __version__


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="collexport",
        description="Says which rank holds up a distributed PyTorch job, why, and what that costs.",
    )
    parser.add_argument("--version", action="version", version=f"collexport {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for module in (demo, run, status, analyze, compare, nodes, serve, doctor, build):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names come from the job, and the locale may be ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = int(arguments.run(arguments))
        if sys.stdout:  # It is None where a launcher has closed it.
            sys.stdout.flush()
        return code
    except CommandError as error:
        print_message(printable(str(error)))
        return INCONCLUSIVE
    except BrokenPipeError:  # The reader has closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return INCONCLUSIVE
    except Exception as error:  # Python's own exit code would be that of a finding.
        print_message(f"internal error: {printable(repr(error))}. Please report it.")
        return INCONCLUSIVE
    except KeyboardInterrupt:
        return INTERRUPTED
