"""Finds a job's Flight Recorder dumps, and the rank in each one's name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from collexport.importers.flight_recorder import dump
from collexport.importers.trace import MAX_RANKS
from collexport.reader_types import UnreadableInput

_NUMBER = re.compile(r"[0-9]+")
_RANK = re.compile(r"rank\D?([0-9]+)", re.IGNORECASE)


@dataclass(frozen=True)
class DumpFiles:
    paths: list[Path]
    # Each of these has the digits of a different rank for each path. The likeliest comes first.
    numberings: list[list[str]]
    is_exact: bool  # the prefix was given, so no digit that follows is part of it

    def ranks(self, world_size: int) -> tuple[list[int], str]:
        """Returns each path's rank, and any digits taken for the prefix, as `42` in `job420`, `job421`.

        `world_size` is 0 if it is not known.
        """
        choices = [(digits, "") for digits in self.numberings]
        if not self.is_exact:
            choices += [(digits, _shared_start(digits)) for digits in self.numberings]
        for limit in (world_size or 4 * len(self.paths) + 4, MAX_RANKS):
            for digits, start in choices:
                if max(numbers := [int(text.removeprefix(start)) for text in digits]) < limit:
                    return numbers, start
        raise UnreadableInput(
            f"{self.paths[-1]} has no rank in its name. End each dump's name with its rank."
        )


def find(path: Path) -> DumpFiles | None:
    """`path` is the folder of the dumps, their prefix, or one of them."""
    folder = path if path.is_dir() else path.parent
    files = [file for file in sorted(folder.glob("*")) if _NUMBER.search(file.name) and file.is_file()]
    if path.is_file():
        files = [file for file in files if _pattern(file) == _pattern(path) and dump.is_dump(path)]
    elif path != folder:
        files = [file for file in files if file.name.startswith(path.name)]

    # A dump that is empty or damaged is recognised because its name is like those of the others.
    families = defaultdict(list)
    for file in files:
        families[_pattern(file)].append(file)
    found = [family for family in families.values() if any(map(dump.is_dump, family))]
    files = [file for family in found for file in family]
    # Only a pickle has the stacks.
    pickled = {
        file.stem if file.suffix[1:].isalpha() else file.name for file in files if file.suffix != ".json"
    }
    files = [file for file in files if file.suffix != ".json" or file.stem not in pickled]
    if not files:
        return None
    rests = [_NUMBER.match(file.name.removeprefix(path.name)) for file in files]
    exact = [rest[0] for rest in rests if rest]
    if not path.exists() and len(set(map(int, exact))) == len(files):
        return DumpFiles(files, [exact], is_exact=True)
    return DumpFiles(files, _numberings(files), is_exact=False)


def _numberings(files: Sequence[Path]) -> list[list[str]]:
    """Tries the number after `rank` in each name, and then the other numbers from the last to the first."""
    numbers = [_NUMBER.findall(file.name) for file in files]
    choices = [
        [found[-place] for found in numbers] for place in range(1, min(map(len, numbers), default=0) + 1)
    ]
    if all(named := [_RANK.findall(file.name) for file in files]):
        choices.insert(0, [found[-1] for found in named])
    if numberings := [choice for choice in choices if len(set(map(int, choice))) == len(files)]:
        return numberings
    by_rank = sorted(zip(map(int, choices[0]), files, strict=True))
    first, other = next((one, two) for (rank, one), (same, two) in pairwise(by_rank) if rank == same)
    raise UnreadableInput(
        f"{first} and {other.name} are dumps of one rank. Give the prefix of one job's dumps as PATH."
    )


def _shared_start(digits: list[str]) -> str:
    start = digits[0][:-1]
    while not all(text[:-1].startswith(start) for text in digits):
        start = start[:-1]
    return start


def _pattern(file: Path) -> str:
    return _NUMBER.sub("0", file.name)
