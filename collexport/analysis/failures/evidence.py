"""Collects the evidence that findings on hangs, mismatches and lost ranks have in common."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from collexport.analysis.failures.mismatches import MismatchDetector
from collexport.analysis.failures.rank_state import IssuedCall, RankState
from collexport.analysis.rank_names import rank_list, ranks_by_value, who
from collexport.protocol.events import NEW_GROUP_KEY, SECOND_NS
from collexport.report import Cause, Finding, Kind

LOGGED_FRAMES = 8


def at(site: str | None) -> str:
    return f" at {site}" if site else ""


@dataclass
class FindingDraft:
    """A finding that has no id and no start time yet. `details` has its evidence as lines of text."""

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
class FailureContext:
    """What is known of all ranks at one moment. Its methods add that to a draft as evidence."""

    states: Mapping[int, RankState]
    mismatches: MismatchDetector
    silent: Collection[int]
    knows_counts: bool = True  # False if only the ranks' last calls are known

    def who(self, ranks: Sequence[int]) -> str:
        return who(ranks, (self.states[rank].source.node for rank in ranks))

    def finding(self, draft: FindingDraft, id: str, since: str, window_ns: int) -> Finding:
        return Finding(
            id=id,
            since=since,
            kind=draft.kind,
            ranks=tuple(draft.ranks),
            nodes=tuple(self.states[rank].source.node for rank in draft.ranks),
            cause=draft.cause,
            lost_seconds=round(draft.lost_ns / SECOND_NS, 3),
            lost_fraction=round(min(1.0, draft.lost_ns / window_ns), 4),
            where=draft.where,
            summary=draft.summary,
            remedy=draft.remedy,
            evidence={**draft.evidence, "details": draft.details},
        )

    def add_last_calls(self, draft: FindingDraft) -> None:
        last_calls = {rank: self.states[rank].last for rank in draft.ranks}
        texts = {rank: call.name + at(call.site) if call else "none" for rank, call in last_calls.items()}
        draft.evidence["last_call"] = {str(rank): text for rank, text in texts.items()}
        for text, ranks in ranks_by_value(texts):
            draft.details.append(f"{rank_list(ranks)}: last call seen: {text}")

    def add_counts(self, draft: FindingDraft, call: IssuedCall) -> None:
        """Adds how many calls of this operation each member of the group has made."""
        if call.is_message or not self.knows_counts:
            return
        members = [rank for rank in call.members if rank in self.states]
        counts = {rank: self.states[rank].counts[call.group.key, call.operation] for rank in members}
        draft.evidence["collectives"] = {str(rank): count for rank, count in counts.items()}
        shown = "; ".join(f"{count} on {rank_list(ranks)}" for count, ranks in ranks_by_value(counts))
        draft.details.append(f"{call.operation_name} calls so far: {shown}")

    def add_divergence(self, draft: FindingDraft, call: IssuedCall) -> None:
        """Adds the collective at which the members' paths through the code diverged."""
        divergence = self.mismatches.divergence(call.group.key) or self.mismatches.divergence(NEW_GROUP_KEY)
        if divergence is None:
            return
        sites = ranks_by_value({rank: own.site for rank, own in divergence.calls.items()})
        name = next(iter(divergence.calls.values())).name
        lines = [{"ranks": ranks, "call_site": site} for site, ranks in sites]
        draft.evidence["parted"] = {"collective": name, "sides": lines}
        shown = "; ".join(rank_list(ranks) + at(site) for site, ranks in sites)
        draft.details.append(f"the call sites parted at {name}: {shown}")

    def add_stacks(self, draft: FindingDraft, waiting: Collection[int]) -> None:
        """Adds the ranks' stacks, each distinct one once. Only those of the blamed ranks go into the log."""
        draft.evidence["stacks"] = []
        for ranks in (draft.ranks, [rank for rank in waiting if rank not in draft.ranks]):
            samples = {rank: self.states[rank].samples for rank in ranks}
            stacks = {rank: tuple(own[-1].stack.frames) for rank, own in samples.items() if own}
            for frames, same in ranks_by_value(stacks):
                draft.evidence["stacks"].append({"ranks": same, "frames": list(frames)})
                if ranks is draft.ranks:
                    draft.details.append(f"stack of {rank_list(same)}:")
                    draft.details += [f"  {frame}" for frame in frames[-LOGGED_FRAMES:]]
