"""Parses the command line and hands over to one command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from collexport.cli import analyze, build, demo, doctor, run, serve, status
from collexport.cli.exit_codes import COULD_NOT_TELL, INTERRUPTED, CommandError, say
from collexport.export.text import printable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="collexport",
        description="Says which rank holds up a distributed PyTorch job, why, and what that costs.",
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    modules = {
        "demo": demo,
        "run": run,
        "status": status,
        "analyze": analyze,
        "serve": serve,
        "doctor": doctor,
        "build": build,
    }
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # names come from the job, and the locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = int(arguments.run(arguments))
        if sys.stdout:  # None where a launcher has closed it
            sys.stdout.flush()
        return code
    except CommandError as error:
        say(printable(str(error)))
        return COULD_NOT_TELL
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return COULD_NOT_TELL
    except Exception as error:  # Python's own exit code would be that of a finding
        say(f"internal error: {printable(repr(error))}. Please report it.")
        return COULD_NOT_TELL
    except KeyboardInterrupt:
        return INTERRUPTED
