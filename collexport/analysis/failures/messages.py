"""Writes the summary, the remedy and the details for hangs, mismatches and lost ranks."""

from collections.abc import Sequence

from collexport.analysis.failures.evidence import FailureContext, FindingDraft, at
from collexport.analysis.failures.hangs import MIN_WAIT_NS, Hang, cause_of, is_stuck_on_device
from collexport.analysis.failures.mismatches import Mismatch
from collexport.analysis.failures.rank_exits import RankExit
from collexport.analysis.failures.rank_state import IssuedCall
from collexport.analysis.rank_names import agree, rank_list, ranks_by_value
from collexport.protocol.events import REPLAY, SECOND_NS, Operation
from collexport.report import Cause

_SAME_ORDER = "Every member of a group must make the same collectives, in the same order"
_NEW_GROUP = "Every rank must call new_group for every group, member or not, and all in the same order."
_BUSY = (
    "Its stack shows what keeps it. If it needs this long, put that code inside "
    "`with collexport.expect_wait():`, and raise the group's timeout."
)
_LOOK_AT_DEVICE = "Look for Xid errors in that node's dmesg, and at the GPU in nvidia-smi."
_WHICH_KERNEL = "With CUDA_LAUNCH_BLOCKING=1, the stack shows which kernel it is."
_STUCK_DEVICE = f"A kernel does not end. {_LOOK_AT_DEVICE} {_WHICH_KERNEL}"
_INSIDE_GRAPH = (
    "All have launched the graph. With COLLEXPORT_TIMING=device, the rank that is stuck in it is named."
)
_DOING: dict[Cause, str] = {
    "checkpoint": "is saving a checkpoint",
    "compiling": "is compiling",
    "data_loading": "is waiting for its data loader",
    "compute": "is still working",
    "blocked": "is blocked",
    "unknown": "has not come",
}


def hang(found: Hang, context: FailureContext) -> FindingDraft:
    call, blamed, seconds = found.wait.call, found.blamed, f"{found.waited_ns / SECOND_NS:.0f} s"
    draft = hang_draft(found)
    waiters, draft.lost_ns = draft.evidence["waiting"], found.waited_ns
    if found.is_cycle:
        waited = f"have waited for each other for {seconds}"
        draft.summary = f"{context.who(blamed)} {waited}, in {cycle_calls(found)}"
    elif blamed:
        waiting = f"{rank_list(waiters)} {agree(waiters, 'has waited')} {seconds} in {call.name}"
        draft.summary = f"{context.who(blamed)} {_describe_blamed(draft, context)}; {waiting}"
        context.add_last_calls(draft)
    else:
        draft.summary = f"{call.name} has not finished for {seconds}, and no rank can be blamed"
    if call.operation == Operation.NEW_GROUP:
        draft.remedy = _NEW_GROUP
    context.add_counts(draft, call)
    context.add_divergence(draft, call)
    context.add_stacks(draft, found.waits)
    return draft


def hang_draft(found: Hang) -> FindingDraft:
    """Returns a draft that shows who waits where and for whom. The caller adds its summary."""
    call, blamed = found.wait.call, found.blamed
    waiters = sorted(rank for rank, wait in found.waits.items() if wait.call.is_part_of(call))
    draft = FindingDraft("hang", blamed, "", f"{_SAME_ORDER}.", call.site)
    # Blamed ranks that exchange messages take turns at being the one that waits for nobody.
    draft.subject = (found.oldest.channel, found.oldest.event.sequence, bool(blamed))
    draft.evidence.update(collective=call.name, waiting=waiters, missing=list(found.wait.missing))
    places = {r: (w.call.name + at(w.call.site), tuple(w.missing)) for r, w in found.waits.items()}
    for (place, missing), ranks in ranks_by_value(places):
        whom = f", waiting for {rank_list(missing)}" if missing else ""
        draft.details.append(f"{rank_list(ranks)}: in {place}{whom}")
    if found.is_cycle:
        draft.evidence["cycle"] = {str(rank): list(found.waits[rank].missing) for rank in blamed}
        if call.is_message:
            draft.remedy = "Let one side receive first, or post both directions with batch_isend_irecv."
    elif not blamed and call.event.flags & REPLAY:
        draft.remedy = _INSIDE_GRAPH
    elif not blamed:
        draft.remedy = "Check the network, and any rank that does not report or has dropped events."
    return draft


def cycle_calls(found: Hang) -> str:
    return " and ".join(dict.fromkeys(found.waits[rank].call.operation_name for rank in found.blamed))


