"""Deletes old runs, but never a file that collexport did not write."""

from contextlib import suppress
from pathlib import Path

from collexport.recording.runs import CLEARED, MANIFEST, REPORT, UNFINISHED, Run, runs_in

MAX_RUNS = 20
# These stay whatever became of them, or old failures would crowd out every run that went well.
NEWEST_KEPT = 5


def prune(root: Path) -> None:
    """Deletes failed runs last. Runs whose hub is still running are neither counted nor touched."""
    runs = [
        run
        for run in runs_in(root)
        if run.folder.name == run.manifest.folder and not run.folder.is_symlink() and not run.has_hub
    ]
    expendable = sorted(runs[:-NEWEST_KEPT], key=lambda run: run.has_failed)
    for run in expendable[: max(0, len(runs) - MAX_RUNS)]:
        with suppress(OSError):  # it holds something of the user's, or another hub has got there first
            _delete(run)


def _delete(run: Run) -> None:
    names = [name + suffix for name in (REPORT, CLEARED) for suffix in (UNFINISHED, "")]
    # The manifest goes last, so that what is left after an interruption is still known as ours.
    for path in [*run.segments().values(), *(run.folder / name for name in [*names, MANIFEST])]:
        path.unlink(missing_ok=True)
    run.folder.rmdir()
