"""Puts hangs, mismatches and deaths into words."""

from collections.abc import Sequence

from collexport.analysis.failures.evidence import (
    Incident,
    Scene,
    at,
    call_name,
    operation_name,
    sides,
    site_of,
)
from collexport.analysis.failures.hangs import SETTLED_NS, Hang, cause_of, is_stuck_on_device
from collexport.analysis.failures.mismatches import Mismatch
from collexport.analysis.failures.rank_exits import RankExit
from collexport.analysis.failures.rank_state import IssuedCall
from collexport.analysis.rank_names import agree, rank_list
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


def hang(found: Hang, scene: Scene) -> Incident:
    call, culprits, seconds = found.wait.call, found.culprits, f"{found.waited_ns / SECOND_NS:.0f} s"
    incident = waits(found)
    inside, incident.lost_ns = incident.evidence["waiting"], found.waited_ns
    if found.is_cycle:
        waited = f"have waited for each other for {seconds}"
        incident.summary = f"{scene.who(culprits)} {waited}, in {cycle_calls(found)}"
    elif culprits:
        waiting = f"{rank_list(inside)} {agree(inside, 'has waited')} {seconds} in {call_name(call)}"
        incident.summary = f"{scene.who(culprits)} {_blame(incident, scene)}; {waiting}"
        scene.add_last_calls(incident)
    else:
        incident.summary = f"{call_name(call)} has not finished for {seconds}, and no rank can be blamed"
    if call.operation == Operation.NEW_GROUP:
        incident.remedy = _NEW_GROUP
    scene.add_counts(incident, call)
    scene.add_parting(incident, call)
    scene.add_stacks(incident, found.waits)
    return incident


def waits(found: Hang) -> Incident:
    """Who waits where and for whom, with no summary yet."""
    call, culprits = found.wait.call, found.culprits
    inside = sorted(rank for rank, wait in found.waits.items() if wait.call.is_part_of(call))
    incident = Incident("hang", culprits, "", f"{_SAME_ORDER}.", site_of(call))
    # Culprits that talk among themselves take turns at being the one who waits for nobody.
    incident.subject = (found.oldest.channel, found.oldest.event.sequence, bool(culprits))
    incident.evidence.update(collective=call_name(call), waiting=inside, missing=list(found.wait.missing))
    places = {r: (call_name(w.call) + at(site_of(w.call)), tuple(w.missing)) for r, w in found.waits.items()}
    for (place, missing), ranks in sides(places):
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
    return " and ".join(dict.fromkeys(operation_name(found.waits[rank].call) for rank in found.culprits))


def _blame(incident: Incident, scene: Scene) -> str:
    """Fill in what the first culprit is doing, and return that in words."""
    position = scene.positions[incident.ranks[0]]
    source = position.source
    if source.rank in scene.silent:
        incident.where = None if position.last is None else site_of(position.last)
        incident.remedy = (
            f"It holds the GIL, is stopped, or its node is cut off. `py-spy dump --pid {source.pid}` "
            f"on {source.host} shows where."
        )
        return agree(incident.ranks, "is silent")
    where = position.samples[-1].stack.where if position.samples else None
    if position.is_stalled:
        incident.where, incident.remedy, incident.evidence["on_device"] = where, _LOOK_AT_DEVICE, True
        return f"{agree(incident.ranks, 'has not come')}, and the GPU's driver does not answer"
    if is_stuck_on_device(position):
        incident.cause, incident.remedy = "compute", _STUCK_DEVICE
        incident.evidence.update(on_device=True, queued_seconds=round(position.behind_ns / SECOND_NS, 3))
        stuck = f"{agree(incident.ranks, 'is stuck')} on the GPU"
        if position.behind_ns > SETTLED_NS:
            return f"{stuck}, though the host queued the next call {position.behind_ns / SECOND_NS:.0f} s ago"
        return f"{stuck}, with the host{at(where)}" if where else stuck
    incident.cause, incident.remedy, incident.where = cause_of(position), _BUSY, where
    return agree(incident.ranks, _DOING[incident.cause]) + at(incident.where)


def mismatch(found: Mismatch, scene: Scene) -> Incident:
    minority, values = found.minority, sides(found.values)
    call = found.calls[values[0][1][0]]
    shown = ", but ".join(f"{value} on {rank_list(ranks)}" for value, ranks in values)
    against = " with the others" if len(minority) < len(found.values) else ""
    disagree = f"{scene.who(minority)} {'disagrees' if len(minority) == 1 else 'disagree'}{against}"
    summary = f"{disagree} about the {found.field} of {call_name(call)}: {shown}"
    remedy = f"{_SAME_ORDER}, with the same {found.field}."
    incident = Incident("mismatch", minority, summary, remedy, site_of(found.calls[minority[0]]))
    incident.evidence.update(collective=call_name(call), field=found.field, sides=[])

    threads = {rank: own.thread for rank, own in found.calls.items() if own.thread}
    calls = {r: (value, site_of(found.calls[r]), threads.get(r)) for r, value in found.values.items()}
    for (value, site, thread), ranks in sides(calls):
        event = found.calls[ranks[0]].event
        incident.details.append(f"{rank_list(ranks)}: {value}{at(site)}, on thread {thread}")
        side = {"ranks": ranks, "value": value, "call_site": site, "thread": thread}
        incident.evidence["sides"].append({**side, "gc_counts": [event.gc0, event.gc1, event.gc2]})

    if found.field == "operation":
        incident.remedy = f"{_SAME_ORDER}. Look for a collective under `if`, or a loop of another length."
        scene.add_counts(incident, call)
    elif call.operation == Operation.NEW_GROUP:
        incident.remedy = _NEW_GROUP
    if len(names := sides(threads)) > 1:
        incident.summary += f"; it came from the threads {' and '.join(name for name, _ in names)}"
        incident.remedy = "Give each thread a group of its own: threads take turns differently on each rank."
    scene.add_parting(incident, call)
    return incident


def loss(ranks: Sequence[int], departure: RankExit, needed_by: IssuedCall | None, scene: Scene) -> Incident:
    summary = f"{scene.who(ranks)} {agree(ranks, departure.manner)}"
    remedy = "Look at this rank's own output; the others' errors only follow from it."
    incident = Incident("rank_lost", ranks, summary, remedy)
    incident.evidence.update(exception=departure.error, exit_code=departure.exit_code)
    if departure.farewell is not None and departure.farewell.where is not None:
        incident.where = departure.farewell.where
        incident.details.append(f"raised at {incident.where}")
    if departure.is_clean and needed_by is not None:
        incident.summary += f" while the others went on to {call_name(needed_by)}"
        # Its exit code may be unknown, or come after this is logged.
        incident.remedy = (
            "Give all ranks the same number of batches, or train inside DDP's join() context. "
            "If it left because of an error, look at this rank's own output."
        )
    elif departure.is_device_error:
        incident.evidence["on_device"] = True
        incident.remedy = f"Its GPU can run nothing more in this process. {_LOOK_AT_DEVICE} {_WHICH_KERNEL}"
    elif departure.manner.endswith(("vanished", "SIGKILL")):
        incident.remedy = "Look for the out-of-memory killer in its node's dmesg, and at the scheduler's log."
    scene.add_last_calls(incident)
    if needed_by is not None:
        scene.add_counts(incident, needed_by)
        scene.add_parting(incident, needed_by)
    return incident
