"""Combines hangs, mismatches and rank exits into one verdict on a job that has stopped moving."""

import itertools
import signal
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from collexport.analysis.failures import messages, rank_exits
from collexport.analysis.failures.evidence import FailureContext, FindingDraft
from collexport.analysis.failures.hangs import WaitGraph
from collexport.analysis.failures.mismatches import MismatchDetector
from collexport.analysis.failures.rank_exits import RankExit
from collexport.analysis.failures.rank_state import IssuedCall, RankState
from collexport.analysis.failures.standstills import Standstill, find_stuck_join
from collexport.analysis.failures.wait_limits import WaitLimits
from collexport.analysis.inputs import MismatchCandidate
from collexport.analysis.rank_names import agree, rank_list
from collexport.analysis.thresholds import AFTERMATH_NS
from collexport.protocol.events import CAPTURE_STAGE, SECOND_NS, Batch, Event, Group, JobInfo, metadata_from
from collexport.report import Finding, State, moment_of, timestamp


@dataclass(frozen=True)
class FailureVerdict:
    """`state` is None while the job runs and nothing here decides it."""

    findings: tuple[Finding, ...] = ()
    state: State | None = None
    summary: str = ""
    wants_stacks: bool = False
    doubt: str = ""  # why the job cannot be called healthy, although there is no finding


