"""Finds the few lines of a log that matter, and takes off what terminals and launchers have added."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from collexport.importers.trace import MAX_RANKS

# Of a longer line, as a progress bar can make, only the end is kept.
MAX_LINE_LENGTH = 2**16
# A job's ranks have connected within this many characters.
OPENING_LENGTH = 2**23
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_RANK = re.compile(r"\[rank([0-9]{1,6})\]:")
_TIME = r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[-+][\d:]+) (?:std\w+ [FP] )?"
# These come from srun --label, torchrun --tee, kubectl --prefix, Ray, mpirun --tag-output and pdsh.
_LABEL = r" *\d+: |\[[a-z_]+\d+\]:|\[pod/[^\]]*\] |\([^()]{0,200}pid=[^()]{0,200}\) |\[\d+,\d+\]<std\w+>:"
_PREFIX = re.compile(rf"(?:{_TIME}|{_LABEL}){{0,6}}")
_TIMES = re.compile(_TIME)


class Line(NamedTuple):
    rank: int | None  # the global rank that torch has put before it
    label: str  # the launcher's prefix, which tells apart the writers of lines without a rank
    text: str
    is_whole: bool = True  # False if the log ends within it


def lines_with(
    keywords: Sequence[str], opening: Sequence[str], blocks: Iterable[str], wants_next: Callable[[], bool]
) -> Iterator[Line]:
    """Yields the lines that have a keyword, and any that follow for as long as `wants_next` says so.

    Searching a block for each keyword is far faster than looking at each line. The `opening` keywords count
    only near the log's start.
    """
    length = 0
    for block in _whole_lines(blocks):
        wanted = [*keywords, *(opening if length < OPENING_LENGTH else ())]
        end, length = 0, length + len(block)
        for hit in [*sorted(at for keyword in wanted for at in _find_all(block, keyword)), len(block)]:
            while end < len(block) and (wants_next() or end <= hit < len(block)):
                begin = end if wants_next() else max(end, block.rfind("\n", end, hit) + 1)
                end = block.find("\n", begin) + 1 or len(block)
                yield from _split(block[begin:end])


def _whole_lines(blocks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        text = (rest + block).replace("\r", "\n").replace("\xa0", " ")  # as a web page or a chat makes it
        end = text.rfind("\n") + 1
        rest = text[end:][-MAX_LINE_LENGTH:]
        yield _COLOUR.sub("", text[:end]) if "\x1b" in text else text[:end]
    yield _COLOUR.sub("", rest)


def _find_all(text: str, keyword: str) -> Iterator[int]:
    at = -1
    while (at := text.find(keyword, at + 1)) >= 0:
        yield at


def _split(line: str) -> Iterator[Line]:
    """Ranks that write at the same moment run their lines together. Each part begins with its own rank."""
    first, *parts = _RANK.split(line[-MAX_LINE_LENGTH:].rstrip())
    prefix = match[0] if (match := _PREFIX.match(first)) else ""
    label, is_whole = _TIMES.sub("", prefix), line.endswith("\n")
    if text := first[len(prefix) :]:
        yield Line(None, label, text, is_whole)
    for rank, text in zip(parts[::2], parts[1::2], strict=True):
        if text and int(rank) < MAX_RANKS:
            yield Line(int(rank), label, text, is_whole)
