"""Short names for calls and sets of ranks."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sized
from typing import TypeVar

from collexport.analysis.stuck.position import Issued
from collexport.events import NO_PEER, Operation

T = TypeVar("T", bound=Hashable)

# With thousands of ranks a finding must still fit on a screen.
MAX_RANK_RUNS = 8
MAX_SIDES = 4
_PLURALS = {"is": "are", "has": "have", "was": "were"}


def operation_name(call: Issued) -> str:
    return "new_group" if call.operation == Operation.NEW_GROUP else call.operation.name


def call_name(call: Issued) -> str:
    event = call.event
    if call.operation == Operation.NEW_GROUP:
        return f"new_group #{event.sequence}"
    group = call.group.label if call.group.label != "other" else f"the group of {rank_list(call.members)}"
    if not call.is_message:
        return f"{call.operation.name} #{event.sequence} on {group}"
    peer = "any rank" if event.peer == NO_PEER else f"rank {event.peer}"
    tag = f" with tag {event.tag}" if event.tag else ""
    return (
        f"{call.operation.name} {'to' if call.operation == Operation.SEND else 'from'} {peer}{tag} on {group}"
    )


def site_of(call: Issued) -> str | None:
    return None if call.description is None else call.description.site


def at(site: str | None) -> str:
    return f" at {site}" if site else ""


def sides(values: Mapping[int, T]) -> list[tuple[T, list[int]]]:
    """The most common values, each with its ranks."""
    ranks = defaultdict(list)
    for rank in sorted(values):
        ranks[values[rank]].append(rank)
    return sorted(ranks.items(), key=lambda side: -len(side[1]))[:MAX_SIDES]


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
