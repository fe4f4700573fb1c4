"""The options `--trace` and `--step` of `analyze`, which write a timeline for Perfetto."""

import argparse
import os
from pathlib import Path

from collexport.analysis.timeline.buffer import TimelineBuffer
from collexport.analysis.timeline.view import NoTimeline
from collexport.cli.output import CommandError
from collexport.export import perfetto
from collexport.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trace", type=Path, metavar="FILE", help="also write a timeline for Perfetto")
    usage = "the step that the timeline shows (default: the costliest)"
    parser.add_argument("--step", type=int, metavar="N", help=usage)


def buffer_for(arguments: argparse.Namespace) -> TimelineBuffer | None:
    """Returns the observer to attach to the analysis, if a timeline is wanted."""
    if arguments.trace is None:
        if arguments.step is not None:
            raise CommandError("--step chooses the step of a timeline. Give --trace FILE too.")
        return None
    if arguments.step is not None and arguments.step < 0:
        raise CommandError(f"there is no step {arguments.step}. Steps are numbered from 0.")
    if arguments.html and os.path.realpath(arguments.html) == os.path.realpath(arguments.trace):
        raise CommandError(f"--html and --trace both name {arguments.trace}. Give each a file of its own.")
    return TimelineBuffer(arguments.step)


def save(timeline: TimelineBuffer, report: Report, arguments: argparse.Namespace) -> None:
    try:
        excerpt = timeline.view().excerpt()
    except NoTimeline as error:
        remedy = "Leave out --trace" if arguments.step is None else "Give another --step, or none"
        raise CommandError(f"{error}. {remedy}.") from None
    try:
        with open(arguments.trace, "w", encoding="ascii") as file:
            file.writelines(perfetto.pieces(excerpt, report))
    except OSError as error:
        problem = f"cannot write {arguments.trace} ({error.strerror})."
        raise CommandError(f"{problem} Give --trace another file.") from None
