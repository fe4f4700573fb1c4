"""Reads an event table, which is a CSV file with one row for each call of each rank."""

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from collexport.analysis.rank_names import rank_list
from collexport.importers import csv_reader
from collexport.importers.csv_reader import CsvReader
from collexport.importers.trace import MAX_RANKS, Row, Trace, operation_named
from collexport.protocol.events import NO_PEER, POINT_TO_POINT, SECOND_NS, SYNCHRONISING, Group, Operation
from collexport.reader_types import Progress, UnreadableInput, no_progress

COLUMNS = ("rank", "group", "operation", "sequence", "start", "end")
OPTIONAL_COLUMNS = ("peer", "bytes")
# Seconds since 1970 fit. Milliseconds do not, and would pass for a job that is a thousand times slower.
MAX_SECONDS = 4e9
MAX_SEQUENCE = 2**62
# A tracer does not stop on all ranks at once, so a rank's rows may end this share of the time early.
MAX_RAGGED_SHARE = 0.05
_SHIFT_NS = int(MAX_SECONDS) * SECOND_NS  # added to all times, since the analysis takes them to be positive

_Cells = tuple[int, tuple[str, ...]]  # a row's line number and its cells


def is_table(path: Path) -> bool:
    """Returns whether the file has a table's header."""
    with suppress(UnreadableInput), open(path, "rb") as file:
        return bool(CsvReader(path, file, COLUMNS, OPTIONAL_COLUMNS, no_progress))
    return False


def read(path: Path, progress: Progress = no_progress) -> Trace:
    with open(path, "rb") as file:
        reader = CsvReader(path, file, COLUMNS, OPTIONAL_COLUMNS, progress)
        calls = _read_calls(reader)
    if not calls:
        problem = "is cut off before its first row" if reader.is_cut_off else "has a header and no rows"
        raise UnreadableInput(f"{path} {problem}. Give the whole file.")

    # Nothing below depends on the order of the file's rows.
    rows = {rank: sorted(own, key=itemgetter(0, 1, 2, 3, 4)) for rank, own in calls.items()}
    members = defaultdict(list)
    for rank in sorted(rows):
        for name in {row.group for row in rows[rank]}:
            members[name].append(rank)
    note = None
    if reader.is_cut_off:
        note = f"The file is cut off at line {reader.line}. What is readable was used."
    elif short := _ending_early(rows, members):
        note = f"The rows of {rank_list(short)} end before collectives that the others have finished."
    size = max(max(rows), *(max(row.peer for row in own) for own in rows.values())) + 1
    seconds = _span_ns(rows) / SECOND_NS
    # Nothing shows that a table was cut off at the end of a row, and has lost its last ranks or steps.
    extent = (
        f"A table does not tell the job's size or length. This one has {size} ranks and {seconds:,.1f} s."
    )
    return Trace(
        name=path.name.removesuffix(".gz").removesuffix(".csv"),
        capture="event_table",
        world_size=size,
        rows=rows,
        groups={name: Group(i, name, name, tuple(members[name])) for i, name in enumerate(sorted(members))},
        is_timed=True,
        truncation_note=note,
        notes=[] if note else [extent],
    )


def _span_ns(rows: Mapping[int, Sequence[Row]]) -> int:
    return max(own[-1].start_ns for own in rows.values()) - min(own[0].start_ns for own in rows.values())


def _ending_early(rows: Mapping[int, Sequence[Row]], members: Mapping[str, Sequence[int]]) -> list[int]:
    """Returns the ranks whose last rows must be missing, since a collective that needs them has finished."""
    span_ns = _span_ns(rows)
    finished: dict[str, Row] = {}
    for own in rows.values():
        latest = {row.group: row for row in own if row.end_ns is not None and row.operation in SYNCHRONISING}
        finished |= {
            name: max(row, finished.get(name, row), key=itemgetter(0)) for name, row in latest.items()
        }
    short = {
        rank
        for name, row in finished.items()
        for rank in members[name]
        if row.start_ns - rows[rank][-1].start_ns > MAX_RAGGED_SHARE * span_ns
        and not any(
            own.channel(rank) == name and own.sequence >= row.sequence for own in reversed(rows[rank])
        )
    }
    return sorted(short)


