"""The verdict on a job that has stopped moving or lost a rank."""

import itertools
import signal
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from collexport.analysis.failures import messages, rank_exits
from collexport.analysis.failures.evidence import Incident, Scene
from collexport.analysis.failures.hangs import Hangs
from collexport.analysis.failures.mismatches import MismatchDetector
from collexport.analysis.failures.rank_exits import RankExit
from collexport.analysis.failures.rank_state import IssuedCall, RankState
from collexport.analysis.inputs import BatchSummary, MismatchCandidate
from collexport.analysis.rank_names import rank_list
from collexport.protocol.events import CAPTURE_STAGE, SECOND_NS, Batch, CallMetadata, Event, Group, JobInfo
from collexport.report import Finding, State

# A death this soon after a mismatch is its consequence.
AFTERMATH_NS = 10 * SECOND_NS


@dataclass(frozen=True)
class FailureVerdict:
    """`state` is None while the job runs and nothing here decides it."""

    findings: tuple[Finding, ...] = ()
    state: State | None = None
    summary: str = ""
    wants_stacks: bool = False


class FailureDetector:
    def __init__(self, job: JobInfo) -> None:
        self.positions: dict[int, RankState] = {}
        self.departures: defaultdict[int, RankExit] = defaultdict(RankExit)
        self.unmonitored: set[int] = set()
        self._connecting: set[int] = set()  # the ranks that are still in `init_process_group`
        self._uncaptured: set[int] = set()  # those that still report, but no calls
        self._job = job
        self._knows_counts = True
        self._fingerprints = MismatchDetector(self.positions)
        self._mismatch: Incident | None = None
        self._mismatch_ns = self._mismatch_votes = 0
        self._hang: Incident | None = None
        self._held_up: Collection[int] = ()
        self._lost: tuple[Sequence[int], IssuedCall | None] | None = (
            None  # the ranks, and a call that needs them
        )
        self._loss: Incident | None = None
        self._ending: State | None = None
        self._identities: dict[object, tuple[str, str]] = {}
        self._numbers = itertools.count(1)

    def add(self, batch: Batch, offset_ns: int) -> None:
        rank = batch.source.rank
        if rank not in self.positions:
            self.positions[rank] = RankState(batch.source, self._job.world_size)
        for call in self.positions[rank].add(batch, offset_ns):
            self._fingerprints.add(call)
        self._knows_counts &= not isinstance(batch, BatchSummary)
        (self._connecting.add if batch.is_connecting else self._connecting.discard)(rank)
        if any(stage == CAPTURE_STAGE for stage, _ in batch.errors):
            self._uncaptured.add(rank)
        if batch.farewell is None:
            self.unmonitored.discard(rank)
        elif batch.farewell.outcome == "disabled":
            self.unmonitored.add(rank)
        elif self.departures[rank].farewell is None:
            self.departures[rank].farewell = batch.farewell._replace(
                time_ns=batch.farewell.time_ns + offset_ns
            )

    def compare(self, dispute: MismatchCandidate) -> None:
        group = Group(*dispute.group)
        members = group.ranks or range(self._job.world_size)
        for rank, fields, described in dispute.calls:
            event, description = Event(*fields), described and CallMetadata(*described)
            self._fingerprints.add(IssuedCall(rank, event, group, members, description, event.time_ns, None))

    def note_exit(self, rank: int, gone_ns: int, exit_code: int | None) -> None:
        if rank in self.positions and rank not in self.unmonitored:
            departure = self.departures[rank]
            departure.gone_ns = gone_ns
            departure.exit_code = None if departure.farewell and departure.farewell.is_final else exit_code
            if self._lost is not None and self._lost[0][0] == rank:  # it took long to exit after its farewell
                self._loss = None

    def note_return(self, rank: int) -> None:
        if self.departures.pop(rank, None) and not self.departures:
            self._ending = self._lost = self._loss = None

    def verdict(
        self, now_ns: int, now: str, window_ns: int, silent: Collection[int], exits_known: bool
    ) -> FailureVerdict:
        """`exits_known` is False while a rank may have gone that has not been noted yet."""
        silent = {*silent, *self.departures}
        hang_after_ns = int(self._job.hang_after_seconds * SECOND_NS)
        hangs = Hangs(self.positions, silent, self.unmonitored | self._uncaptured, hang_after_ns, now_ns)
        scene = Scene(self.positions, self._fingerprints, silent, knows_counts=self._knows_counts)
        needed = self._needed(hangs)
        trouble_ns = rank_exits.first_trouble_ns(self.departures, set(needed))
        settle_ns = rank_exits.settle_ns(self.departures)
        settled = trouble_ns is not None and exits_known and now_ns - trouble_ns >= settle_ns

        # Ranks that come later may turn the vote.
        mismatch = self._fingerprints.mismatch(now_ns, no_more_to_come=settled)
        if mismatch is not None and len(mismatch.calls) > self._mismatch_votes:
            self._mismatch, self._mismatch_ns = messages.mismatch(mismatch, scene), now_ns
            self._mismatch_votes = len(mismatch.calls)
        # A mismatch explains the hang or the abort that follows it.
        explained = self._fingerprints.in_dispute and (
            self._mismatch is None or not any(self._has_moved_on(p) for p in self.positions.values())
        )
        if self._ending is None and (trouble_ns is None or (settled and self._hang is None)):
            hang = None if explained else hangs.find()
            if hang is None or trouble_ns is None or hang.wait.call.failed_ns is not None:
                self._hang = None if hang is None else messages.hang(hang, scene)
                self._held_up = () if hang is None else hang.waits.keys()
        if settled and self._ending is None:
            loss = rank_exits.judge(self.departures, self.positions, set(needed), self._job.world_size)
            self._ending = "stopped" if loss.stopped else "failed"
            # While ranks connect, they go for want of others that we have never heard.
            is_clear = loss.ranks and not explained and self._connecting.isdisjoint(loss.ranks)
            if is_clear and not self._is_victim_of_hang(loss):
                self._lost = loss.ranks, needed.get(loss.ranks[0])
        if self._lost is not None and self._loss is None:
            ranks, needed_by = self._lost
            self._loss = messages.loss(ranks, self.departures[ranks[0]], needed_by, scene)

        incidents = [
            incident for incident in (self._loss, self._hang, self._mismatch) if incident is not None
        ]
        findings = self._findings(incidents, scene, now, window_ns)
        waits = hangs.waits.values() if self._mismatch else ()
        in_dispute = any(self._fingerprints.is_disputed(wait.call) for wait in waits)
        stuck = self._hang is not None or (self._mismatch is not None and (in_dispute or bool(hangs.find())))
        state, summary = self._state(trouble_ns is not None, stuck, hangs)
        return FailureVerdict(findings, state, summary, hangs.wants_stacks)

    def _state(self, in_trouble: bool, stuck: bool, hangs: Hangs) -> tuple[State | None, str]:
        if self._ending is not None:
            return self._ending, f"the job has {'been stopped' if self._ending == 'stopped' else 'failed'}"
        if stuck:
            return "hung", "the job hangs"
        if in_trouble:
            return "unknown", "a rank has just gone"
        if self.departures and self.departures.keys() | self.unmonitored >= self.positions.keys():
            return "finished", "the job has finished"
        if self._connecting:
            come = f"{len(self.positions)} of {self._job.world_size} ranks"
            return "starting", f"init_process_group has not returned; the hub has heard from {come}"
        if excusing := hangs.excusing():
            return "healthy", f"the job waits, as expected by {rank_list(excusing)}"
        return None, ""

    def _is_victim_of_hang(self, loss: rank_exits.Loss) -> bool:
        """A watchdog aborts the ranks that wait, and a person or the launcher ends the rest."""
        first = loss.ranks[0]
        may_have_timed_out = first in self._held_up and self.departures[first].signal != signal.SIGKILL
        return self._hang is not None and (may_have_timed_out or not loss.is_own)

    def _has_moved_on(self, position: RankState) -> bool:
        return position.last is not None and position.last.start_ns > self._mismatch_ns + AFTERMATH_NS

    def _needed(self, hangs: Hangs) -> dict[int, IssuedCall]:
        """For each rank that has gone, a call that failed or still waits for want of it."""
        if not self.departures:
            return {}
        calls = [wait.call for wait in hangs.waits.values()]
        calls += [position.failed for position in self.positions.values() if position.failed is not None]
        return {
            rank: call
            for call in calls
            for rank in self.departures.keys() & call.partners
            if not (call.is_message and len(call.partners) > 1)
            and self.positions[rank].has_issued(call) is False
        }

    def _findings(
        self, incidents: list[Incident], scene: Scene, now: str, window_ns: int
    ) -> tuple[Finding, ...]:
        before, self._identities = self._identities, {}
        findings = []
        for incident in incidents:
            key = (incident.kind, incident.subject)
            id, since = self._identities[key] = before.get(key) or (
                f"{incident.kind}-{next(self._numbers)}",
                now,
            )
            findings.append(scene.finding(incident, id, since, window_ns))
        return tuple(findings)
