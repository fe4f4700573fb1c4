"""The options and settings that several commands share."""

import argparse
from typing import get_args

from collexport.cli.output import CommandError, print_message
from collexport.report import Kind
from collexport.settings import Settings, load

KINDS = get_args(Kind)


def load_settings(**keywords: object) -> Settings:
    try:
        return load(keywords, print_message)
    except ValueError as error:
        raise CommandError(error) from None


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", help="the name, run id or Slurm id of a job, where there are several")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_fail_on(parser)


def add_fail_on(parser: argparse.ArgumentParser) -> None:
    usage = f"exit with 1 only for these of {','.join(KINDS)}"
    parser.add_argument("--fail-on", type=parse_kinds, default=KINDS, metavar="KIND,...", help=usage)


def parse_kinds(value: str) -> list[str]:
    kinds = [kind.strip() for kind in value.split(",")]
    for kind in kinds:
        if kind not in KINDS:
            raise argparse.ArgumentTypeError(f"{kind!r} is no kind of finding. Allowed: {', '.join(KINDS)}")
    return kinds
