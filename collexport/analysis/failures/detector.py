"""Combines hangs, mismatches and rank exits into one verdict on a job that has stopped moving."""

import itertools
import signal
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from collexport.analysis.failures import messages, rank_exits
from collexport.analysis.failures.evidence import FailureContext, FindingDraft
from collexport.analysis.failures.hangs import WaitGraph
from collexport.analysis.failures.mismatches import MismatchDetector
from collexport.analysis.failures.rank_exits import RankExit
from collexport.analysis.failures.rank_state import IssuedCall, RankState
from collexport.analysis.inputs import BatchSummary, MismatchCandidate
from collexport.analysis.rank_names import rank_list
from collexport.protocol.events import CAPTURE_STAGE, SECOND_NS, Batch, CallMetadata, Event, Group, JobInfo
from collexport.report import Finding, State

# A rank that exits this soon after a mismatch exits because of it.
AFTERMATH_NS = 10 * SECOND_NS


@dataclass(frozen=True)
class FailureVerdict:
    """`state` is None while the job runs and nothing here decides it."""

    findings: tuple[Finding, ...] = ()
    state: State | None = None
    summary: str = ""
    wants_stacks: bool = False


class FailureDetector:
    """Keeps each rank's state from its batches, and gives each failure an id that stays the same."""

    def __init__(self, job: JobInfo) -> None:
        self._states: dict[int, RankState] = {}
        self.exits: defaultdict[int, RankExit] = defaultdict(RankExit)
        self.unmonitored: set[int] = set()
        self._connecting: set[int] = set()  # the ranks that are still in `init_process_group`
        self._uncaptured: set[int] = set()  # those that still report, but no calls
        self._job = job
        self._knows_counts = True
        self._mismatches = MismatchDetector(self._states)
        self._mismatch: FindingDraft | None = None
        self._mismatch_ns = self._mismatch_votes = 0
        self._hang: FindingDraft | None = None
        self._held_up: Collection[int] = ()
        self._lost: tuple[Sequence[int], IssuedCall | None] | None = None  # ranks, and a call needing them
        self._loss: FindingDraft | None = None
        self._ending: State | None = None
        self._identities: dict[object, tuple[str, str]] = {}  # the id and start of each active finding
        self._numbers = itertools.count(1)

    def add(self, batch: Batch, offset_ns: int) -> None:
        rank = batch.source.rank
        if rank not in self._states:
            self._states[rank] = RankState(batch.source, self._job.world_size)
        for call in self._states[rank].add(batch, offset_ns):
            self._mismatches.add(call)
        self._knows_counts &= not isinstance(batch, BatchSummary)
        (self._connecting.add if batch.is_connecting else self._connecting.discard)(rank)
        if any(stage == CAPTURE_STAGE for stage, _ in batch.errors):
            self._uncaptured.add(rank)
        if batch.farewell is None:
            self.unmonitored.discard(rank)
        elif batch.farewell.outcome == "disabled":
            self.unmonitored.add(rank)
        elif (rank_exit := self.exits[rank]).info is None:
            rank_exit.info = batch.farewell._replace(time_ns=batch.farewell.time_ns + offset_ns)

    def compare(self, candidate: MismatchCandidate) -> None:
        group = Group(*candidate.group)
        members = group.ranks or range(self._job.world_size)
        for rank, fields, metadata_fields in candidate.calls:
            event, metadata = Event(*fields), metadata_fields and CallMetadata(*metadata_fields)
            self._mismatches.add(IssuedCall(rank, event, group, members, metadata, event.time_ns, None))

    def add_exit(self, rank: int, gone_ns: int, exit_code: int | None) -> None:
        if rank in self._states and rank not in self.unmonitored:
            rank_exit = self.exits[rank]
            rank_exit.gone_ns = gone_ns
            rank_exit.exit_code = None if rank_exit.info and rank_exit.info.is_final else exit_code
            if self._lost is not None and self._lost[0][0] == rank:  # the exit code may change the finding
                self._loss = None

    def add_reconnect(self, rank: int) -> None:
        if self.exits.pop(rank, None) and not self.exits:
            self._ending = self._lost = self._loss = None

    def verdict(
        self, now_ns: int, now: str, window_ns: int, silent: Collection[int], exits_known: bool
    ) -> FailureVerdict:
        silent = {*silent, *self.exits}
        hang_after_ns = int(self._job.hang_after_seconds * SECOND_NS)
        graph = WaitGraph(self._states, silent, self.unmonitored | self._uncaptured, hang_after_ns, now_ns)
        context = FailureContext(self._states, self._mismatches, silent, knows_counts=self._knows_counts)
        needed = self._needed(graph)
        exit_ns = rank_exits.first_unexpected_ns(self.exits, set(needed))
        grace_ns = rank_exits.grace_ns(self.exits)
        is_final = exit_ns is not None and exits_known and now_ns - exit_ns >= grace_ns

        # Ranks that come later may turn the vote.
        mismatch = self._mismatches.mismatch(now_ns, no_more_to_come=is_final)
        if mismatch is not None and len(mismatch.calls) > self._mismatch_votes:
            self._mismatch, self._mismatch_ns = messages.mismatch(mismatch, context), now_ns
            self._mismatch_votes = len(mismatch.calls)
        # A mismatch explains the hang or the abort that follows it.
        explained = self._mismatches.has_mismatch and (
            self._mismatch is None or not any(self._has_moved_on(own) for own in self._states.values())
        )
        if self._ending is None and (exit_ns is None or (is_final and self._hang is None)):
            hang = None if explained else graph.find()
            if hang is None or exit_ns is None or hang.wait.call.failed_ns is not None:
                self._hang = None if hang is None else messages.hang(hang, context)
                self._held_up = () if hang is None else hang.waits.keys()
        if is_final and self._ending is None:
            loss = rank_exits.find_lost_ranks(self.exits, self._states, set(needed), self._job.world_size)
            self._ending = "stopped" if loss.stopped else "failed"
            # While ranks connect, they exit because others are missing, which have never reached the hub.
            is_clear = loss.ranks and not explained and self._connecting.isdisjoint(loss.ranks)
            if is_clear and not self._is_victim_of_hang(loss):
                self._lost = loss.ranks, needed.get(loss.ranks[0])
        if self._lost is not None and self._loss is None:
            ranks, needed_by = self._lost
            self._loss = messages.rank_lost(ranks, self.exits[ranks[0]], needed_by, context)

        drafts = [draft for draft in (self._loss, self._hang, self._mismatch) if draft]
        findings = self._findings(drafts, context, now, window_ns)
        waits = graph.waits.values() if self._mismatch else ()
        stuck = self._hang is not None or any(self._mismatches.is_mismatched(wait.call) for wait in waits)
        stuck = stuck or (self._mismatch is not None and bool(graph.find()))
        state, summary = self._job_state(exit_ns is not None, stuck, graph)
        return FailureVerdict(findings, state, summary, graph.wants_stacks)

    def _job_state(self, is_failing: bool, stuck: bool, graph: WaitGraph) -> tuple[State | None, str]:
        if self._ending is not None:
            return self._ending, f"the job has {'been stopped' if self._ending == 'stopped' else 'failed'}"
        if stuck:
            return "hung", "the job hangs"
        if is_failing:
            return "unknown", "a rank has just gone"
        if self.exits and self.exits.keys() | self.unmonitored >= self._states.keys():
            return "finished", "the job has finished"
        if self._connecting:
            come = f"{len(self._states)} of {self._job.world_size} ranks"
            return "starting", f"init_process_group has not returned; the hub has heard from {come}"
        if expecting_ranks := graph.expecting_ranks():
            return "healthy", f"the job waits, as expected by {rank_list(expecting_ranks)}"
        return None, ""

    def _is_victim_of_hang(self, loss: rank_exits.ExitVerdict) -> bool:
        """A watchdog aborts the ranks that wait, and a person or the launcher ends the rest."""
        first = loss.ranks[0]
        may_have_timed_out = first in self._held_up and self.exits[first].signal != signal.SIGKILL
        return self._hang is not None and (may_have_timed_out or not loss.is_own)

    def _has_moved_on(self, state: RankState) -> bool:
        return state.last is not None and state.last.start_ns > self._mismatch_ns + AFTERMATH_NS

    def _needed(self, graph: WaitGraph) -> dict[int, IssuedCall]:
        """Returns, for each rank that has exited, a call that has failed or still waits because of it."""
        if not self.exits:
            return {}
        calls = [wait.call for wait in graph.waits.values()]
        calls += [state.failed for state in self._states.values() if state.failed is not None]
        return {
            rank: call
            for call in calls
            for rank in self.exits.keys() & call.partners
            if not (call.is_message and len(call.partners) > 1)
            and self._states[rank].has_issued(call) is False
        }

    def _findings(
        self, drafts: list[FindingDraft], context: FailureContext, now: str, window_ns: int
    ) -> tuple[Finding, ...]:
        before, self._identities = self._identities, {}
        findings = []
        for draft in drafts:
            key = (draft.kind, draft.subject)
            self._identities[key] = before.get(key) or (f"{draft.kind}-{next(self._numbers)}", now)
            id, since = self._identities[key]
            findings.append(context.finding(draft, id, since, window_ns))
        return tuple(findings)
