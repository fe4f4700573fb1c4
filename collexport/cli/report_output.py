"""What `status` and `analyze` share: their options, their output and their exit code."""

import argparse
import json
from typing import get_args

from collexport.cli.exit_codes import COULD_NOT_TELL, FINDING, NO_FINDING
from collexport.export import text
from collexport.report import Kind, Report

KINDS = get_args(Kind)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--job", help="the name or run id of a job, where there are several")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_fail_on(parser)


def add_fail_on(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fail-on",
        type=_kinds,
        default=KINDS,
        metavar="KIND,...",
        help=f"exit with 1 only for these of {','.join(KINDS)}",
    )


def show(report: Report, arguments: argparse.Namespace) -> int:
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else text.full(report))
    return exit_code(report, arguments)


def exit_code(report: Report, arguments: argparse.Namespace) -> int:
    if any(finding.kind in arguments.fail_on for finding in report.findings):
        return FINDING
    could_tell = report.findings or report.state in ("healthy", "finished", "stopped")
    return NO_FINDING if could_tell and report.state != "unknown" else COULD_NOT_TELL


def _kinds(value: str) -> list[str]:
    kinds = [kind.strip() for kind in value.split(",")]
    for kind in kinds:
        if kind not in KINDS:
            raise argparse.ArgumentTypeError(f"{kind!r} is no kind of finding. Allowed: {', '.join(KINDS)}")
    return kinds
