"""Report on a job after the fact, from a recording, Flight Recorder dumps or an event table."""

import argparse
import atexit
import gc
import itertools
import mmap
import os
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.cli import options
from collexport.cli.output import CommandError, print_report, progress_display
from collexport.export.page.document import saved_page
from collexport.importers import event_table, trace_to_batches
from collexport.importers.flight_recorder import dump, files, merge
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
        nargs="?",
        type=Path,
        metavar="PATH",
        help="a run's folder, a folder or prefix of dumps, or a CSV file (default: the newest run)",
    )
    options.add_report_options(parser)
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as one web page")


def run(arguments: argparse.Namespace) -> int:
    settings, thresholds = options.load_settings(), gc.get_threshold()
    path = arguments.path or _recording_folder(settings)
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # Otherwise Python would go through the input once more as it exits.
    try:
        with suppress(MemoryError):
            return print_report(_report_and_save_page(path, arguments, settings), arguments)
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()  # Only now has the error let go of the input, and the message needs memory too.
    raise CommandError(f"{path} is too large for this machine's memory. Give a part of it.")


def _report_and_save_page(path: Path, arguments: argparse.Namespace, settings: Settings) -> Report:
    history = None if arguments.html is None else LostTimeHistory(is_whole=True)
    try:
        if arguments.html is not None:
            _check_target(arguments.html, path)
        with progress_display() as progress:
            report = _analyze(path, arguments.job, settings, _with_memory_check(progress), history)
    except UnreadableInput as error:
        raise CommandError(error) from None
    except OSError as error:
        problem = f"cannot read {error.filename or path} ({error.strerror})."
        raise CommandError(f"{problem} Check the path and its permissions.") from None
    if history is not None:
        try:
            arguments.html.write_text(saved_page(report, history), encoding="utf-8")
        except OSError as error:
            raise _unwritable(arguments.html, error.strerror) from None
    return report


def _with_memory_check(progress: Progress) -> Progress:
    def checked(task: str, share: float) -> None:
        try:
            mmap.mmap(-1, SPARE_BYTES, mmap.MAP_PRIVATE).close()
        except OSError:
            raise MemoryError from None
        progress(task, share)

    return checked


def _check_target(target: Path, source: Path) -> None:
    """Refuses a file that cannot be written. This comes before the analysis, which may take minutes."""
    if os.path.isdir(target):
        raise _unwritable(target, "it is a folder")
    if not os.path.isdir(target.parent):
        raise _unwritable(target, f"there is no folder {target.parent}")
    if not os.access(target if os.path.exists(target) else target.parent, os.W_OK):
        raise _unwritable(target, "permission denied")
    if _is_input(Path(os.path.realpath(target)), source):
        raise _unwritable(target, "it is part of the input")


def _is_input(target: Path, source: Path) -> bool:
    """Any dump and any recording's file counts. A hard link shows only when the files are compared."""
    if target.suffix in _RECORDED_SUFFIXES and is_run(target.parent):
        return True
    if not target.is_file():
        return False
    runs = filter(is_run, [source.parent, source, *source.glob("*")])
    recorded = [file for folder in runs for file in folder.iterdir() if file.suffix in _RECORDED_SUFFIXES]
    inputs = [source, *recorded, *(dumps.paths if (dumps := files.find(source)) else ())]
    return dump.is_dump(target) or any(file.exists() and file.samefile(target) for file in inputs)


def _unwritable(target: Path, reason: str | None) -> CommandError:
    return CommandError(f"cannot write {target} ({reason}). Give --html another file.")


def _recording_folder(settings: Settings) -> Path:
    if settings.recording_dir is None:
        raise CommandError("COLLEXPORT_RECORDING_DIR is empty, so nothing is recorded. Give a PATH.")
    if not any(map(is_run, (root := Path(settings.recording_dir)).glob("*"))):
        raise CommandError(
            f"no run has been recorded in {root}. Give a PATH, or set COLLEXPORT_RECORDING_DIR."
        )
    return root


def _analyze(
    path: Path, job: str | None, settings: Settings, progress: Progress, history: LostTimeHistory | None
) -> Report:
    folder = path.parent if path.is_file() and is_run(path.parent) and Run(path.parent).holds(path) else path
    if is_run(folder):
        return replay(Run(folder), progress, history)
    if dumps := files.find(path):
        trace = merge.read(dumps, settings.hang_after_seconds, progress)
    elif path.is_dir():
        return _replay_newest(path, job, progress, history)
    else:
        trace = event_table.read(path, progress)
    return trace_to_batches.report(trace, settings.min_lost_fraction, progress, history)


def _replay_newest(
    root: Path, job: str | None, progress: Progress, history: LostTimeHistory | None
) -> Report:
    all_runs = runs_in(root)
    unreadable = sorted(set(filter(is_run, root.iterdir())) - {run.folder for run in all_runs})
    # A folder's name begins with the run's start time, so the newest one sorts last.
    if unreadable and all(job is None and run.folder < unreadable[-1] for run in all_runs):
        Run(unreadable[-1])  # This raises the error that explains why it is unreadable.
    if not all_runs:
        raise UnreadableInput(
            f"{root} holds no recording and no Flight Recorder dump with a rank in its name. "
            "For an event table, give the file itself."
        )
    if not (runs := [run for run in all_runs if run.is_called(job)]):
        names = ", ".join(dict.fromkeys(run.manifest.job.name for run in all_runs))
        raise UnreadableInput(f"no run in {root} is called {job!r}. There are: {names}.")

    newest, report = runs[-1], replay(runs[-1], progress, history)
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
