"""Tells the kind of each input by its first bytes, and finds the inputs in a folder."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from collexport.importers import event_table
from collexport.importers.flight_recorder import files
from collexport.importers.flight_recorder.files import DumpFiles
from collexport.importers.profiler.json_stream import is_trace
from collexport.importers.text_file import TextFile
from collexport.reader_types import UnreadableInput

# torchrun's --log-dir has a rank's log three folders down.
MAX_DEPTH = 4
MAX_FILES = 100_000
# Text has no more than this share of NULs, and of bytes that are no UTF-8.
MAX_BINARY_SHARE = 0.1
# In a folder, these are never logs, though they may quote one.
_NO_LOGS = frozenset((".csv", ".html", ".ipynb", ".json", ".jsonl", ".md", ".py", ".sh", ".yaml", ".yml"))


@dataclass
class Inputs:
    """`logs` has all text of no other kind, since only its whole content shows whether it is a log."""

    dumps: DumpFiles | None = None
    table: Path | None = None
    traces: list[Path] = field(default_factory=list)
    logs: list[Path] = field(default_factory=list)

    @property
    def paths(self) -> list[Path]:
        return [
            *(self.dumps.paths if self.dumps else ()),
            *filter(None, [self.table]),
            *self.traces,
            *self.logs,
        ]


def find(paths: Sequence[Path]) -> Inputs:
    found = Inputs()
    for path in paths:
        if found.dumps and path in found.dumps.paths:
            continue
        if dumps := files.find(path):
            if found.dumps:
                raise _two_jobs(found.dumps.paths[0], path)
            found.dumps = dumps
        if path.is_dir():
            _add_folder(path, found, is_flat=dumps is not None)
        elif not dumps:
            _add_file(path, found)
    found.traces, found.logs = (
        [*{p.resolve(): p for p in own}.values()] for own in (found.traces, found.logs)
    )
    return found


def _add_file(path: Path, found: Inputs) -> None:
    if path.exists() and not path.is_file():
        raise UnreadableInput(f"{path} is no regular file. Save the input to one.")
    if is_trace(head := TextFile(path).head()):
        found.traces.append(path)
    elif event_table.is_table(path):
        if found.table:
            raise _two_jobs(found.table, path)
        found.table = path
    elif _is_text(head):
        found.logs.append(path)


def _add_folder(folder: Path, found: Inputs, is_flat: bool) -> None:
    """Of the traces, only those nearest to the top count."""
    traces, dumps = [], set(found.dumps.paths if found.dumps else ())
    for number, path in enumerate(_walk(folder, 0 if is_flat else MAX_DEPTH)):
        if number >= MAX_FILES:
            raise UnreadableInput(f"{folder} has over {MAX_FILES:,} files. Give the folder of one job.")
        with suppress(PermissionError):
            if is_trace(head := "" if path in dumps else TextFile(path).head()):
                traces.append(path)
            elif _is_text(head) and _NO_LOGS.isdisjoint(path.suffixes):
                found.logs.append(path)
    depth = min((len(path.parts) for path in traces), default=0)
    found.traces += [path for path in traces if len(path.parts) == depth]


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if entry.is_file():
            yield Path(entry)
        elif depth and entry.is_dir(follow_symlinks=False) and os.access(entry, os.R_OK | os.X_OK):
            yield from _walk(Path(entry), depth - 1)


def _is_text(head: str) -> bool:
    return head.count("\0") + head.count("\ufffd") < MAX_BINARY_SHARE * len(head)


def _two_jobs(one: Path, other: Path) -> UnreadableInput:
    return UnreadableInput(f"{one} and {other} cannot be analysed together. Give the files of one job.")
