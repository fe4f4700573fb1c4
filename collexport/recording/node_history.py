"""Reads what the recorded runs say about their nodes."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from collexport.analysis.finding_history import with_cleared
from collexport.analysis.node_records import NodeRecord, RunOnNodes, node_records, run_on_nodes
from collexport.reader_types import UnreadableInput
from collexport.recording.runs import CLEARED, MANIFEST, Run
from collexport.report import timestamp


class NodeHistory:
    """It reads a run that has ended only once, so that a hub can ask again and again."""

    def __init__(self, folders: Iterable[Path]) -> None:
        """Each folder is a run, or holds runs."""
        self.unreadable: list[Path] = []  # the runs that the latest reading had to leave out
        self._folders = list(folders)
        self._ended: dict[Path, RunOnNodes] = {}

    def records(self) -> list[NodeRecord]:
        """Raises OSError if one of the folders cannot be listed."""
        paths = [path for folder in self._folders for path in _possible_runs(folder)]
        self._ended = {path: self._ended[path] for path in paths if path in self._ended}
        runs = {path: self._ended.get(path) or self._read(path) for path in paths}
        self.unreadable = [path for path, run in runs.items() if run is None]
        return node_records(filter(None, runs.values()), timestamp(datetime.now()))

    def _read(self, path: Path) -> RunOnNodes | None:
        try:
            run = Run(path)
            if run.report is None or (run.cleared is None and (path / CLEARED).exists()):
                return None
        except (OSError, UnreadableInput):
            return None
        found = run_on_nodes(with_cleared(run.report, run.cleared or ()))
        if not run.has_hub:
            self._ended[path] = found
        return found


def _possible_runs(folder: Path) -> list[Path]:
    if (folder / MANIFEST).is_file():
        return [folder]
    return sorted(filter(_may_be_run, folder.iterdir()))


def _may_be_run(path: Path) -> bool:
    try:
        return (path / MANIFEST).exists()
    except OSError:  # It is another user's.
        return True