class FailureDetector:
    """Keeps each rank's state from its batches, and gives each failure an id that stays the same."""

    def __init__(self, job: JobInfo) -> None:
        self._states: dict[int, RankState] = {}
        self.exits: defaultdict[int, RankExit] = defaultdict(RankExit)
        self.unmonitored: set[int] = set()
        self._uncaptured: set[int] = set()  # the ranks that still report, but no calls
        self._job = job
        self._limits = WaitLimits(int(job.hang_after_seconds * SECOND_NS))
        self._mismatches = MismatchDetector(self._states)
        self._mismatch: FindingDraft | None = None
        self._mismatch_ns = self._mismatch_votes = 0
        self._hang: FindingDraft | None = None
        self._hang_ns = 0  # when it was last seen
        self._held_up: Collection[int] = ()
        self._has_finished = False
        self._lost: tuple[Sequence[int], IssuedCall | None] | None = None  # ranks, and a call needing them
        self._loss: FindingDraft | None = None
        self._ending: State | None = None
        self._identities: dict[object, tuple[str, str]] = {}  # the id and start of each active finding
        self._numbers = itertools.count(1)

    def add(self, batch: Batch, offset_ns: int) -> None:
        rank = batch.source.rank
        if rank not in self._states:
            self._states[rank] = RankState(batch.source, self._job.world_size)
        state = self._states[rank]
        for call in state.add(batch, offset_ns):
            self._mismatches.add(call)
        is_compiling = any(sample.activity == "compiling" for sample in batch.samples)
        self._limits.excuse(batch.until_ns + offset_ns if is_compiling else state.expected_until_ns)
        while state.ended_waits:
            self._limits.add(state.ended_waits.popleft())
        if any(stage == CAPTURE_STAGE for stage, _ in batch.errors):
            self._uncaptured.add(rank)
        if batch.farewell is None:
            self.unmonitored.discard(rank)
        elif batch.farewell.outcome == "disabled":
            self.unmonitored.add(rank)
        else:
            self.exits[rank].take(batch.farewell._replace(time_ns=batch.farewell.time_ns + offset_ns))

    def compare(self, candidate: MismatchCandidate) -> None:
        group = Group(*candidate.group)
        members = group.ranks or range(self._job.world_size)
        for rank, fields, metadata_fields in candidate.calls:
            event, metadata = Event(*fields), metadata_fields and metadata_from(metadata_fields)
            self._mismatches.add(IssuedCall(rank, event, group, members, metadata, event.time_ns, None))

    def add_exit(self, rank: int, gone_ns: int, exit_code: int | None, got_sigterm: bool | None) -> None:
        if rank in self._states and rank not in self.unmonitored:
            rank_exit = self.exits[rank]
            rank_exit.gone_ns = gone_ns
            if not (rank_exit.info and rank_exit.info.is_final):
                rank_exit.exit_code, rank_exit.got_sigterm = exit_code, got_sigterm
            if self._lost is not None and self._lost[0][0] == rank:  # the exit code may change the finding
                self._loss = None

    def add_reconnect(self, rank: int) -> None:
        if self.exits.pop(rank, None) and not self.exits:
            self._ending = self._lost = self._loss = None

    def verdict(
        self, now_ns: int, now: str, window_ns: int, silent: Collection[int], exits_known: bool
    ) -> FailureVerdict:
        running = self._running(silent)
        left_ns = max((rank_exit.time_ns for rank_exit in self.exits.values()), default=0)
        standstill = Standstill(running, left_ns, self._limits, now_ns)
        context = FailureContext(self._states, self._mismatches, {*silent, *self.exits} - running.keys())
        ignored = self.unmonitored | self._uncaptured
        graph = WaitGraph(self._states, {*silent, *self.exits}, ignored, self._limits, now_ns)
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
            if explained:
                self._hang = None
            else:
                self._update_hang(graph, standstill, context, now_ns, is_failing=exit_ns is not None)
        if is_final and self._ending is None:
            loss = rank_exits.find_lost_ranks(self.exits, self._states, set(needed), self._job.world_size)
            self._ending = "stopped" if loss.stopped else "failed"
            # While ranks connect, they exit because others are missing, which have never reached the hub.
            has_met = not any(self._states[rank].is_connecting for rank in loss.ranks)
            is_clear = loss.ranks and has_met and not explained
            if is_clear and not self._is_victim_of_hang(loss):
                self._lost = loss.ranks, needed.get(loss.ranks[0])
        if self._lost is not None and self._loss is None:
            ranks, needed_by = self._lost
            self._loss = messages.rank_lost(ranks, self.exits[ranks[0]], needed_by, context)

        drafts = [draft for draft in (self._loss, self._hang, self._mismatch) if draft]
        findings = self._findings(drafts, context, now, now_ns, window_ns)
        waits = graph.waits.values() if self._mismatch else ()
        stuck = self._hang is not None or any(self._mismatches.is_mismatched(wait.call) for wait in waits)
        stuck = stuck or (self._mismatch is not None and bool(graph.find()))
        state, summary = self._job_state(exit_ns is not None, stuck, graph, standstill)
        wants_stacks = graph.wants_stacks or standstill.wants_stacks
        return FailureVerdict(findings, state, summary, wants_stacks, self._doubt(now_ns - window_ns))

    def _running(self, silent: Collection[int]) -> dict[int, RankState]:
        """Returns the ranks whose processes are heard to run, also after their farewell."""
        if self._has_finished:
            return {}
        ended = (r for r, own in self.exits.items() if own.gone_ns or not self._states[r].keeps_reporting)
        unheard = {*silent, *self.unmonitored, *ended}
        return {rank: state for rank, state in self._states.items() if rank not in unheard}

    def _update_hang(
        self, graph: WaitGraph, standstill: Standstill, context: FailureContext, now_ns: int, is_failing: bool
    ) -> None:
        """Once a rank has failed, the others' waits are its doing, unless one has timed out."""
        size, draft, held_up = self._job.world_size, None, list(standstill.running)
        if hang := graph.find():
            if is_failing and hang.wait.call.failed_ns is None:
                return
            draft, held_up = messages.hang(hang, context, now_ns), list(hang.waits)
        elif is_failing:
            return
        elif join := find_stuck_join(self._states, {*context.silent, *self.unmonitored}, self._job, now_ns):
            draft = messages.stuck_join(join, size, now_ns)
        elif standstill.is_hang and self._sees_all(standstill.running) and not graph.waits:
            draft = messages.standstill(standstill, len(held_up) < size, context, now_ns)
        if draft is not None:
            if self._hang and self._hang.evidence.get("working") and not draft.evidence.get("working"):
                self._identities.pop((draft.kind, draft.subject), None)  # so that it is announced again
            self._hang, self._held_up, self._hang_ns = draft, held_up, now_ns
        elif self._hang is None or not self._may_still_hang(context.silent):
            self._hang = None
        elif not self._hang.evidence.get("stale"):
            summary = f"{self._hang.summary} (stale: the ranks have fallen silent since)"
            self._hang = replace(self._hang, summary=summary, evidence=self._hang.evidence | {"stale": True})

    def _sees_all(self, running: Collection[int]) -> bool:
        """A rank that is not heard may be working. One that is alone and makes no calls shows no progress."""
        is_idle_loner = self._job.world_size == 1 and self._states[0].last is None
        is_whole = len({*running, *self.exits}) == self._job.world_size
        return is_whole and not (is_idle_loner or self._uncaptured)

    def _may_still_hang(self, silent: Collection[int]) -> bool:
        """Silence is no sign that a hang is over."""
        held_up = [rank for rank in self._held_up if rank not in self.exits and rank not in self.unmonitored]
        has_moved = any(self._states[rank].main_moved_ns > self._hang_ns for rank in held_up)
        return not has_moved and any(rank in silent for rank in held_up)

    def _job_state(
        self, is_failing: bool, stuck: bool, graph: WaitGraph, standstill: Standstill
    ) -> tuple[State | None, str]:
        if self._ending is not None:
            return self._ending, self._describe_ending()
        if self._hang is not None and self._hang.evidence.get("working"):
            return "degraded", "the job waits for a rank that is still working"
        if stuck:
            return "hung", "the job hangs"
        if is_failing:
            return "unknown", "a rank has just gone"
        if self.exits and self.exits.keys() | self.unmonitored >= self._states.keys():
            if (running := standstill.running) and not standstill.is_at_work:
                exiting = f"{rank_list(running)} {agree(running, 'has')} not exited yet"
                return "unknown", f"training has ended, and {exiting}"
            self._has_finished = True
            return "finished", "the job has finished"
        if any(state.is_connecting for state in self._states.values()):
            come = f"{len(self._states)} of {self._job.world_size} ranks"
            return "starting", f"init_process_group has not returned; the hub has heard from {come}"
        if expecting_ranks := graph.expecting_ranks():
            return "healthy", f"the job waits, as expected by {rank_list(expecting_ranks)}"
        return None, ""

    def _describe_ending(self) -> str:
        if self._ending == "stopped":
            return "the job has been stopped"
        if 2 * sum(rank_exit.is_killed for rank_exit in self.exits.values()) > self._job.world_size:
            return "the job has failed: its ranks were killed, as happens when a container runs out of memory"
        return "the job has failed"

    def _doubt(self, since_ns: int) -> str:
        """A fingerprint that is lost is no sign that the ranks agree."""
        lost = {}
        for rank, state in self._states.items():
            while state.undescribed and next(iter(state.undescribed.values())).start_ns < since_ns:
                state.undescribed.popitem(last=False)
            if state.undescribed:
                lost[rank] = len(state.undescribed)
        if not lost:
            return ""
        return f"{sum(lost.values()):,} of the calls of {rank_list(lost)} could not be checked for a mismatch"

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
        self, drafts: list[FindingDraft], context: FailureContext, now: str, now_ns: int, window_ns: int
    ) -> tuple[Finding, ...]:
        before, self._identities = self._identities, {}
        findings = []
        for draft in drafts:
            key = (draft.kind, draft.subject)
            age = timedelta(seconds=round((now_ns - (draft.since_ns or now_ns)) / SECOND_NS))
            began = timestamp(moment_of(now) - age)
            self._identities[key] = before.get(key) or (f"{draft.kind}-{next(self._numbers)}", began)
            id, since = self._identities[key]
            findings.append(context.finding(draft, id, since, window_ns))
        return tuple(findings)
