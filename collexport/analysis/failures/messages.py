"""Writes the summary, the remedy and the details for hangs, mismatches and lost ranks."""

from collections.abc import Sequence

from collexport.analysis.failures.evidence import FailureContext, Incident, at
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


def hang(found: Hang, context: FailureContext) -> Incident:
    call, culprits, seconds = found.wait.call, found.culprits, f"{found.waited_ns / SECOND_NS:.0f} s"
    incident = wait_incident(found)
    waiters, incident.lost_ns = incident.evidence["waiting"], found.waited_ns
    if found.is_cycle:
        waited = f"have waited for each other for {seconds}"
        incident.summary = f"{context.who(culprits)} {waited}, in {cycle_calls(found)}"
    elif culprits:
        waiting = f"{rank_list(waiters)} {agree(waiters, 'has waited')} {seconds} in {call.name}"
        incident.summary = f"{context.who(culprits)} {_describe_culprit(incident, context)}; {waiting}"
        context.add_last_calls(incident)
    else:
        incident.summary = f"{call.name} has not finished for {seconds}, and no rank can be blamed"
    if call.operation == Operation.NEW_GROUP:
        incident.remedy = _NEW_GROUP
    context.add_counts(incident, call)
    context.add_divergence(incident, call)
    context.add_stacks(incident, found.waits)
    return incident


def wait_incident(found: Hang) -> Incident:
    """Returns an incident that says who waits where and for whom. The caller adds its summary."""
    call, culprits = found.wait.call, found.culprits
    waiters = sorted(rank for rank, wait in found.waits.items() if wait.call.is_part_of(call))
    incident = Incident("hang", culprits, "", f"{_SAME_ORDER}.", call.site)
    # Culprits that talk among themselves take turns at being the one who waits for nobody.
    incident.subject = (found.oldest.channel, found.oldest.event.sequence, bool(culprits))
    incident.evidence.update(collective=call.name, waiting=waiters, missing=list(found.wait.missing))
    places = {r: (w.call.name + at(w.call.site), tuple(w.missing)) for r, w in found.waits.items()}
    for (place, missing), ranks in ranks_by_value(places):
        whom = f", waiting for {rank_list(missing)}" if missing else ""
        incident.details.append(f"{rank_list(ranks)}: in {place}{whom}")
    if found.is_cycle:
        incident.evidence["cycle"] = {str(rank): list(found.waits[rank].missing) for rank in culprits}
        if call.is_message:
            incident.remedy = "Let one side receive first, or post both directions with batch_isend_irecv."
    elif not culprits and call.event.flags & REPLAY:
        incident.remedy = _INSIDE_GRAPH
    elif not culprits:
        incident.remedy = "Check the network, and any rank that does not report or has dropped events."
    return incident


def cycle_calls(found: Hang) -> str:
    return " and ".join(dict.fromkeys(found.waits[rank].call.operation_name for rank in found.culprits))


def _describe_culprit(incident: Incident, context: FailureContext) -> str:
    """Adds to the incident what the first culprit is doing, and returns that as a phrase."""
    state = context.states[incident.ranks[0]]
    source = state.source
    if source.rank in context.silent:
        incident.where = None if state.last is None else state.last.site
        incident.remedy = (
            f"It holds the GIL, is stopped, or its node is cut off. `py-spy dump --pid {source.pid}` "
            f"on {source.host} shows where."
        )
        return agree(incident.ranks, "is silent")
    where = state.samples[-1].stack.where if state.samples else None
    if state.is_stalled:
        incident.where, incident.remedy, incident.evidence["on_device"] = where, _LOOK_AT_DEVICE, True
        return f"{agree(incident.ranks, 'has not come')}, and the GPU's driver does not answer"
    if is_stuck_on_device(state):
        incident.cause, incident.remedy = "compute", _STUCK_DEVICE
        incident.evidence.update(on_device=True, queued_seconds=round(state.behind_ns / SECOND_NS, 3))
        stuck = f"{agree(incident.ranks, 'is stuck')} on the GPU"
        if state.behind_ns > MIN_WAIT_NS:
            return f"{stuck}, though the host queued the next call {state.behind_ns / SECOND_NS:.0f} s ago"
        return f"{stuck}, with the host{at(where)}" if where else stuck
    incident.cause, incident.remedy, incident.where = cause_of(state), _BUSY, where
    return agree(incident.ranks, _DOING[incident.cause]) + at(incident.where)


