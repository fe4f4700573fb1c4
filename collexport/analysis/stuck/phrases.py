"""Short names for calls."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeVar

from collexport.analysis.rank_names import rank_list
from collexport.analysis.stuck.position import Issued
from collexport.events import NO_PEER, REPLAY, Operation

T = TypeVar("T", bound=Hashable)

# With thousands of ranks a finding must still fit on a screen.
MAX_SIDES = 4


def operation_name(call: Issued) -> str:
    return "new_group" if call.operation == Operation.NEW_GROUP else call.operation.name


def call_name(call: Issued) -> str:
    return f"the replay of a graph with {_own_name(call)}" if call.event.flags & REPLAY else _own_name(call)


def _own_name(call: Issued) -> str:
    event = call.event
    if call.operation == Operation.NEW_GROUP:
        return f"new_group #{event.sequence}"
    group = call.group.label if call.group.label != "other" else f"the group of {rank_list(call.members)}"
    if not call.is_message:
        name = "collective" if call.operation == Operation.OTHER else call.operation.name
        return f"{name} #{event.sequence} on {group}"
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