def _describe_blamed(draft: FindingDraft, context: FailureContext) -> str:
    """Adds to the draft what the first blamed rank is doing, and returns that as a phrase."""
    state = context.states[draft.ranks[0]]
    source = state.source
    if source.rank in context.silent:
        draft.where = None if state.last is None else state.last.site
        draft.remedy = (
            f"It holds the GIL, is stopped, or its node is cut off. `py-spy dump --pid {source.pid}` "
            f"on {source.host} shows where."
        )
        return agree(draft.ranks, "is silent")
    where = state.samples[-1].stack.where if state.samples else None
    if state.is_stalled:
        draft.where, draft.remedy, draft.evidence["on_device"] = where, _LOOK_AT_DEVICE, True
        return f"{agree(draft.ranks, 'has not come')}, and the GPU's driver does not answer"
    if is_stuck_on_device(state):
        draft.cause, draft.remedy = "compute", _STUCK_DEVICE
        draft.evidence.update(on_device=True, queued_seconds=round(state.behind_ns / SECOND_NS, 3))
        stuck = f"{agree(draft.ranks, 'is stuck')} on the GPU"
        if state.behind_ns > MIN_WAIT_NS:
            return f"{stuck}, though the host queued the next call {state.behind_ns / SECOND_NS:.0f} s ago"
        return f"{stuck}, with the host{at(where)}" if where else stuck
    draft.cause, draft.remedy, draft.where = cause_of(state), _BUSY, where
    return agree(draft.ranks, _DOING[draft.cause]) + at(draft.where)


def mismatch(found: Mismatch, context: FailureContext) -> FindingDraft:
    minority, values = found.minority, ranks_by_value(found.values)
    call = found.calls[values[0][1][0]]
    shown = ", but ".join(f"{value} on {rank_list(ranks)}" for value, ranks in values)
    against = " with the others" if len(minority) < len(found.values) else ""
    disagree = f"{context.who(minority)} {'disagrees' if len(minority) == 1 else 'disagree'}{against}"
    summary = f"{disagree} about the {found.field} of {call.name}: {shown}"
    remedy = f"{_SAME_ORDER}, with the same {found.field}."
    draft = FindingDraft("mismatch", minority, summary, remedy, found.calls[minority[0]].site)
    draft.evidence.update(collective=call.name, field=found.field, sides=[])

    threads = {rank: own.thread for rank, own in found.calls.items() if own.thread}
    calls = {r: (value, found.calls[r].site, threads.get(r)) for r, value in found.values.items()}
    for (value, site, thread), ranks in ranks_by_value(calls):
        event = found.calls[ranks[0]].event
        draft.details.append(f"{rank_list(ranks)}: {value}{at(site)}, on thread {thread}")
        side = {"ranks": ranks, "value": value, "call_site": site, "thread": thread}
        draft.evidence["sides"].append({**side, "gc_counts": [event.gc0, event.gc1, event.gc2]})

    if found.field == "operation":
        draft.remedy = f"{_SAME_ORDER}. Look for a collective under `if`, or a loop of another length."
        context.add_counts(draft, call)
    elif call.operation == Operation.NEW_GROUP:
        draft.remedy = _NEW_GROUP
    if len(names := ranks_by_value(threads)) > 1:
        draft.summary += f"; it came from the threads {' and '.join(name for name, _ in names)}"
        draft.remedy = "Give each thread a group of its own: threads take turns differently on each rank."
    context.add_divergence(draft, call)
    return draft


def rank_lost(
    ranks: Sequence[int], rank_exit: RankExit, needed_by: IssuedCall | None, context: FailureContext
) -> FindingDraft:
    summary = f"{context.who(ranks)} {agree(ranks, rank_exit.manner)}"
    remedy = "Look at this rank's own output; the others' errors only follow from it."
    draft = FindingDraft("rank_lost", ranks, summary, remedy)
    draft.evidence.update(exception=rank_exit.error, exit_code=rank_exit.exit_code)
    if rank_exit.info is not None and rank_exit.info.where is not None:
        draft.where = rank_exit.info.where
        draft.details.append(f"raised at {draft.where}")
    if rank_exit.is_clean and needed_by is not None:
        draft.summary += f" while the others went on to {needed_by.name}"
        # Its exit code may be unknown, or come after this is logged.
        draft.remedy = (
            "Give all ranks the same number of batches, or train inside DDP's join() context. "
            "If it left because of an error, look at this rank's own output."
        )
    elif rank_exit.is_device_error:
        draft.evidence["on_device"] = True
        draft.remedy = f"Its GPU can run nothing more in this process. {_LOOK_AT_DEVICE} {_WHICH_KERNEL}"
    elif rank_exit.manner.endswith(("vanished", "SIGKILL")):
        draft.remedy = "Look for the out-of-memory killer in its node's dmesg, and at the scheduler's log."
    context.add_last_calls(draft)
    if needed_by is not None:
        context.add_counts(draft, needed_by)
        context.add_divergence(draft, needed_by)
    return draft
