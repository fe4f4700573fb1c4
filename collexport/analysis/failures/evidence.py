"""Collects the evidence that findings on hangs, mismatches and lost ranks have in common."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from collexport.analysis.failures.mismatches import MismatchDetector
from collexport.analysis.failures.rank_state import IssuedCall, RankState
from collexport.analysis.rank_names import MAX_VALUES, agree, rank_list, ranks_by_value, who
from collexport.protocol.events import NEW_GROUP_KEY, SECOND_NS, HandledError, RankIdentity
from collexport.report import Cause, Finding, Kind

T = TypeVar("T", bound=Hashable)

LOGGED_FRAMES = 8
# A finding's evidence has at most this many stacks, or places at which ranks wait.
MAX_PLACES = 64


def at(site: str | None) -> str:
    return f" at {site}" if site else ""


def listed(values: Mapping[int, T], describe: Callable[[T, list[int]], str]) -> list[str]:
    """Describes the most common values, each with its ranks, and says how many more there are."""
    groups = ranks_by_value(values, limit=None)
    return [describe(*group) for group in groups[:MAX_VALUES]] + _more(len(groups))


def _more(count: int) -> list[str]:
    return [f"and {count - MAX_VALUES} more"] if count > MAX_VALUES else []


@dataclass
class FindingDraft:
    """A finding that has no id yet. `details` has its evidence as lines of text."""

    kind: Kind
    ranks: Sequence[int]
    summary: str
    remedy: str
    where: str | None = None
    cause: Cause = "unknown"
    lost_ns: int = 0
    since_ns: int = 0  # when the trouble began
    details: list[str] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    subject: Hashable = None  # it is the same finding for as long as this stays the same


@dataclass(frozen=True)
class FailureContext:
    """What is known of all ranks at one moment. Its methods add that to a draft as evidence."""

    states: Mapping[int, RankState]
    sources: Mapping[
        int, RankIdentity
    ]  # also of the ranks that the hub does not track, and that have no state
    mismatches: MismatchDetector
    silent: Collection[int]
    computing: Collection[int] = ()  # the silent ranks whose processes are seen to compute

    @property
    def is_partial(self) -> bool:
        return len(self.states) < len(self.sources)

    def who(self, ranks: Sequence[int]) -> str:
        return who(ranks, self._nodes(ranks))

    def _nodes(self, ranks: Sequence[int]) -> tuple[str, ...]:
        """The node of a rank that has never reported is not known."""
        return tuple(self.sources[rank].node if rank in self.sources else "" for rank in ranks)

    def finding(self, draft: FindingDraft, id: str, since: str, window_ns: int) -> Finding:
        details = draft.details
        if self.is_partial and draft.kind == "hang":
            examined = f"{len(self.states):,} of the {len(self.sources):,} ranks were examined"
            details = [*details, f"{examined}: some for each call that ranks have stopped in."]
        return Finding(
            id=id,
            since=since,
            kind=draft.kind,
            ranks=tuple(draft.ranks),
            nodes=self._nodes(draft.ranks),
            cause=draft.cause,
            lost_seconds=round(draft.lost_ns / SECOND_NS, 3),
            lost_fraction=round(min(1.0, draft.lost_ns / window_ns), 4),
            where=draft.where,
            summary=draft.summary,
            remedy=draft.remedy,
            evidence={**draft.evidence, "details": details},
        )

    def add_last_calls(self, draft: FindingDraft) -> None:
        last_calls = {rank: self.states[rank].last for rank in draft.ranks}
        texts = {rank: call.name + at(call.site) if call else "none" for rank, call in last_calls.items()}
        draft.evidence["last_call"] = {str(rank): text for rank, text in texts.items()}
        draft.details += listed(texts, lambda text, ranks: f"{rank_list(ranks)}: last call seen: {text}")

    def add_counts(self, draft: FindingDraft, call: IssuedCall) -> None:
        """Adds how many calls of this operation each member of the group has made, if all are known."""
        counts = {rank: self.states[rank].calls_like(call) for rank in call.members if rank in self.states}
        if call.is_message or None in counts.values() or self.is_partial:
            return
        draft.evidence["collectives"] = {str(rank): count for rank, count in counts.items()}
        shown = "; ".join(listed(counts, lambda count, ranks: f"{count} on {rank_list(ranks)}"))
        draft.details.append(f"{call.operation_name} calls so far: {shown}")

    def add_divergence(self, draft: FindingDraft, call: IssuedCall) -> None:
        """Adds the collective at which the members' paths through the code diverged."""
        divergence = self.mismatches.divergence(call.group.key) or self.mismatches.divergence(NEW_GROUP_KEY)
        if divergence is None:
            return
        sites = {rank: own.site for rank, own in divergence.calls.items()}
        name = next(iter(divergence.calls.values())).name
        lines = [{"ranks": ranks, "call_site": site} for site, ranks in ranks_by_value(sites, MAX_PLACES)]
        draft.evidence["parted"] = {"collective": name, "sides": lines}
        shown = "; ".join(listed(sites, lambda site, ranks: rank_list(ranks) + at(site)))
        draft.details.append(f"the call sites parted at {name}: {shown}")

    def handling(self, ranks: Collection[int]) -> dict[int, HandledError]:
        """Returns the exceptions that these ranks are handling, but none that all ranks are.

        A script that runs inside an `except` has the same one everywhere.
        """
        stacks = {rank: own.stack for rank, own in self.states.items() if own.stack and not own.failed}
        errors = {rank: stack.handling for rank, stack in stacks.items()}
        if len(set(errors.values())) == 1 and len(errors) > len(ranks):
            return {}
        return {rank: error for rank in sorted(ranks) if (error := errors.get(rank))}

    def add_errors(self, draft: FindingDraft, errors: Mapping[int, HandledError]) -> None:
        """Makes the finding point at the exception whose clean-up keeps it from being printed."""
        if not errors:
            return
        shown = {r: e.text + (f", raised at {e.where}" if e.where else "") for r, e in errors.items()}
        texts = listed(shown, lambda text, ranks: f"{rank_list(ranks)} {agree(ranks, 'is')} handling {text}")
        first = ranks_by_value(errors)[0][0]
        draft.summary += f"; {'; '.join(texts)}"
        draft.evidence.update(exception=first.text, raised_at=first.where)
        draft.where = first.where or draft.where
        draft.remedy = (
            "Fix that exception first: the code that handles it blocks, so its traceback is never printed. "
            "Make no collective call in an `except` or a `finally` that only some ranks may reach."
        )

    def add_stacks(self, draft: FindingDraft, shown: Collection[int], others: Collection[int]) -> None:
        """Adds the ranks' stacks, each distinct one once. Only those of `shown` go into the log."""
        dumps = {rank: dump for rank in sorted(shown or others) if (dump := self.states[rank].thread_dump)}
        dumped: list[dict[str, Any]] = [
            {"ranks": [rank], "thread": each.name, "frames": list(each.frames), "from_outside": True}
            for rank, dump in dumps.items()
            for each in dump.threads
        ]
        of_silent = [stack for stack in dumped if stack["ranks"][0] in self.silent]
        logged = [self._main_threads(shown), self._unusual_threads(shown), of_silent]
        for stacks in logged:
            for stack in stacks[:MAX_VALUES]:
                thread = f", thread {stack['thread']}" if "thread" in stack else ""
                draft.details.append(f"stack of {rank_list(stack['ranks'])}{thread}:")
                draft.details += [f"  {frame}" for frame in stack["frames"][-LOGGED_FRAMES:]]
            draft.details += _more(len(stacks))
        problems = {rank: dump.problem for rank, dump in dumps.items() if dump.problem}
        draft.details += listed(
            problems, lambda why, ranks: f"{rank_list(ranks)}: no stack from outside, as {why}"
        )
        every = [*logged[0], *logged[1], *self._main_threads(set(others) - set(shown)), *dumped]
        draft.evidence.update(stacks=every[:MAX_PLACES], more_stacks=max(0, len(every) - MAX_PLACES))

    def _main_threads(self, ranks: Collection[int]) -> list[dict[str, Any]]:
        stacks = {rank: tuple(own.frames) for rank in ranks if (own := self.states[rank].stack)}
        return [
            {"ranks": same, "frames": list(frames)} for frames, same in ranks_by_value(stacks, limit=None)
        ]

    def _unusual_threads(self, ranks: Collection[int]) -> list[dict[str, Any]]:
        """Returns the stacks of these ranks' side threads that are not like most of their peers'."""
        threads = {
            rank: {tuple(frames): name for name, frames in own.stack.other_threads}
            for rank, own in self.states.items()
            if own.stack
        }
        counts = Counter(frames for own in threads.values() for frames in own)
        peers = threads.keys() - set(ranks)
        of_peers = Counter(frames for rank in peers for frames in threads[rank])
        unusual: dict[tuple[str, ...], dict[str, Any]] = {}
        for rank in sorted(threads.keys() - peers):
            for frames, name in threads[rank].items():
                if 2 * of_peers[frames] < len(peers) or (not peers and counts[frames] < len(threads)):
                    stack = unusual.setdefault(frames, {"ranks": [], "thread": name, "frames": list(frames)})
                    stack["ranks"].append(rank)
        return list(unusual.values())
