"""Reads named columns from a CSV file, plain or gzipped, and numbers as spreadsheets write them."""

import codecs
import csv
import gzip
import io
import itertools
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, Literal, TextIO

from collexport.reader_types import Progress, UnreadableInput, unknown_kind

DecimalMark = Literal[".", ","]

MAX_LINES = 3_000_000
MAX_CHARACTERS = 1_000_000_000
MAX_LINE_LENGTH = 65_536
MAX_TITLE_LINES = 100
SEPARATORS = ",;\t| "
MISSING_VALUES = frozenset({"", "-", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"})
_MARKS: tuple[DecimalMark, ...] = (".", ",")
_SPACES = "'\u2019 \u00a0\u202f"
_WITH_THOUSANDS = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+([{mark}]\d*)?")
    for mark, other in (".,", ",.")
}


def parse_number(text: str, mark: DecimalMark) -> float:
    """Raises ValueError unless the text is a finite number with this decimal mark."""
    if mark == "," and "." in text and not _WITH_THOUSANDS[mark].fullmatch(text.strip()):
        raise ValueError(text)
    try:
        number = float(text if mark == "." else text.replace(".", "").replace(",", "."))
    except ValueError:
        if not _WITH_THOUSANDS[mark].fullmatch(text.strip()):
            raise
        number = float(re.sub(rf"[^-\d{mark}]", "", text).replace(",", "."))
    if not math.isfinite(number):
        raise ValueError(text)
    return number


def possible_marks(text: str) -> list[DecimalMark]:
    """Returns the decimal marks that make the text a number: both for `1.234`, but one for `0.234`."""
    marks = []
    for mark in _MARKS:
        with suppress(ValueError):
            parse_number(text, mark)
            marks.append(mark)
    return marks


class CsvReader:
    """Yields each row's line number and its cells in `columns`, and then in the `optional` columns."""

    def __init__(
        self, path: Path, file: BinaryIO, columns: Sequence[str], optional: Sequence[str], progress: Progress
    ) -> None:
        self.path = path
        self.line = 0
        self.is_cut_off = False
        self.is_in_last_line = False  # True in a line without a line end, which may have been cut off
        self._lines = self._read(file, progress)
        self._required, self._columns = columns, (*columns, *optional)
        self.separator, self._header = self._find_header()

    def error(self, problem: str, line: int | None = None) -> UnreadableInput:
        return UnreadableInput(f"{self.path}, line {line or self.line}: {problem}")

    def __iter__(self) -> Iterator[tuple[int, tuple[str, ...]]]:
        header, width = self._header, len(self._header)
        indices = [header.index(name) if name in header else width for name in self._columns]
        pick, needed, heading = (
            itemgetter(*indices),
            max(indices[: len(self._required)]) + 1,
            self._columns[0],
        )
        try:
            for cells in csv.reader(self._lines, delimiter=self.separator, skipinitialspace=True):
                if len(cells) != width:
                    if _is_blank_or_comment(cells):
                        continue
                    if len(cells) < width and self.is_in_last_line:
                        self.is_cut_off = True
                        return
                    if len(cells) < needed - 1 or "".join(cells[width:]).strip():
                        raise self.error(self._wrong_width(cells))
                    cells = [*cells, *[""] * width][:width]
                cells.append("")
                row = pick(cells)
                if row[0].isdecimal() or not (_is_blank_or_comment(cells) or _column_name(row[0]) == heading):
                    yield self.line, row
        except csv.Error as error:
            raise self.error(f"this is not CSV ({error}). Look for an unclosed quote.") from None

    def _wrong_width(self, cells: Sequence[str]) -> str:
        problem = f"it has {len(cells)} cells, and the header has {len(self._header)}."
        if self.separator == "," and len(cells) > len(self._header):
            return f"{problem} Put quotes around numbers with a decimal comma, or separate cells with `;`."
        return f"{problem} Correct or remove that line."

    def _find_header(self) -> tuple[str, list[str]]:
        wanted, nearest = set(self._required), (0, 0, set[str]())
        for line in itertools.islice(self._lines, MAX_TITLE_LINES):
            for separator in SEPARATORS:
                cells = next(csv.reader([line.replace("\0", "")], delimiter=separator, skipinitialspace=True))
                header = list(map(_column_name, cells))
                if wanted <= set(header):
                    if twice := [name for name in self._columns if header.count(name) > 1]:
                        raise self.error(f"two columns are called {twice[0]}. Rename or remove one.")
                    return separator, header
                nearest = max(nearest, (len(wanted & set(header)), self.line, wanted - set(header)))
        found, line_number, missing = nearest
        if self.is_cut_off or (found and line_number == self.line and self.is_in_last_line):
            raise UnreadableInput(f"{self.path} is cut off before its first row. Copy it again.")
        if 2 * found >= len(wanted):
            raise self.error(
                f"the header lacks {', '.join(sorted(missing))}. Add or rename that.", line_number
            )
        if not self.line:
            raise UnreadableInput(f"{self.path} is empty. Give the file that has the events.")
        raise unknown_kind(self.path)

    def _read(self, file: BinaryIO, progress: Progress) -> Iterator[str]:
        size, characters = max(1, file.seek(0, io.SEEK_END)), 0
        try:
            text = _as_text(file)
            while line := text.readline(MAX_LINE_LENGTH):
                self.line += 1
                characters += len(line)
                if line[-1] != "\n":
                    if len(line) == MAX_LINE_LENGTH:
                        raise (
                            unknown_kind(self.path)
                            if self.line == 1
                            else self.error("it is too long for a row.")
                        )
                    self.is_in_last_line = True
                if self.line > MAX_LINES or characters > MAX_CHARACTERS:
                    raise UnreadableInput(
                        f"{self.path} is too large: the limit is {MAX_LINES:,} lines and "
                        f"{MAX_CHARACTERS:,} characters. Keep the rows of a shorter time, on all ranks."
                    )
                if not self.line % 4096:
                    progress("reading", file.tell() / size)
                yield line
        except EOFError:
            self.is_cut_off = True
        except (gzip.BadGzipFile, zlib.error, UnicodeError) as error:
            raise UnreadableInput(f"{self.path} is damaged ({error}). Copy it again.") from None


def _as_text(file: BinaryIO) -> TextIO:
    file.seek(0)
    is_gzipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file) if is_gzipped else file
    is_utf16 = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    stream.seek(0)
    # Only the names of groups can be in another encoding, and they need only stay distinct.
    return io.TextIOWrapper(stream, "utf-16" if is_utf16 else "utf-8-sig", errors="backslashreplace")


def _column_name(cell: str) -> str:
    return cell.strip(" \t\ufeff\u00a0").lower()


def _is_blank_or_comment(cells: Sequence[str]) -> bool:
    return "".join(cells).strip(" \t\u00a0\x1a")[:1] in ("", "#")
