"""Deletes the events of old runs, and much later their summaries, but never a file that we did not write."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from collexport.recording.runs import SUMMARY_FILES, UNFINISHED, Run, runs_in

DAY_SECONDS = 86400
# Home folders have quotas. The events get this much, or room for FULL_RUNS runs of the largest allowed size.
EVENTS_BYTES = 640 * 10**6
FULL_RUNS = 20
EVENTS_SECONDS = 30 * DAY_SECONDS
# This holds the summaries of about 4,000 small runs, or of 100 runs with 4,096 ranks.
SUMMARIES_BYTES = 64 * 10**6
SUMMARIES_SECONDS = 365 * DAY_SECONDS
# A file takes at least this much of a disk.
BLOCK_BYTES = 4096
# These are not deleted for lack of room, or old failures would crowd out every run that went well.
NEWEST_KEPT = 5
# A run that fails belongs to a crash loop if it began this soon after a failure of the same job.
RESTART_SECONDS = 3600


def prune(root: Path, cap_bytes: int) -> None:
    """Runs whose hub still writes to them are neither counted nor touched."""
    runs = [
        run
        for run in runs_in(root)
        if run.folder.name == run.manifest.folder and not run.folder.is_symlink() and not run.has_hub
    ]
    repeats = _repeated_failures(runs)
    expendable = sorted(
        runs[:-NEWEST_KEPT], key=lambda run: (run.has_failed and run not in repeats, _has_trouble(run))
    )
    events_bytes = max(EVENTS_BYTES, FULL_RUNS * cap_bytes)
    for run in _beyond(EVENTS_SECONDS, events_bytes, runs, expendable, _event_files):
        with suppress(OSError):  # Another hub may have got there first.
            _unlink(_event_files(run))
    # A long crash loop must not take the summaries of all other runs.
    expendable.sort(key=lambda run: run not in repeats)
    for run in _beyond(SUMMARIES_SECONDS, SUMMARIES_BYTES, runs, expendable, _summary_files):
        with suppress(OSError):  # The folder may hold something of the user's.
            _unlink([*_event_files(run), *_summary_files(run)])
            run.folder.rmdir()


def _beyond(
    seconds: float,
    room: int,
    runs: Sequence[Run],
    expendable: Sequence[Run],
    files: Callable[[Run], list[Path]],
) -> list[Run]:
    """Return the runs that are too old, and as many of `expendable` as must go for the rest to fit."""
    sizes = {run: _size(files(run)) for run in runs if run.age_seconds <= seconds}
    chosen, excess = [run for run in runs if run not in sizes], sum(sizes.values()) - room
    for run in expendable:
        if excess > 0 and run in sizes:
            chosen.append(run)
            excess -= sizes[run]
    return chosen


def _repeated_failures(runs: Iterable[Run]) -> set[Run]:
    """Return the runs of each crash loop but its first, which is the one that shows the cause."""
    repeats = set()
    latest: dict[str, Run] = {}
    for run in runs:
        before, latest[run.manifest.job.name] = latest.get(run.manifest.job.name), run
        is_restart = before and run.manifest.began.timestamp() - before.last_heard < RESTART_SECONDS
        if before and is_restart and before.has_failed and run.has_failed:
            repeats.add(run)
    return repeats


def _has_trouble(run: Run) -> bool:
    return run.has_failed or bool(run.report and run.report.findings) or bool(run.cleared)


def _event_files(run: Run) -> list[Path]:
    with suppress(OSError):
        return list(run.segments().values())
    return []


def _summary_files(run: Run) -> list[Path]:
    return [run.folder / (name + suffix) for name in SUMMARY_FILES for suffix in (UNFINISHED, "")]


def _size(paths: Iterable[Path]) -> int:
    size = 0
    for path in paths:
        with suppress(OSError):
            size += max(BLOCK_BYTES, path.lstat().st_size)
    return size


def _unlink(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
