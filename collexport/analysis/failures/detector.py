"""Combines hangs, mismatches and rank exits into one verdict on a job that has stopped moving."""

import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from collexport.analysis.failures import messages, rank_exits
from collexport.analysis.failures.evidence import FailureContext, FindingDraft
from collexport.analysis.failures.hangs import WaitGraph
from collexport.analysis.failures.mismatches import MismatchDetector
from collexport.analysis.failures.rank_exits import Ending, RankExit
from collexport.analysis.failures.rank_state import IssuedCall, RankState
from collexport.analysis.failures.standstills import Standstill, find_stuck_join
from collexport.analysis.failures.wait_limits import WaitLimits
from collexport.analysis.inputs import MismatchCandidate, Tick
from collexport.analysis.rank_names import agree, rank_list
from collexport.protocol.events import (
    CAPTURE_STAGE,
    SECOND_NS,
    Batch,
    Event,
    Group,
    JobInfo,
    RankIdentity,
    metadata_from,
    unpack_ranks,
)
from collexport.report import Finding, State


@dataclass(frozen=True)
class FailureVerdict:
    """`state` is None while the job runs and nothing here decides it."""

    findings: tuple[Finding, ...]
    state: State | None
    summary: str
    wants_stacks: bool
    doubt: str  # why the job cannot be called healthy, although there is no finding
    expected_wait: str  # why the job stands still on purpose


