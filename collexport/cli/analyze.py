"""Report on a job after the fact, from its log, profiler traces, dumps, recording or event table."""

import argparse
import atexit
import gc
import itertools
import mmap
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.offline import Observers
from collexport.cli import options, trace_file
from collexport.cli.output import CommandError, print_report, progress_display
from collexport.export.page.document import saved_page
from collexport.importers import kinds
from collexport.importers.flight_recorder import dump, files
from collexport.importers.reports import report_on
from collexport.reader_types import Progress, UnreadableInput
from collexport.recording.replay import replay
from collexport.recording.runs import Run, is_run, runs_in
from collexport.report import Report
from collexport.settings import Settings

# The input stays in memory to the end, and the collector would go through it again and again.
GC_THRESHOLD = 200_000
# We give up while this much memory is left. With none at all, Python can loop for ever as it raises an error.
SPARE_BYTES = 8 * 2**20
_RECORDED_SUFFIXES = (".json", ".gz")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="files of one job, or folders of them, or the prefix of its dumps (default: the newest run)",
    )
    options.add_report_options(parser)
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as one web page")
    trace_file.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    settings, thresholds = options.load_settings(), gc.get_threshold()
    paths = arguments.path or [_recording_folder(settings)]
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # Otherwise Python would go through the input once more as it exits.
    try:
        with suppress(MemoryError):
            return print_report(_report_and_save(paths, arguments, settings), arguments)
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()  # Only now has the error let go of the input, and the message needs memory too.
    raise CommandError(f"{paths[0]} is too large for this machine's memory. Give a part of it.")


def _report_and_save(paths: Sequence[Path], arguments: argparse.Namespace, settings: Settings) -> Report:
    history = None if arguments.html is None else LostTimeHistory(is_whole=True)
    observers = Observers(history, trace_file.buffer_for(arguments))
    try:
        for option, target in (("--html", arguments.html), ("--trace", arguments.trace)):
            if target is not None and (reason := _why_unwritable(target, paths)):
                raise _unwritable(target, reason, option)
        with progress_display() as progress:
            report = _analyze(paths, arguments.job, settings, _with_memory_check(progress), observers)
    except UnreadableInput as error:
        raise CommandError(error) from None
    except OSError as error:
        problem = f"cannot read {error.filename or paths[0]} ({error.strerror})."
        raise CommandError(f"{problem} Check the path and its permissions.") from None
    if observers.timeline is not None:
        trace_file.save(observers.timeline, report, arguments)
    if history is not None:
        try:
            arguments.html.write_text(saved_page(report, history), encoding="utf-8")
        except OSError as error:
            raise _unwritable(arguments.html, error.strerror, "--html") from None
    return report


def _with_memory_check(progress: Progress) -> Progress:
    def checked(task: str, share: float) -> None:
        try:
            mmap.mmap(-1, SPARE_BYTES, mmap.MAP_PRIVATE).close()
        except OSError:
            raise MemoryError from None
        progress(task, share)

    return checked


def _why_unwritable(target: Path, sources: Sequence[Path]) -> str | None:
    """Says why a file cannot be written. This comes before the analysis, which may take minutes."""
    if os.path.isdir(target):
        return "it is a folder"
    if not os.path.isdir(target.parent):
        return f"there is no folder {target.parent}"
    if not os.access(target if os.path.exists(target) else target.parent, os.W_OK):
        return "permission denied"
    return "it is part of the input" if _is_input(Path(os.path.realpath(target)), sources) else None


def _is_input(target: Path, sources: Sequence[Path]) -> bool:
    """Any dump and any recording's file counts. A hard link shows only when the files are compared."""
    if target.suffix in _RECORDED_SUFFIXES and is_run(target.parent):
        return True
    if not target.is_file():
        return False
    runs = [folder for path in sources for folder in (path.parent, path, *path.glob("*")) if is_run(folder)]
    recorded = [file for folder in runs for file in folder.iterdir() if file.suffix in _RECORDED_SUFFIXES]
    inputs = [*sources, *(recorded or kinds.find(sources).paths)]
    return dump.is_dump(target) or any(file.exists() and file.samefile(target) for file in inputs)


def _unwritable(target: Path, reason: str | None, option: str) -> CommandError:
    return CommandError(f"cannot write {target} ({reason}). Give {option} another file.")


def _recording_folder(settings: Settings) -> Path:
    if settings.recording_dir is None:
        raise CommandError("COLLEXPORT_RECORDING_DIR is empty, so nothing is recorded. Give a PATH.")
    if not any(map(is_run, (root := Path(settings.recording_dir)).glob("*"))):
        raise CommandError(
            f"no run has been recorded in {root}. Give a PATH, or set COLLEXPORT_RECORDING_DIR."
        )
    return root


def _analyze(
    paths: Sequence[Path], job: str | None, settings: Settings, progress: Progress, observers: Observers
) -> Report:
    for path in paths:
        is_recorded = path.is_file() and is_run(path.parent) and Run(path.parent).holds(path)
        folder = path.parent if is_recorded else path
        has_runs = any(map(is_run, folder.glob("*"))) and not files.find(folder)
        if (is_run(folder) or has_runs) and len(paths) > 1:
            raise UnreadableInput(f"{path} is a recording, which needs no other input. Give it alone.")
        if is_run(folder):
            return replay(Run(folder), progress, *observers)
        if has_runs:
            return _replay_newest(folder, job, progress, observers)
    return report_on(paths, settings, progress, observers)


def _replay_newest(root: Path, job: str | None, progress: Progress, observers: Observers) -> Report:
    all_runs = runs_in(root)
    unreadable = sorted(set(filter(is_run, root.iterdir())) - {run.folder for run in all_runs})
    # A folder's name begins with the run's start time, so the newest one sorts last.
    if unreadable and all(job is None and run.folder < unreadable[-1] for run in all_runs):
        Run(unreadable[-1])  # This raises the error that explains why it is unreadable.
    if not (runs := [run for run in all_runs if run.is_called(job)]):
        names = ", ".join(dict.fromkeys(run.manifest.job.name for run in all_runs))
        raise UnreadableInput(f"no run in {root} is called {job!r}. There are: {names}.")

    newest, report = runs[-1], replay(runs[-1], progress, *observers)
    notes = [f"This is the newest run: {newest.folder}"]
    notes += [f"{folder} cannot be read, and was passed over." for folder in unreadable[-1:]]
    before = all_runs[: all_runs.index(newest)]
    attempts = [run for run in reversed(before) if run.manifest.job.name == newest.manifest.job.name]
    if failed := list(itertools.takewhile(lambda run: run.has_failed, attempts)):
        notes.append(_failed_attempts_note(failed))
    return replace(report, notes=(*report.notes, *notes))


def _failed_attempts_note(failed: list[Run]) -> str:
    """Returns a note on the attempts that have failed, which are given with the latest first."""
    run = failed[0]
    which = (
        "An earlier attempt failed" if len(failed) == 1 else f"{len(failed)} earlier attempts failed, last"
    )
    how = f": {run.report.summary}" if run.report and run.report.findings else ""
    return f"{which} (run {run.manifest.run_id}){how}. See: collexport analyze {shlex.quote(str(run.folder))}"
