"""Parses the command line and hands over to one command."""

import argparse
import sys
from collections.abc import Sequence

from collexport.cli import analyze, demo, serve, status
from collexport.cli.outcome import COULD_NOT_TELL, INTERRUPTED, CommandError
from collexport.export.text import printable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="collexport",
        description="Says which rank holds up a distributed PyTorch job, why, and what that costs.",
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, module in {"demo": demo, "status": status, "analyze": analyze, "serve": serve}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except CommandError as error:
        print(f"collexport: {printable(str(error))}", file=sys.stderr)
        return COULD_NOT_TELL
    except KeyboardInterrupt:
        return INTERRUPTED
