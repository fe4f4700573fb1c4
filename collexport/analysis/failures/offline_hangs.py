"""Finds hangs and mismatches in an imported trace, which shows where ranks stopped but not for how long."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from collexport.analysis.failures import messages
from collexport.analysis.failures.evidence import FailureContext, FindingDraft
from collexport.analysis.failures.hangs import Hang, WaitGraph
from collexport.analysis.failures.mismatches import MismatchDetector
from collexport.analysis.failures.rank_state import IssuedCall, RankState
from collexport.analysis.failures.wait_limits import WaitLimits
from collexport.analysis.rank_names import agree, rank_list, ranks_by_value
from collexport.protocol.events import Batch, RankIdentity
from collexport.report import Finding, State

FOREVER_NS = 2**64


@dataclass(frozen=True)
class HangVerdict:
    """The verdict on hangs and mismatches in a trace."""

    findings: tuple[Finding, ...] = ()
    state: State | None = None  # None unless the job hung or failed
    doubt: str = ""  # why the job cannot be called healthy, although there is no finding
    notes: tuple[str, ...] = ()


def find_hangs(batches: Iterable[Batch], suspects: Sequence[Collection[int]], now: str) -> HangVerdict:
    """Takes one batch for each rank, in which a WAIT marks the call that the rank is blocked in.

    `suspects` are sets of ranks that left no trace. A set is tried only if those before it explain nothing.
    """
    states: dict[int, RankState] = {}
    mismatches, size = MismatchDetector(states, states), 0
    for batch in batches:
        size = batch.job.world_size
        states[batch.source.rank] = state = RankState(batch.source, size)
        for call in state.add(batch, 0):
            mismatches.add(call)
    stalled = {rank: left for rank, own in states.items() if (left := _unfinished_collective(own, states))}

    hang, untraced = None, set[int]()
    for ranks in suspects or [()]:
        untraced.update(ranks)
        states.update({rank: RankState(RankIdentity(rank, "", "", "", 0, "", ""), size) for rank in ranks})
        hang = _find_hang(states, untraced)
        if hang is None or hang.blamed:
            break

    context = FailureContext(states, {rank: own.source for rank, own in states.items()}, mismatches, untraced)
    drafts = []
    if mismatch := mismatches.mismatch(FOREVER_NS, no_more_to_come=True):
        drafts.append(messages.mismatch(mismatch, context))
    open_calls = (call for own in states.values() for call in own.open.values())
    if hang is not None and not any(map(mismatches.is_mismatched, open_calls)):  # a mismatch explains it
        drafts.insert(0, _describe(hang, stalled, context))
    late = f"{rank_list(stalled)} {agree(stalled, 'has')} an unfinished call, but no rank waits for that"
    findings = tuple(context.finding(draft, f"{draft.kind}-1", now, 1) for draft in drafts)
    return HangVerdict(findings, None if hang is None else "hung", doubt=late if stalled else "")


def _find_hang(states: Mapping[int, RankState], untraced: set[int]) -> Hang | None:
    graph = WaitGraph(states, untraced, (), WaitLimits(0), FOREVER_NS)
    for rank, wait in graph.waits.items():
        # A member that is known to be held up elsewhere explains this wait. The untraced may be in it too.
        if any(other in graph.waits for other in wait.missing):
            graph.waits[rank] = replace(wait, missing=[r for r in wait.missing if r not in untraced])
    if (hang := graph.find()) is None or hang.is_cycle or not hang.blamed:
        return hang
    # With no times to tell which wait came first, show the one that lacks the most blamed ranks.
    blamed, waits = set(hang.blamed), hang.waits.values()
    shown = max(waits, key=lambda w: (len(blamed.intersection(w.missing)), not w.call.is_message))
    return replace(hang, wait=shown)


def _unfinished_collective(state: RankState, states: Mapping[int, RankState]) -> IssuedCall | None:
    """Returns the first collective that this rank has not finished although another member has."""
    for call in state.open.values():
        partners = () if call.is_message or call.waited_since_ns else call.partners
        for other in (states[rank] for rank in partners if rank in states):
            if other.has_issued(call) and not any(own.is_part_of(call) for own in other.open.values()):
                return call
    return None


def _describe(hang: Hang, stalled: Mapping[int, IssuedCall], context: FailureContext) -> FindingDraft:
    draft, blamed, call = messages.hang_draft(hang), hang.blamed, hang.wait.call
    waiters = draft.evidence["waiting"]
    if hang.is_cycle:
        draft.summary = f"{rank_list(blamed)} wait for each other, in {messages.cycle_calls(hang)}"
    elif blamed:
        kinds = ranks_by_value({rank: (rank in context.silent, rank in stalled) for rank in blamed})
        texts = [_describe_blamed(ranks, *kind) for kind, ranks in kinds]
        waiting = f"{rank_list(waiters)} {agree(waiters, 'waits')} in {call.name}"
        draft.summary = "; ".join([*(text for text, _ in texts), waiting])
        draft.remedy = " ".join(remedy for _, remedy in texts)
        last = context.states[blamed[0]].last
        draft.where = None if last is None else last.site
        context.add_last_calls(draft)
    else:
        draft.summary = f"{call.name} has not finished, and no rank can be blamed"
    context.add_divergence(draft, call)
    return draft


def _describe_blamed(ranks: Sequence[int], is_untraced: bool, is_stalled: bool) -> tuple[str, str]:
    """Returns the part of the summary about these ranks, and the remedy."""
    who = rank_list(ranks)
    if is_untraced:
        return (
            f"{who} {agree(ranks, 'has')} left no trace, and may be what is missing",
            f"Look whether {who} died or froze before writing one, or wrote it on another node.",
        )
    if is_stalled:
        return (
            f"{who} {agree(ranks, 'has')} not finished a collective that other members have",
            f"Look for a device error on {who}: in the job's output, and as an Xid line in dmesg.",
        )
    return (
        f"{who} {agree(ranks, 'has')} not come",
        f"Look at the output of {who}. With collexport.enable(), the next hang shows the stack.",
    )