def mismatch(found: Mismatch, context: FailureContext) -> Incident:
    minority, values = found.minority, ranks_by_value(found.values)
    call = found.calls[values[0][1][0]]
    shown = ", but ".join(f"{value} on {rank_list(ranks)}" for value, ranks in values)
    against = " with the others" if len(minority) < len(found.values) else ""
    disagree = f"{context.who(minority)} {'disagrees' if len(minority) == 1 else 'disagree'}{against}"
    summary = f"{disagree} about the {found.field} of {call.name}: {shown}"
    remedy = f"{_SAME_ORDER}, with the same {found.field}."
    incident = Incident("mismatch", minority, summary, remedy, found.calls[minority[0]].site)
    incident.evidence.update(collective=call.name, field=found.field, sides=[])

    threads = {rank: own.thread for rank, own in found.calls.items() if own.thread}
    calls = {r: (value, found.calls[r].site, threads.get(r)) for r, value in found.values.items()}
    for (value, site, thread), ranks in ranks_by_value(calls):
        event = found.calls[ranks[0]].event
        incident.details.append(f"{rank_list(ranks)}: {value}{at(site)}, on thread {thread}")
        side = {"ranks": ranks, "value": value, "call_site": site, "thread": thread}
        incident.evidence["sides"].append({**side, "gc_counts": [event.gc0, event.gc1, event.gc2]})

    if found.field == "operation":
        incident.remedy = f"{_SAME_ORDER}. Look for a collective under `if`, or a loop of another length."
        context.add_counts(incident, call)
    elif call.operation == Operation.NEW_GROUP:
        incident.remedy = _NEW_GROUP
    if len(names := ranks_by_value(threads)) > 1:
        incident.summary += f"; it came from the threads {' and '.join(name for name, _ in names)}"
        incident.remedy = "Give each thread a group of its own: threads take turns differently on each rank."
    context.add_divergence(incident, call)
    return incident


def rank_lost(
    ranks: Sequence[int], rank_exit: RankExit, needed_by: IssuedCall | None, context: FailureContext
) -> Incident:
    summary = f"{context.who(ranks)} {agree(ranks, rank_exit.manner)}"
    remedy = "Look at this rank's own output; the others' errors only follow from it."
    incident = Incident("rank_lost", ranks, summary, remedy)
    incident.evidence.update(exception=rank_exit.error, exit_code=rank_exit.exit_code)
    if rank_exit.info is not None and rank_exit.info.where is not None:
        incident.where = rank_exit.info.where
        incident.details.append(f"raised at {incident.where}")
    if rank_exit.is_clean and needed_by is not None:
        incident.summary += f" while the others went on to {needed_by.name}"
        # Its exit code may be unknown, or come after this is logged.
        incident.remedy = (
            "Give all ranks the same number of batches, or train inside DDP's join() context. "
            "If it left because of an error, look at this rank's own output."
        )
    elif rank_exit.is_device_error:
        incident.evidence["on_device"] = True
        incident.remedy = f"Its GPU can run nothing more in this process. {_LOOK_AT_DEVICE} {_WHICH_KERNEL}"
    elif rank_exit.manner.endswith(("vanished", "SIGKILL")):
        incident.remedy = "Look for the out-of-memory killer in its node's dmesg, and at the scheduler's log."
    context.add_last_calls(incident)
    if needed_by is not None:
        context.add_counts(incident, needed_by)
        context.add_divergence(incident, needed_by)
    return incident
