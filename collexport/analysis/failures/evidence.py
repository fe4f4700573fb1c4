"""A finding in the making, and the kinds of evidence that hangs, mismatches and deaths share.

Short names for calls.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from collexport.analysis.failures.mismatches import MismatchDetector
from collexport.analysis.failures.rank_state import IssuedCall, RankState
from collexport.analysis.rank_names import rank_list, who
from collexport.protocol.events import NEW_GROUP_KEY, NO_PEER, REPLAY, SECOND_NS, Operation
from collexport.report import Cause, Finding, Kind

T = TypeVar("T", bound=Hashable)

# With thousands of ranks a finding must still fit on a screen.
MAX_SIDES = 4


def operation_name(call: IssuedCall) -> str:
    return "new_group" if call.operation == Operation.NEW_GROUP else call.operation.name


def call_name(call: IssuedCall) -> str:
    return f"the replay of a graph with {_own_name(call)}" if call.event.flags & REPLAY else _own_name(call)


def _own_name(call: IssuedCall) -> str:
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


def site_of(call: IssuedCall) -> str | None:
    return None if call.description is None else call.description.site


def at(site: str | None) -> str:
    return f" at {site}" if site else ""


def sides(values: Mapping[int, T]) -> list[tuple[T, list[int]]]:
    """The most common values, each with its ranks."""
    ranks = defaultdict(list)
    for rank in sorted(values):
        ranks[values[rank]].append(rank)
    return sorted(ranks.items(), key=lambda side: -len(side[1]))[:MAX_SIDES]


LOGGED_FRAMES = 8


@dataclass
class Incident:
    """A finding, but for its identity. `details` are the evidence as lines of text."""

    kind: Kind
    ranks: Sequence[int]
    summary: str
    remedy: str
    where: str | None = None
    cause: Cause = "unknown"
    lost_ns: int = 0
    details: list[str] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    subject: Hashable = None  # it is the same finding for as long as this stays the same


@dataclass(frozen=True)
class Scene:
    positions: Mapping[int, RankState]
    fingerprints: MismatchDetector
    silent: Collection[int]
    knows_counts: bool = True  # False if only the ranks' last calls are known

    def who(self, ranks: Sequence[int]) -> str:
        return who(ranks, (self.positions[rank].source.node for rank in ranks))

    def finding(self, incident: Incident, id: str, since: str, window_ns: int) -> Finding:
        return Finding(
            id=id,
            since=since,
            kind=incident.kind,
            ranks=tuple(incident.ranks),
            nodes=tuple(self.positions[rank].source.node for rank in incident.ranks),
            cause=incident.cause,
            lost_seconds=round(incident.lost_ns / SECOND_NS, 3),
            lost_fraction=round(min(1.0, incident.lost_ns / window_ns), 4),
            where=incident.where,
            summary=incident.summary,
            remedy=incident.remedy,
            evidence={**incident.evidence, "details": incident.details},
        )

    def add_last_calls(self, incident: Incident) -> None:
        lasts = {rank: self.positions[rank].last for rank in incident.ranks}
        said = {rank: call_name(call) + at(site_of(call)) if call else "none" for rank, call in lasts.items()}
        incident.evidence["last_call"] = {str(rank): text for rank, text in said.items()}
        incident.details += [f"{rank_list(ranks)}: last call seen: {text}" for text, ranks in sides(said)]

    def add_counts(self, incident: Incident, call: IssuedCall) -> None:
        """How many such calls each member has made."""
        if call.is_message or not self.knows_counts:
            return
        members = [rank for rank in call.members if rank in self.positions]
        counts = {rank: self.positions[rank].counts[call.group.key, call.operation] for rank in members}
        incident.evidence["collectives"] = {str(rank): count for rank, count in counts.items()}
        shown = "; ".join(f"{count} on {rank_list(ranks)}" for count, ranks in sides(counts))
        incident.details.append(f"{operation_name(call)} calls so far: {shown}")

    def add_parting(self, incident: Incident, call: IssuedCall) -> None:
        """Where the members' paths through the code parted."""
        parting = self.fingerprints.parting(call.group.key) or self.fingerprints.parting(NEW_GROUP_KEY)
        if parting is None:
            return
        sites = sides({rank: site_of(own) for rank, own in parting.calls.items()})
        name = call_name(next(iter(parting.calls.values())))
        lines = [{"ranks": ranks, "call_site": site} for site, ranks in sites]
        incident.evidence["parted"] = {"collective": name, "sides": lines}
        shown = "; ".join(rank_list(ranks) + at(site) for site, ranks in sites)
        incident.details.append(f"the call sites parted at {name}: {shown}")

    def add_stacks(self, incident: Incident, waiting: Collection[int]) -> None:
        """Equal stacks once. The log gets only the culprits'."""
        incident.evidence["stacks"] = []
        for ranks in (incident.ranks, [rank for rank in waiting if rank not in incident.ranks]):
            samples = {rank: self.positions[rank].samples for rank in ranks}
            for frames, same in sides({r: tuple(own[-1].stack.frames) for r, own in samples.items() if own}):
                incident.evidence["stacks"].append({"ranks": same, "frames": list(frames)})
                if ranks is incident.ranks:
                    incident.details.append(f"stack of {rank_list(same)}:")
                    incident.details += [f"  {frame}" for frame in frames[-LOGGED_FRAMES:]]
