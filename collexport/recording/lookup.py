"""Finds the runs that a user means by a folder, a run id or a job's name."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from collexport.reader_types import UnreadableInput
from collexport.recording.runs import MANIFEST, REPORT, Run, is_run, name_in_folder, runs_in

MAX_LISTED_NAMES = 8
_FOLDER = re.compile(r"(?P<began>\d{8}-\d{6})-(?P<job>.*)-(?P<run_id>[^-]+)")


def find(wanted: str | None, root: Path | None) -> Run:
    """Returns the newest run that fits. A job's name comes before a folder that holds no run."""
    if wanted and is_run(Path(wanted)):
        return Run(Path(wanted))
    if root and (run := _newest(root, wanted)):
        return run
    if wanted and _has_files_of_a_run(Path(wanted)):
        return Run(Path(wanted))  # This raises the error that explains why it is unreadable.
    if wanted and (run := _newest(Path(wanted), None)):
        return run
    if root is None:
        problem = f"{wanted} is no run's folder, and " * bool(wanted) + "COLLEXPORT_RECORDING_DIR is empty"
        raise UnreadableInput(f"{problem}. Give the folders of two runs.")
    names = list(dict.fromkeys(run.manifest.job.name for run in reversed(runs_in(root))))
    known = f"The latest jobs are: {', '.join(names[:MAX_LISTED_NAMES])}."
    problem = f"{wanted!r} is no run's folder, and no run in {root} has that name or id"
    remedy = known if names else "Give the folders of two runs, or set COLLEXPORT_RECORDING_DIR."
    raise UnreadableInput(f"{problem if wanted else f'no run has been recorded in {root}'}. {remedy}")


def previous(run: Run) -> Run:
    """Returns the run before this one that has its name, from the folder that it lies in."""
    root, name = run.folder.absolute().parent, run.manifest.job.name
    if earlier := _newest(root, name, before=run):
        return earlier
    raise UnreadableInput(f"{root} has no run of {name!r} before {run.manifest.run_id}. Give two runs.")


def _newest(root: Path, wanted: str | None, before: Run | None = None) -> Run | None:
    """A damaged run is not passed over, or the user would get an answer about another one."""
    readable = runs_in(root)
    runs = [run for run in readable if run.is_called(wanted)]
    runs = [run for run in runs if before is None or _began(run) < _began(before)]
    newest = runs[-1] if runs else None
    for folder, began in _unreadable(root, readable, wanted):
        is_newer = newest is None or began >= newest.manifest.folder[: len(began)]
        if is_newer and (before is None or began <= before.manifest.folder[: len(began)]):
            return Run(folder)  # This raises the error that explains why it is unreadable.
    return newest


def _has_files_of_a_run(folder: Path) -> bool:
    return is_run(folder) or any(os.path.exists(folder / name) for name in (MANIFEST, REPORT))


def _began(run: Run) -> float:
    return run.manifest.began.timestamp()


def _unreadable(root: Path, readable: Sequence[Run], wanted: str | None) -> list[tuple[Path, str]]:
    """Returns the folders that fit by their names, each with its start as that has it, the newest first."""
    folders = sorted(set(root.glob("*")) - {run.folder for run in readable}, reverse=True)
    return [
        (folder, match["began"])
        for folder in folders
        if (match := _FOLDER.fullmatch(folder.name))
        and (wanted is None or wanted == match["run_id"] or name_in_folder(wanted) == match["job"])
        and _has_files_of_a_run(folder)
    ]
