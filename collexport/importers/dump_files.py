"""Finds a job's Flight Recorder dumps, and the rank in each one's name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from collexport.importers import dump
from collexport.importers.trace import MAX_RANKS
from collexport.reading import Unreadable

_NUMBER = re.compile(r"[0-9]+")
_RANK = re.compile(r"rank\D?([0-9]+)", re.IGNORECASE)


def find(path: Path) -> dict[Path, str]:
    """Each file with the digits of its rank. `path` is their folder, their prefix, or one of them."""
    folder = path if path.is_dir() else path.parent
    files = [file for file in sorted(folder.glob("*")) if _NUMBER.search(file.name) and file.is_file()]
    if path.is_file():
        files = [file for file in files if _pattern(file) == _pattern(path) and dump.looks_like_one(path)]
    elif path != folder:
        files = [file for file in files if file.name.startswith(path.name)]

    # A dump that is empty or damaged is known by its siblings.
    families = defaultdict(list)
    for file in files:
        families[_pattern(file)].append(file)
    found = [family for family in families.values() if any(map(dump.looks_like_one, family))]
    files = [file for family in found for file in family]
    # Only a pickle has the stacks.
    pickled = {
        file.stem if file.suffix[1:].isalpha() else file.name for file in files if file.suffix != ".json"
    }
    files = [file for file in files if file.suffix != ".json" or file.stem not in pickled]
    return dict(zip(files, _digits(files), strict=True))


def ranks(digits: Sequence[str], world_size: int | None) -> list[int]:
    """A prefix may itself end in digits, as `job42` does in `job420` and `job421`."""
    for skipped in range(min(map(len, digits))):
        if len({text[:skipped] for text in digits}) > 1:
            break
        numbers = [int(text[skipped:]) for text in digits]
        if max(numbers) < (world_size or 4 * len(digits) + 4):
            return numbers
    if max(numbers := list(map(int, digits))) >= MAX_RANKS:
        raise Unreadable(f"{max(numbers)} is too large for a rank. End each dump's name with its rank.")
    return numbers


def _digits(files: Sequence[Path]) -> list[str]:
    """The number after `rank`, or else the last one in which all names differ."""
    numbers = [_NUMBER.findall(file.name) for file in files]
    choices = [
        [found[-place] for found in numbers] for place in range(1, min(map(len, numbers), default=0) + 1)
    ]
    if all(named := [_RANK.findall(file.name) for file in files]):
        choices.insert(0, [found[-1] for found in named])
    for choice in choices:
        if len(set(map(int, choice))) == len(files):
            return choice
    first, *others = sorted(zip(map(int, choices[0]), files, strict=True))
    for other in others:
        if other[0] == first[0]:
            break
        first = other
    raise Unreadable(
        f"{first[1]} and {other[1].name} are dumps of one rank. Give the prefix of one job's dumps as PATH."
    )


def _pattern(file: Path) -> str:
    return _NUMBER.sub("0", file.name)
