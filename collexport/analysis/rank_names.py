"""Groups ranks, and names sets of ranks in messages."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import TypeVar

T = TypeVar("T", bound=Hashable)

# With thousands of ranks a finding must still fit on a screen.
MAX_RANK_RUNS = 8
MAX_VALUES = 4
_PLURALS = {"is": "are", "has": "have", "was": "were", "costs": "cost", "holds": "hold", "waits": "wait"}


def ranks_by_value(values: Mapping[int, T], limit: int | None = MAX_VALUES) -> list[tuple[T, list[int]]]:
    """Returns the most common values, each with the ranks that have it."""
    ranks = defaultdict(list)
    for rank in sorted(values):
        ranks[values[rank]].append(rank)
    return sorted(ranks.items(), key=lambda item: -len(item[1]))[:limit]


def rank_list(ranks: Iterable[int]) -> str:
    """Returns a text such as `rank 3` or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    consecutive = itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in consecutive]
    parts = [f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs[:MAX_RANK_RUNS]]
    more = sum(map(len, runs[MAX_RANK_RUNS:]))
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(parts)}" + (f" and {more} more" if more else "")


def agree(ranks: Sized, phrase: str) -> str:
    """Puts the verb that begins a phrase into the plural, unless there is just one rank."""
    verb, space, rest = phrase.partition(" ")
    return phrase if len(ranks) == 1 else _PLURALS.get(verb, verb) + space + rest


def who(ranks: Iterable[int], nodes: Iterable[str]) -> str:
    distinct = [node for node in dict.fromkeys(nodes) if node]
    if not distinct:
        return rank_list(ranks)
    return f"{rank_list(ranks)} ({', '.join(distinct) if len(distinct) <= 2 else f'{len(distinct)} nodes'})"


def spread(size: int) -> Iterator[int]:
    """Yields the first rank, the middle one, the quarters and so on, which tend to be on different nodes."""
    bits = max(1, (size - 1).bit_length())
    return (int(f"{number:0{bits}b}"[::-1], 2) * size >> bits for number in range(2**bits))


def ranks_in(ranges: Iterable[Sequence[int]]) -> Iterator[int]:
    """Each range is given as its start and its stop."""
    return itertools.chain.from_iterable(range(*bounds) for bounds in ranges)
