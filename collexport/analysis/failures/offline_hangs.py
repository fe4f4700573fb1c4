"""The verdict on ranks that are known to have stood still where they are, though not for how long."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from collexport.analysis.failures import messages
from collexport.analysis.failures.evidence import Incident, Scene, call_name, sides, site_of
from collexport.analysis.failures.hangs import Hang, Hangs
from collexport.analysis.failures.mismatches import MismatchDetector
from collexport.analysis.failures.rank_state import IssuedCall, RankState
from collexport.analysis.rank_names import agree, rank_list
from collexport.protocol.events import Batch, RankIdentity
from collexport.report import Finding

FOREVER_NS = 2**64


@dataclass(frozen=True)
class Standstill:
    findings: tuple[Finding, ...] = ()
    is_stuck: bool = False
    doubt: str = ""  # why the job cannot be called healthy, although there is no finding


def judge(batches: Iterable[Batch], suspects: Sequence[Collection[int]], now: str) -> Standstill:
    """One batch for each rank, in which a WAIT marks the call that it is blocked in.

    `suspects` are ranks of which we know nothing. Each set is tried only if those before leave no culprit.
    """
    positions: dict[int, RankState] = {}
    fingerprints, size = MismatchDetector(positions), 0
    for batch in batches:
        size = batch.job.world_size
        positions[batch.source.rank] = position = RankState(batch.source, size)
        for call in position.add(batch, 0):
            fingerprints.add(call)
    stalled = {rank: left for rank, own in positions.items() if (left := _left_behind_in(own, positions))}

    hang, unheard = None, set[int]()
    for ranks in suspects or [()]:
        unheard.update(ranks)
        positions.update({rank: RankState(RankIdentity(rank, "", "", "", 0, "", ""), size) for rank in ranks})
        hang = _find(positions, unheard)
        if hang is None or hang.culprits:
            break

    scene = Scene(positions, fingerprints, unheard, knows_counts=False)
    incidents = []
    if mismatch := fingerprints.mismatch(FOREVER_NS, no_more_to_come=True):
        incidents.append(messages.mismatch(mismatch, scene))
    is_explained = any(
        fingerprints.is_disputed(call) for own in positions.values() for call in own.open.values()
    )
    if hang is not None and not is_explained:
        incidents.insert(0, _describe(hang, stalled, scene))
    late = f"{rank_list(stalled)} {agree(stalled, 'has')} an unfinished call, but no rank waits for that"
    findings = tuple(scene.finding(incident, f"{incident.kind}-1", now, 1) for incident in incidents)
    return Standstill(findings, is_stuck=hang is not None, doubt=late if stalled else "")


def _find(positions: Mapping[int, RankState], unheard: set[int]) -> Hang | None:
    hangs = Hangs(positions, unheard, (), 0, FOREVER_NS)
    for rank, wait in hangs.waits.items():
        # A member that is known to be held up elsewhere explains this wait. The unheard may be in it too.
        if any(other in hangs.waits for other in wait.missing):
            hangs.waits[rank] = replace(wait, missing=[r for r in wait.missing if r not in unheard])
    if (hang := hangs.find()) is None or hang.is_cycle or not hang.culprits:
        return hang
    # With no times to tell which wait came first, show the one that lacks the most culprits.
    culprits = set(hang.culprits)
    shown = max(
        hang.waits.values(), key=lambda w: (len(culprits.intersection(w.missing)), not w.call.is_message)
    )
    return replace(hang, wait=shown)


def _left_behind_in(position: RankState, positions: Mapping[int, RankState]) -> IssuedCall | None:
    """The first collective that this rank has not finished, although another has."""
    for call in position.open.values():
        partners = () if call.is_message or call.waited_since_ns else call.partners
        for other in (positions[rank] for rank in partners if rank in positions):
            if other.has_issued(call) and not any(own.is_part_of(call) for own in other.open.values()):
                return call
    return None


def _describe(hang: Hang, stalled: Mapping[int, IssuedCall], scene: Scene) -> Incident:
    incident, culprits, call = messages.waits(hang), hang.culprits, hang.wait.call
    inside = incident.evidence["waiting"]
    if hang.is_cycle:
        incident.summary = f"{rank_list(culprits)} wait for each other, in {messages.cycle_calls(hang)}"
    elif culprits:
        fates = sides({rank: (rank in scene.silent, rank in stalled) for rank in culprits})
        blames = [_blame(ranks, *fate) for fate, ranks in fates]
        waiting = f"{rank_list(inside)} {agree(inside, 'waits')} in {call_name(call)}"
        incident.summary = "; ".join([*(blame for blame, _ in blames), waiting])
        incident.remedy = " ".join(remedy for _, remedy in blames)
        last = scene.positions[culprits[0]].last
        incident.where = None if last is None else site_of(last)
        scene.add_last_calls(incident)
    else:
        incident.summary = f"{call_name(call)} has not finished, and no rank can be blamed"
    scene.add_parting(incident, call)
    return incident


def _blame(ranks: Sequence[int], is_unheard: bool, is_stalled: bool) -> tuple[str, str]:
    who = rank_list(ranks)
    if is_unheard:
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
