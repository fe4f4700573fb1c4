"""Report on a job after the fact, from a recording, Flight Recorder dumps or an event table."""

import argparse
import atexit
import gc
import itertools
import os
import shlex
from dataclasses import replace
from pathlib import Path

from collexport.analysis.cost_history import CostHistory
from collexport.cli import progress, report_output
from collexport.cli.exit_codes import CommandError, settings
from collexport.export.page.document import saved_page
from collexport.file_input import Progress, UnreadableInput
from collexport.importers import event_table, playback
from collexport.importers.flight_recorder import files, merge
from collexport.recording.replay import replay
from collexport.recording.runs import Run, is_run, runs_in
from collexport.report import Report
from collexport.settings import Settings

# The input stays in memory to the end, and the collector would go through it again and again.
GC_THRESHOLD = 200_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="?",
        type=Path,
        metavar="PATH",
        help="a run's folder, a folder or prefix of dumps, or a CSV file (default: the newest run)",
    )
    report_output.add_arguments(parser)
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as one web page")


def run(arguments: argparse.Namespace) -> int:
    chosen, thresholds = settings(), gc.get_threshold()
    path = arguments.path or _recordings(chosen)
    chronicle = None
    if arguments.html is not None:
        _check_target(arguments.html, path)
        chronicle = CostHistory(is_whole=True)
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # or Python would go through it once more as it exits
    try:
        with progress.shown() as show:
            report = _analyse(path, arguments.job, chosen, show, chronicle)
    except UnreadableInput as error:
        raise CommandError(error) from None
    except OSError as error:
        problem = f"cannot read {error.filename or path} ({error.strerror})."
        raise CommandError(f"{problem} Check the path and its permissions.") from None
    except MemoryError:
        raise CommandError(f"{path} is too large for this machine's memory. Give a part of it.") from None
    finally:
        gc.set_threshold(*thresholds)
    if chronicle is not None:
        try:
            arguments.html.write_text(saved_page(report, chronicle), encoding="utf-8")
        except OSError as error:
            raise _unwritable(arguments.html, error.strerror) from None
    return report_output.show(report, arguments)


def _check_target(target: Path, source: Path) -> None:
    """Before the analysis, which may take minutes."""
    if os.path.isdir(target):
        raise _unwritable(target, "it is a folder")
    if not os.path.isdir(target.parent):
        raise _unwritable(target, f"there is no folder {target.parent}")
    if not os.access(target if os.path.exists(target) else target.parent, os.W_OK):
        raise _unwritable(target, "permission denied")
    if os.path.realpath(target) == os.path.realpath(source):
        raise _unwritable(target, "it is the input")


def _unwritable(target: Path, reason: str | None) -> CommandError:
    return CommandError(f"cannot write {target} ({reason}). Give --html another file.")


def _recordings(chosen: Settings) -> Path:
    if chosen.recording_dir is None:
        raise CommandError("COLLEXPORT_RECORDING_DIR is empty, so nothing is recorded. Give a PATH.")
    if not any(map(is_run, (root := Path(chosen.recording_dir)).glob("*"))):
        raise CommandError(
            f"no run has been recorded in {root}. Give a PATH, or set COLLEXPORT_RECORDING_DIR."
        )
    return root


def _analyse(
    path: Path, job: str | None, chosen: Settings, show: Progress, chronicle: CostHistory | None
) -> Report:
    if is_run(path):
        return replay(Run(path), show, chronicle)
    if path.is_file() and is_run(path.parent) and Run(path.parent).holds(path):
        return replay(Run(path.parent), show, chronicle)
    if dumps := files.find(path):
        trace = merge.read(dumps, show)
    elif path.is_dir():
        return _newest(path, job, show, chronicle)
    else:
        trace = event_table.read(path, show)
    return playback.report(trace, chosen.min_lost_fraction, show, chronicle)


def _newest(root: Path, job: str | None, show: Progress, chronicle: CostHistory | None) -> Report:
    everything = runs_in(root)
    unreadable = sorted(set(filter(is_run, root.iterdir())) - {run.folder for run in everything})
    # Their names begin with the time.
    if unreadable and all(job is None and run.folder < unreadable[-1] for run in everything):
        Run(unreadable[-1])  # which says what is wrong with it
    if not everything:
        raise UnreadableInput(
            f"{root} holds no recording and no Flight Recorder dump with a rank in its name. "
            "For an event table, give the file itself."
        )
    if not (runs := [run for run in everything if run.is_called(job)]):
        names = ", ".join(dict.fromkeys(run.manifest.job.name for run in everything))
        raise UnreadableInput(f"no run in {root} is called {job!r}. There are: {names}.")

    newest, report = runs[-1], replay(runs[-1], show, chronicle)
    notes = [f"This is the newest run: {newest.folder}"]
    notes += [f"{folder} cannot be read, and was passed over." for folder in unreadable[-1:]]
    before = everything[: everything.index(newest)]
    attempts = [run for run in reversed(before) if run.manifest.job.name == newest.manifest.job.name]
    if failed := list(itertools.takewhile(lambda run: run.has_failed, attempts)):
        notes.append(_mention(failed))
    return replace(report, notes=(*report.notes, *notes))


def _mention(failed: list[Run]) -> str:
    """`failed` has the latest first."""
    run = failed[0]
    which = (
        "An earlier attempt failed" if len(failed) == 1 else f"{len(failed)} earlier attempts failed, last"
    )
    how = f": {run.report.summary}" if run.report and run.report.findings else ""
    return f"{which} (run {run.manifest.run_id}){how}. See: collexport analyze {shlex.quote(str(run.folder))}"
