"""Sets of ranks in words."""

import itertools
from collections.abc import Iterable, Sized

# With thousands of ranks a finding must still fit on a screen.
MAX_RANK_RUNS = 8
_PLURALS = {"is": "are", "has": "have", "was": "were", "costs": "cost", "holds": "hold", "waits": "wait"}


def rank_list(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])
    ]
    parts = [
        f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:MAX_RANK_RUNS]
    ]
    more = sum(map(len, runs[MAX_RANK_RUNS:]))
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(parts)}" + (f" and {more} more" if more else "")


def agree(ranks: Sized, phrase: str) -> str:
    """A phrase about one rank, in the plural if need be."""
    verb, space, rest = phrase.partition(" ")
    return phrase if len(ranks) == 1 else _PLURALS.get(verb, verb) + space + rest


def who(ranks: Iterable[int], nodes: Iterable[str]) -> str:
    distinct = [node for node in dict.fromkeys(nodes) if node]
    if not distinct:
        return rank_list(ranks)
    return f"{rank_list(ranks)} ({', '.join(distinct) if len(distinct) <= 2 else f'{len(distinct)} nodes'})"
