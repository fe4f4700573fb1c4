"""Show the live report. Exits with 0 if there is no finding, 1 if there is one, 2 if it cannot tell."""

import argparse
import json
from dataclasses import asdict

from collexport.cli import report_output
from collexport.cli.exit_codes import settings
from collexport.cli.job_finder import Finder
from collexport.export import job_list


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url",
        nargs="?",
        metavar="URL",
        help="the hub (default: COLLEXPORT_HUB, else that of your running job)",
    )
    report_output.add_arguments(parser)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--list", action="store_true", help="list the jobs, the worst first")
    modes.add_argument("--watch", action="store_true", help="follow the job until it ends")


def run(arguments: argparse.Namespace) -> int:
    finder = Finder(arguments.url, settings())
    if arguments.list:
        entries = job_list.worst_first(
            e for e in finder.entries() if arguments.job in (None, e.job, e.run_id)
        )
        as_json = {"jobs": list(map(asdict, entries))}
        print(json.dumps(as_json, indent=2) if arguments.json else job_list.as_text(entries))
        return 0
    if arguments.watch:
        from collexport.cli import watch  # rich is slow to import

        return watch.run(finder, arguments)
    return report_output.show(finder.find(arguments.job).report, arguments)