def _read_calls(reader: CsvReader) -> dict[int, list[Row]]:
    mark, cells = _decimal_mark(reader)
    calls: defaultdict[int, dict[object, Row]] = defaultdict(dict)
    for line, row_cells in cells:
        try:
            rank, row = _parse_row(row_cells, mark)
            key = (row.group, row.sequence, row.peer, row.operation is Operation.SEND)
            if calls[rank].setdefault(key, row) != row:
                raise ValueError(
                    f"rank {rank} already has another row with sequence {row.sequence} in {row.group}. "
                    "Number SEND and RECV per peer and direction, and all other calls of a group together."
                )
        except ValueError as error:
            if reader.is_in_last_line and line == reader.line:
                reader.is_cut_off = True
                break
            raise reader.error(str(error), line) from None
    return {rank: list(own.values()) for rank, own in calls.items()}


def _decimal_mark(reader: CsvReader) -> tuple[csv_reader.DecimalMark, Iterator[_Cells]]:
    """Returns the mark of the first time that can be read in only one way, and all rows of the table."""
    rest, seen, ambiguous = iter(reader), [], None
    for line, cells in rest:
        seen.append((line, cells))
        for text in cells[4:6]:
            if len(marks := csv_reader.possible_marks(text)) == 1:
                return marks[0], itertools.chain(seen, rest)
            # Where semicolons separate the cells, a point is as likely to separate thousands.
            if marks and ("," in text or ("." in text and reader.separator == ";")):
                ambiguous = ambiguous or (line, text)
    if ambiguous:
        line, text = ambiguous
        raise reader.error(
            f"{text!r} may have decimals or thousands, and no other time tells. "
            "Write the times with six decimals.",
            line,
        )
    return ".", iter(seen)


def _parse_row(cells: tuple[str, ...], mark: csv_reader.DecimalMark) -> tuple[int, Row]:
    """Raises ValueError with the cause and the remedy."""
    rank_text, group, name, sequence, start, end, peer_text, size = cells
    rank, operation, peer = _parse_integer("rank", rank_text, mark, MAX_RANKS), operation_named(name), NO_PEER
    if not (group := group.strip()) or not name.strip():
        raise ValueError(f"the {'operation' if group else 'group'} is empty. Fill it in, or remove the row.")
    if operation in POINT_TO_POINT:
        peer = _parse_integer(f"the peer of a {operation.name}", peer_text, mark, MAX_RANKS)
    start_ns = _parse_time_ns("start", start, mark)
    end_ns = None if end.strip().lower() in csv_reader.MISSING_VALUES else _parse_time_ns("end", end, mark)
    if end_ns is not None and end_ns < start_ns:
        raise ValueError(
            f"the end {end} is before the start {start}. Leave it empty if the call never ended."
        )
    number = _parse_integer("sequence", sequence, mark, MAX_SEQUENCE)
    nbytes = 0
    with suppress(ValueError):  # A size is optional, so one that cannot be read is just not known.
        nbytes = _parse_integer("bytes", size, mark, MAX_SEQUENCE) if size else 0
    return rank, Row(start_ns, sys.intern(group), operation, number, peer, end_ns, None, nbytes)


@functools.lru_cache(maxsize=4096)
def _parse_integer(name: str, text: str, mark: csv_reader.DecimalMark, limit: int) -> int:
    try:
        number = int(text) if text.isdecimal() else csv_reader.parse_number(text, mark)
    except ValueError:
        number = -1
    if number != int(number) or not 0 <= number < limit:
        raise ValueError(f"{name} is {text[:40]!r}. It must be a whole number from 0 to {limit - 1}.")
    return int(number)


def _parse_time_ns(name: str, text: str, mark: csv_reader.DecimalMark) -> int:
    try:
        seconds = csv_reader.parse_number(text, mark)
    except ValueError:
        kind = "point" if mark == "." else "comma"
        raise ValueError(
            f"{name} is {text[:40]!r}. It must be seconds, with a decimal {kind} in all rows."
        ) from None
    if abs(seconds) >= MAX_SECONDS:
        raise ValueError(f"{name} is {text[:40]!r}, which is too large. It must be in seconds.")
    return round(seconds * SECOND_NS) + _SHIFT_NS