class FailureDetector:
    """Keeps each rank's state from its batches, and gives each failure an id that stays the same."""

    def __init__(self, job: JobInfo) -> None:
        self._states: dict[int, RankState] = {}
        self.sources: dict[int, RankIdentity] = {}  # of all ranks that have been heard, tracked or not
        self.exits: defaultdict[int, RankExit] = defaultdict(RankExit)
        self.unmonitored: set[int] = set()
        self._uncaptured: set[int] = set()  # the ranks that still report, but no calls
        self._job = job
        self._limits = WaitLimits(int(job.hang_after_seconds * SECOND_NS))
        self._mismatches = MismatchDetector(self._states, self.sources)
        self._hang: FindingDraft | None = None
        self._hang_ns = 0  # when it was last seen
        self._held_up: Collection[int] = ()  # the ranks that it holds up
        self._has_finished = False
        self._ending: Ending | None = None
        self._identities: dict[object, tuple[str, str]] = {}  # the id and start of each active finding
        self._numbers = itertools.count(1)

    def add(self, batch: Batch, offset_ns: int) -> None:
        rank = batch.source.rank
        if rank not in self._states:
            # An abridged batch has a GAP where events were dropped, which may have been long ago.
            self._states[rank] = RankState(
                batch.source, self._job.world_size, batch.dropped * batch.is_abridged
            )
        self.sources[rank] = batch.source
        state = self._states[rank]
        for call in state.add(batch, offset_ns):
            self._mismatches.add(call)
        is_compiling = any(sample.activity == "compiling" for sample in batch.samples)
        self._limits.excuse(batch.until_ns + offset_ns if is_compiling else state.expected_until_ns)
        while state.ended_waits:
            self._limits.add(state.ended_waits.popleft())
        if CAPTURE_STAGE in dict(batch.errors):
            self._uncaptured.add(rank)
        if batch.farewell is None:
            self.unmonitored.discard(rank)
        elif batch.farewell.outcome == "disabled":
            self.unmonitored.add(rank)
        else:
            self.exits[rank].take(batch.farewell._replace(time_ns=batch.farewell.time_ns + offset_ns))

    def compare(self, candidate: MismatchCandidate) -> None:
        group = Group(*candidate.group)
        members = unpack_ranks(group.ranks) or range(self._job.world_size)
        for ranks, fields, metadata_fields in candidate.calls:
            event, metadata = Event(*fields), metadata_fields and metadata_from(metadata_fields)
            for rank in ranks:
                call = IssuedCall(rank, event, group, members, metadata, event.time_ns, None)
                self._mismatches.add(call, is_polled=True)

    def release(self, rank: int) -> None:
        self._states.pop(rank, None)
        self._held_up = [other for other in self._held_up if other != rank]

    def add_exit(self, rank: int, gone_ns: int, exit_code: int | None, got_sigterm: bool | None) -> None:
        if rank in self._states and rank not in self.unmonitored:
            self.exits[rank].note_gone(gone_ns, exit_code, got_sigterm)

    def add_reconnect(self, rank: int) -> None:
        self.exits.pop(rank, None)
        self._ending = None

    def verdict(self, tick: Tick, window_ns: int) -> FailureVerdict:
        now_ns, running, unheard = tick.now_ns, self._running(tick.silent), {*tick.silent, *self.exits}
        for rank in tick.computing:
            self._states[rank].worked_ns = now_ns
        silent = unheard - running.keys()
        context = FailureContext(self._states, self.sources, self._mismatches, silent, tick.computing)
        graph = WaitGraph(self._states, unheard, self.unmonitored | self._uncaptured, self._limits, now_ns)
        standstill = Standstill(running, self.exits, self._limits, now_ns)

        is_failing = self._ending is not None or self._update_ending(graph, tick)
        if not is_failing:  # after that, all waits are its doing
            self._update_hang(graph, standstill, context, tick)
        drafts = [self._hang] if self._hang else []
        if self._ending and self._ending.lost:
            drafts.insert(0, messages.rank_lost(self._ending, context))
        is_stuck = self._hang is not None
        if mismatch := self._mismatches.mismatch(now_ns, no_more_to_come=self._ending is not None):
            drafts.append(messages.mismatch(mismatch, context))
            waits_in_it = any(self._mismatches.is_mismatched(wait.call) for wait in graph.waits.values())
            is_stuck = is_stuck or waits_in_it or graph.find() is not None

        state, summary = self._job_state(is_failing, is_stuck, standstill)
        expecting = graph.expecting_ranks()
        return FailureVerdict(
            findings=self._findings(drafts, context, tick, window_ns),
            state=state,
            summary=summary,
            wants_stacks=graph.wants_stacks or standstill.wants_stacks,
            doubt=self._doubt(now_ns - window_ns),
            expected_wait=f"the job waits, as expected by {rank_list(expecting)}" if expecting else "",
        )

    def _running(self, silent: Collection[int]) -> dict[int, RankState]:
        """Returns the ranks whose processes are heard to run, also after their farewell."""
        if self._has_finished:
            return {}
        ended = (r for r, own in self.exits.items() if own.gone_ns or not self._states[r].keeps_reporting)
        unheard = {*silent, *self.unmonitored, *ended}
        return {rank: state for rank, state in self._states.items() if rank not in unheard}

    def _update_ending(self, graph: WaitGraph, tick: Tick) -> bool:
        """Returns whether a rank has gone before its time. The ending waits for the others' exits."""
        needed = graph.calls_that_need(self.exits.keys())
        gone = {rank: own for rank, own in self.exits.items() if not own.is_clean or rank in needed}
        if gone and tick.exits_known and rank_exits.is_grace_over(gone.values(), tick.now_ns):
            size, left = self._job.world_size, len(self.exits) - len(gone)
            self._ending = rank_exits.find_ending(gone, self._states, needed, self._held_up, size, left)
            if tick.is_stopping:
                self._ending = Ending(self._ending.first, is_stopped=True, is_asked_for=True)
            elif self._mismatches.explains_stop:
                self._ending = self._ending._replace(lost=())
        return bool(gone)

    def _update_hang(
        self, graph: WaitGraph, standstill: Standstill, context: FailureContext, tick: Tick
    ) -> None:
        held_up = [self._states[rank] for rank in self._held_up]
        if self._mismatches.explains_stop:
            self._hang, self._held_up = None, ()
        elif self._hang and any(own.failed and own.failed.failed_ns > self._hang.since_ns for own in held_up):
            return  # a wait that has timed out is not over
        elif found := self._find_hang(graph, standstill, context, tick):
            draft, self._held_up = found
            if self._hang and self._hang.evidence.get("working") and not draft.evidence.get("working"):
                self._identities.pop((draft.kind, draft.subject), None)  # so that it is announced again
            self._hang, self._hang_ns = draft, tick.now_ns
        else:
            # Silence is no sign that a hang is over, unless a rank has been seen to move on.
            is_any_silent = not (set(tick.silent) - self.exits.keys()).isdisjoint(self._held_up)
            if is_any_silent and all(state.main_moved_ns <= self._hang_ns for state in held_up):
                self._hang = self._hang and messages.as_stale(self._hang)
            else:
                self._hang, self._held_up = None, ()

    def _find_hang(
        self, graph: WaitGraph, standstill: Standstill, context: FailureContext, tick: Tick
    ) -> tuple[FindingDraft, Collection[int]] | None:
        """Returns a hang of any shape, with the ranks that it holds up."""
        running, size, now_ns = standstill.running, self._job.world_size, tick.now_ns
        if hang := graph.find():
            return messages.hang(hang, context, now_ns), hang.waits
        if join := find_stuck_join(self.sources, running, self._job, now_ns):
            return messages.stuck_join(join, size, now_ns), running
        # A rank that is not heard may be working. One that is alone and makes no calls shows no progress.
        # Of those that it does not track, the hub would choose one that works.
        untracked = max(0, tick.reporting - len(running.keys() - self.exits)) * context.is_partial
        sees_all = len({*running, *self.exits}) + untracked == size and not self._uncaptured
        is_idle_loner = size == 1 and not any(state.last for state in running.values())
        if sees_all and not is_idle_loner and standstill.is_hang and not graph.waits:
            return messages.standstill(
                standstill, bool(self.exits - running.keys()), context, now_ns
            ), running
        return None

    def _job_state(
        self, is_failing: bool, is_stuck: bool, standstill: Standstill
    ) -> tuple[State | None, str]:
        if self._ending and self._ending.is_stopped:
            return "stopped", messages.stop(self._ending, self._job.world_size)
        if self._ending:
            return "failed", messages.failure(self.exits.values(), self._job.world_size)
        if self._hang and self._hang.evidence.get("working"):
            return "degraded", "the job waits for a rank that is still working"
        if is_stuck:
            return "hung", "the job hangs"
        if is_failing:
            return "unknown", "a rank has just gone"
        if self.exits and self.exits.keys() | self.unmonitored >= self.sources.keys():
            if (running := standstill.running) and not standstill.is_at_work:
                exiting = f"{rank_list(running)} {agree(running, 'has')} not exited yet"
                return "unknown", f"training has ended, and {exiting}"
            self._has_finished = True
            return "finished", messages.finish(self.exits, self._states)
        if any(state.is_connecting for state in self._states.values()):
            come = f"{len(self.sources)} of {self._job.world_size} ranks"
            return "starting", f"init_process_group has not returned; the hub has heard from {come}"
        return None, ""

    def _doubt(self, since_ns: int) -> str:
        """A fingerprint that is lost is no sign that the ranks agree."""
        lost = {rank: n for rank, state in self._states.items() if (n := state.count_undescribed(since_ns))}
        if not lost:
            return ""
        return f"{sum(lost.values()):,} of the calls of {rank_list(lost)} could not be checked for a mismatch"

    def _findings(
        self, drafts: list[FindingDraft], context: FailureContext, tick: Tick, window_ns: int
    ) -> tuple[Finding, ...]:
        before, self._identities = self._identities, {}
        findings = []
        for draft in drafts:
            key, began = (draft.kind, draft.subject), tick.date_of(draft.since_ns)
            self._identities[key] = before.get(key) or (f"{draft.kind}-{next(self._numbers)}", began)
            findings.append(context.finding(draft, *self._identities[key], window_ns))
        return tuple(findings)
