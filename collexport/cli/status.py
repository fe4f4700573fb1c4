"""Show the live report. Exits with 0 if there is no finding, 1 if there is one, 2 if it cannot tell."""

import argparse
import json
from dataclasses import asdict

from collexport.cli import options
from collexport.cli.job_finder import JobFinder
from collexport.cli.output import print_report
from collexport.export import job_list


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url",
        nargs="?",
        metavar="URL",
        help="the hub (default: COLLEXPORT_HUB, else that of your running job)",
    )
    options.add_report_options(parser)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--list", action="store_true", help="list the jobs, the worst first")
    modes.add_argument("--watch", action="store_true", help="follow the job until it ends")


def run(arguments: argparse.Namespace) -> int:
    finder = JobFinder(arguments.url, options.load_settings())
    if arguments.list:
        entries = [entry for entry in finder.entries() if arguments.job in (None, entry.job, entry.run_id)]
        entries = job_list.worst_first(entries)
        as_json = {"jobs": list(map(asdict, entries))}
        print(json.dumps(as_json, indent=2) if arguments.json else job_list.as_text(entries))
        return 0
    if arguments.watch:
        from collexport.cli import watch  # It imports rich, which is slow.

        return watch.run(finder, arguments)
    return print_report(finder.find(arguments.job).report, arguments)
