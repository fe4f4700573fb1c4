"""Writes the summary, the remedy and the details for hangs, mismatches and lost ranks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from signal import SIGINT
from typing import NamedTuple

from collexport.analysis.failures.evidence import MAX_PLACES, FailureContext, FindingDraft, at, listed
from collexport.analysis.failures.hangs import Hang, cause_of, is_stuck_on_device
from collexport.analysis.failures.mismatches import Mismatch
from collexport.analysis.failures.rank_exits import Ending, RankExit
from collexport.analysis.failures.rank_state import RankState
from collexport.analysis.failures.standstills import Standstill, StuckJoin
from collexport.analysis.rank_names import agree, rank_list, ranks_by_value
from collexport.analysis.thresholds import MIN_WAIT_NS
from collexport.protocol.events import MAIN_THREAD, REPLAY, SECOND_NS, Operation
from collexport.protocol.readings import ThreadStack
from collexport.report import Cause

_SAME_ORDER = "Every member of a group must make the same collectives, in the same order"
_NEW_GROUP = "Every rank must call new_group for every group, member or not, and all in the same order."
_BUSY = (
    "Its stack shows what keeps it. If it needs this long, put that code inside "
    "`with collexport.expect_wait():`, and raise the group's timeout."
)
_HOLDS_GIL = (
    "No other thread of that rank can run until this call returns. Give the call less to do at a time, "
    "or move it to a process of its own."
)
_STANDSTILL = (
    "The stack shows what is waited for: look for a stale lock, or a file system or server that does not "
    "answer. If the wait is meant to be this long, put it inside `with collexport.expect_wait():`."
)
_NOT_JOINED = (
    "Check that the world size is the number of processes that were started, that each has a rank of its "
    "own, and that all can reach MASTER_ADDR and MASTER_PORT. Look at the missing ranks' own output: "
    "one that does not call enable(), or cannot reach the hub, is not monitored."
)
_NOT_CONNECTED = "Check the ranks' network interfaces and firewalls, with `collexport doctor`."
_LOOK_AT_DEVICE = "Look for Xid errors in that node's dmesg, and at the GPU in nvidia-smi."
_WHICH_KERNEL = "With CUDA_LAUNCH_BLOCKING=1, the stack shows which kernel it is."
_STUCK_DEVICE = f"A kernel does not end. {_LOOK_AT_DEVICE} {_WHICH_KERNEL}"
_INSIDE_GRAPH = (
    "All have launched the graph. With COLLEXPORT_TIMING=device, the rank that is stuck in it is named."
)
_KILLED = "killed, as happens when a container runs out of memory"
_DOING: dict[Cause, str] = {
    "checkpoint": "is saving a checkpoint",
    "compiling": "is compiling",
    "data_loading": "is waiting for its data loader",
    "compute": "is still working or polling",
    "blocked": "is blocked",
    "unknown": "has not come",
}


class _Doing(NamedTuple):
    """What a rank is doing. The phrase has its verb in the singular."""

    phrase: str
    where: str | None
    cause: Cause = "unknown"
    is_on_device: bool = False


def hang(found: Hang, context: FailureContext, now_ns: int) -> FindingDraft:
    call, blamed, seconds = found.wait.call, found.blamed, _seconds(found.waited_ns)
    # A rank may do honest work in an `except`, such as building a cache that it did not find.
    draft, errors = hang_draft(found), {} if found.is_working else context.handling(blamed)
    waiters, draft.lost_ns = draft.evidence["waiting"], found.waited_ns
    draft.since_ns, draft.evidence["working"] = now_ns - found.waited_ns, found.is_working
    if found.is_cycle:
        waited = f"have waited for each other for {seconds}"
        draft.summary = f"{context.who(blamed)} {waited}, in {cycle_calls(found)}"
        draft.ranks = list(errors) or blamed  # the others only went on as usual
    elif blamed:
        waiting = f"{rank_list(waiters)} {agree(waiters, 'has waited')} {seconds} in {call.name}"
        draft.summary = f"{_describe(blamed, draft, context)}; {waiting}"
        context.add_last_calls(draft)
        if len(blamed) > 1 and any(context.states[rank].has_unseen_calls for rank in blamed):
            draft.ranks = ()
            draft.summary += (
                "; some of the missing ranks may only wait for another, in a call that is not seen"
            )
        if found.is_any_working:
            draft.evidence["may_end"] = True
    else:
        draft.summary = f"{call.name} has not finished for {seconds}, and no rank can be blamed"
        if unheard := [rank for rank in call.partners if rank not in context.sources]:
            draft.summary += f"; {_not_joined(unheard)}"
            draft.evidence["may_end"] = True
    if call.operation == Operation.NEW_GROUP:
        draft.remedy = _NEW_GROUP
    context.add_errors(draft, errors)
    context.add_counts(draft, call)
    context.add_divergence(draft, call)
    context.add_stacks(draft, draft.ranks or blamed, found.waits)
    return draft


def standstill(
    found: Standstill, have_others_ended: bool, context: FailureContext, now_ns: int
) -> FindingDraft:
    ranks, lost_ns = sorted(found.running), now_ns - found.since_ns
    draft = FindingDraft("hang", ranks if have_others_ended else (), "", "", lost_ns=lost_ns)
    draft.since_ns, draft.subject = found.since_ns, "standstill"
    doing = _describe(ranks, draft, context)
    if have_others_ended:
        draft.summary = f"{doing}; the other ranks have ended, and nothing has moved for {_seconds(lost_ns)}"
    else:
        still = f"no rank has made a call or any progress for {_seconds(lost_ns)}"
        draft.summary = f"{doing}; {still}, which is a hang unless the job is idle on purpose"
    draft.remedy = draft.remedy if draft.evidence.get("on_device") else _STANDSTILL
    context.add_errors(draft, context.handling(ranks))
    context.add_stacks(draft, ranks, ())
    return draft


def stuck_join(found: StuckJoin, size: int, now_ns: int) -> FindingDraft:
    waiting, missing, lost_ns = found.waiting, found.missing, now_ns - found.since_ns
    waited = f"{rank_list(waiting)} {agree(waiting, 'has waited')} {_seconds(lost_ns)} in init_process_group"
    if missing:
        summary, remedy = f"{_not_joined(missing)}; {waited} for a world of {size}", _NOT_JOINED
    else:
        summary, remedy = f"all ranks have joined, but cannot connect; {waited}", _NOT_CONNECTED
    # One absent rank explains the wait, so the others that are not heard may well be there.
    draft = FindingDraft("hang", missing if len(missing) == 1 else (), summary, remedy, lost_ns=lost_ns)
    draft.since_ns, draft.subject = found.since_ns, "joining"
    draft.evidence.update(waiting=list(waiting), missing=list(missing), may_end=bool(missing))
    return draft


def _not_joined(ranks: Sequence[int]) -> str:
    return f"{rank_list(ranks)} {agree(ranks, 'has')} not joined, or {agree(ranks, 'is')} not monitored"


def as_stale(draft: FindingDraft) -> FindingDraft:
    note = " (stale: the ranks have fallen silent since)"
    summary = draft.summary.removesuffix(note) + note
    return replace(draft, summary=summary, evidence=draft.evidence | {"stale": True})


def _seconds(length_ns: int) -> str:
    return f"{length_ns / SECOND_NS:.0f} s"


def hang_draft(found: Hang) -> FindingDraft:
    """Returns a draft that shows who waits where and for whom. The caller adds its summary."""
    call, blamed = found.wait.call, found.blamed
    waiters = sorted(rank for rank, wait in found.waits.items() if wait.call.is_part_of(call))
    draft = FindingDraft("hang", blamed, "", f"{_SAME_ORDER}.", call.site)
    # Blamed ranks that exchange messages take turns at being the one that waits for nobody.
    draft.subject = (found.oldest.channel, found.oldest.event.sequence, bool(blamed))
    draft.evidence.update(collective=call.name, waiting=waiters, missing=list(found.wait.missing))
    places = {r: (w.call.name + at(w.call.site), tuple(w.missing)) for r, w in found.waits.items()}
    draft.details += listed(places, _describe_wait)
    every = ranks_by_value(places, limit=None)
    draft.evidence["more_places"] = max(0, len(every) - MAX_PLACES)
    draft.evidence["places"] = [
        {"ranks": ranks, "place": place, "missing": list(missing)}
        for (place, missing), ranks in every[:MAX_PLACES]
    ]
    if found.is_cycle:
        draft.evidence["cycle"] = {str(rank): list(found.waits[rank].missing) for rank in blamed}
        if call.is_message:
            draft.remedy = "Let one side receive first, or post both directions with batch_isend_irecv."
    elif not blamed and call.event.flags & REPLAY:
        draft.remedy = _INSIDE_GRAPH
    elif not blamed:
        draft.remedy = "Check the network, and any rank that does not report or has dropped events."
    return draft


def _describe_wait(wait: tuple[str, tuple[int, ...]], ranks: list[int]) -> str:
    place, missing = wait
    return f"{rank_list(ranks)}: in {place}" + (f", waiting for {rank_list(missing)}" if missing else "")


def cycle_calls(found: Hang) -> str:
    return " and ".join(dict.fromkeys(found.waits[rank].call.operation_name for rank in found.blamed))


def _describe(ranks: Sequence[int], draft: FindingDraft, context: FailureContext) -> str:
    """Returns what each rank is doing. The draft gets the line, cause and remedy of what most are doing."""
    doings = {rank: _doing(rank, context) for rank in ranks}
    usual, (first, *_) = ranks_by_value(doings)[0]
    state, draft.cause = context.states[first], usual.cause
    draft.where = usual.where or (draft.where if usual.is_on_device else None)
    if first in context.silent and _gil_holder(state):
        draft.remedy = _HOLDS_GIL
    elif first in context.silent:
        draft.remedy = (
            f"It holds the GIL, is stopped, or its node is cut off. `py-spy dump --pid {state.source.pid}` "
            f"on {state.source.host} shows where."
        )
    elif usual.is_on_device:
        draft.remedy = _LOOK_AT_DEVICE if state.is_stalled else _STUCK_DEVICE
        draft.evidence.update(on_device=True, queued_seconds=round(state.behind_ns / SECOND_NS, 3))
    else:
        draft.remedy = _BUSY
    phrases = {rank: doing.phrase for rank, doing in doings.items()}
    return "; ".join(listed(phrases, lambda phrase, same: f"{context.who(same)} {agree(same, phrase)}"))


def _doing(rank: int, context: FailureContext) -> _Doing:
    state = context.states[rank]
    if rank in context.silent:
        site = state.last.site if state.last else None
        doing = _Doing("is silent, with no sign of work", site)
        if rank in context.computing:
            doing = _Doing("is silent, but still computing", site, "compute")
        if holder := _gil_holder(state):
            thread = "" if holder.name == MAIN_THREAD else f" on the thread {holder.name}"
            call = f" in {holder.native_call}" if holder.native_call else ""
            phrase = f"{doing.phrase}, with the GIL held{thread}{call}{at(holder.where)}"
            return doing._replace(phrase=phrase, where=holder.where or site)
        return doing
    where = state.stack.where if state.stack else None
    if state.is_stalled:
        return _Doing("has not come, and the GPU's driver does not answer", where, is_on_device=True)
    if not is_stuck_on_device(state):
        cause = cause_of(state)
        spins = cause == "compute" and not state.worked_ns and state.is_polling
        return _Doing(("is spinning" if spins else _DOING[cause]) + at(where), where, cause)
    if state.behind_ns > MIN_WAIT_NS:
        host = f", though the host queued the next call {_seconds(state.behind_ns)} ago"
    else:
        host = f", with the host{at(where)}" if where else ""
    return _Doing(f"is stuck on the GPU{host}", None, "compute", is_on_device=True)


def _gil_holder(state: RankState) -> ThreadStack | None:
    return (
        next((each for each in state.thread_dump.threads if each.holds_gil), None)
        if state.thread_dump
        else None
    )


def mismatch(found: Mismatch, context: FailureContext) -> FindingDraft:
    errors = found.handling
    minority, values = list(errors) or found.minority, ranks_by_value(found.values)
    call = found.calls[values[0][1][0]]
    shown = ", but ".join(listed(found.values, lambda value, ranks: f"{value} on {rank_list(ranks)}"))
    shown = shown.replace(", but and ", ", and ")
    against = " with the others" if len(minority) < len(found.values) else ""
    disagree = f"{context.who(minority)} {'disagrees' if len(minority) == 1 else 'disagree'}{against}"
    summary = f"{disagree} about the {found.field} of {call.name}: {shown}"
    remedy = f"{_SAME_ORDER}, with the same {found.field}."
    draft = FindingDraft("mismatch", minority, summary, remedy, found.calls[minority[0]].site)
    draft.since_ns = min(own.start_ns for own in found.calls.values())
    draft.evidence.update(collective=call.name, field=found.field, sides=[])

    threads = {rank: own.thread for rank, own in found.calls.items() if own.thread}
    calls = {r: (value, found.calls[r].site, threads.get(r)) for r, value in found.values.items()}
    draft.details += listed(calls, lambda c, ranks: f"{rank_list(ranks)}: {c[0]}{at(c[1])}, on thread {c[2]}")
    for (value, site, thread), ranks in ranks_by_value(calls, MAX_PLACES):
        event = found.calls[ranks[0]].event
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
    context.add_errors(draft, errors)
    context.add_divergence(draft, call)
    return draft


def rank_lost(ending: Ending, context: FailureContext) -> FindingDraft:
    ranks, rank_exit, needed_by = ending.lost, ending.first, ending.needed_by
    summary = f"{context.who(ranks)} {agree(ranks, rank_exit.manner)}"
    remedy = "Look at this rank's own output; the others' errors only follow from it."
    draft = FindingDraft("rank_lost", ranks, summary, remedy, since_ns=rank_exit.time_ns)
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
    elif rank_exit.is_killed:
        draft.remedy = "Look for the out-of-memory killer in its node's dmesg, and at the scheduler's log."
        if rank_exit.signal is None:
            draft.remedy += " It may also have been ended by another signal or os._exit."
    context.add_last_calls(draft)
    if needed_by is not None:
        context.add_counts(draft, needed_by)
        context.add_divergence(draft, needed_by)
    return draft


def stop(ending: Ending, size: int) -> str:
    """A launcher answers the end of one rank with SIGTERM to the rest, too soon to tell the two apart."""
    if ending.is_asked_for:
        return "collexport run has stopped the job, as --stop-on asks"
    if size == 1 or ending.first.signal == SIGINT:
        return "the job has been stopped"
    return "the job has been stopped: as a whole, or by its launcher after a signal had ended one rank"


def failure(exits: Collection[RankExit], size: int) -> str:
    killed = [own for own in exits if own.is_killed]
    if 2 * len(killed) <= size:
        return "the job has failed"
    if any(own.signal for own in killed):
        return f"the job has failed: its ranks were {_KILLED}"
    return f"the job has ended abruptly: its ranks were {_KILLED}, or ended by another signal or os._exit"


def finish(exits: Mapping[int, RankExit], states: Mapping[int, RankState]) -> str:
    """A rank that reports after its farewell sends its exit code, unless it is killed or calls `os._exit`."""
    if unseen := [r for r, own in exits.items() if own.exit_code is None and states[r].keeps_reporting]:
        return f"training has finished, but it is not known how {rank_list(unseen)} then exited"
    return "the job has finished"
