"""Finds a hang by following who waits for whom, up to the ranks that wait for nobody or to a cycle."""

import heapq
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from collexport.analysis.failures.rank_state import IssuedCall, RankState
from collexport.analysis.failures.wait_limits import WaitLimits
from collexport.analysis.thresholds import (
    BUSY_FACTOR,
    MAX_BATCH_AGE_NS,
    MIN_WAIT_NS,
    STACK_GRACE_NS,
    TIMED_OUT_SHARE,
)
from collexport.protocol.events import (
    COMPUTING_SHARE,
    DEVICE,
    MAIN_THREAD,
    OPEN_ENDED,
    REPLAY,
    SECOND_NS,
    Activity,
)
from collexport.protocol.hang_limit import within_timeout
from collexport.report import Cause


@dataclass(frozen=True)
class RankWait:
    """The call that a rank is blocked in, and the ranks that it waits for there."""

    call: IssuedCall
    since_ns: int
    missing: Sequence[int]  # only the ranks that are certain to be missing


@dataclass(frozen=True)
class Hang:
    wait: RankWait  # the wait that the finding shows
    waits: Mapping[int, RankWait]  # by rank, for all that are held up
    blamed: Sequence[int]
    is_cycle: bool
    waited_ns: int
    oldest: IssuedCall  # the call that has been held up longest
    is_working: bool  # all blamed ranks visibly work, so the wait may well end


@dataclass(frozen=True)
class _MemberStatus:
    """How far the ranks that a call needs have come. If they share this object, it includes the caller."""

    members: Sequence[int]
    absent: Sequence[int]
    stopped: Sequence[int]  # those that went silent inside the call
    doubtful: Sequence[int]  # those whose call may be hidden by a gap in their events
    latest: Sequence[tuple[int, int]]  # the time and rank of the last two calls on its channel
    is_complete: bool  # whether all members are monitored


class WaitGraph:
    """Who waits for whom at one moment. `silent` ranks are overdue, and `unmonitored` ones are ignored."""

    def __init__(
        self,
        states: Mapping[int, RankState],
        silent: Collection[int],
        unmonitored: Collection[int],
        limits: WaitLimits,
        now_ns: int,
    ) -> None:
        self._states = {rank: state for rank, state in states.items() if rank not in unmonitored}
        self._silent = silent
        self._limits = limits
        self._now_ns = now_ns
        self._member_statuses: dict[Hashable, _MemberStatus] = {}

    @cached_property
    def waits(self) -> dict[int, RankWait]:
        """This is costly in a large job, where most ranks' last batch is old enough to look like a wait."""
        waits = {rank: self._wait_of(state) for rank, state in self._states.items()}
        return {rank: wait for rank, wait in waits.items() if wait is not None}

    @cached_property
    def wants_stacks(self) -> bool:
        return any(
            (waited_ns := self._now_ns - (since_ns := state.still_since_ns(call))) > MIN_WAIT_NS
            and waited_ns > self._limit_ns(call, since_ns) - self._limits.recent_ns
            for state in self._states.values()
            for call in (*state.open.values(), *state.presumed_over.values())
        )

    def expecting_ranks(self) -> list[int]:
        """Returns the ranks whose `expect_wait` covers the wait of some rank."""
        if not any(state.expects_wait for state in self._states.values()):
            return []
        ranks = {rank for waiter, wait in self.waits.items() for rank in (waiter, *wait.missing)}
        return sorted(rank for rank in ranks if self._states[rank].expects_wait)

    def find(self) -> Hang | None:
        if not (self.wants_stacks or any(state.failed for state in self._states.values())):
            return None
        waits = self.waits.values()
        overdue = [w for w in waits if self._now_ns - w.since_ns >= self._limit_ns(w.call, w.since_ns)]
        held_up = self._with_transitive_waits({wait.call.rank: wait for wait in overdue})
        roots = {rank for wait in held_up.values() for rank in wait.missing} - held_up.keys()
        # A wait for a rank inside `expect_wait` is no hang, but others may hang at the same time.
        blamed = [rank for rank in sorted(roots) if any(self._is_overdue(wait, [rank]) for wait in overdue)]
        # A call with a root does not need all who are missing, so it may be waiting just for one of `roots`.
        cycle = _cycle({r: wait for r, wait in held_up.items() if not (roots and _has_root(wait.call))})
        is_overdue = any(self._is_overdue(wait, cycle) for wait in overdue)
        cycle = cycle if is_overdue else []
        blamed = cycle or blamed
        if not blamed and (roots or not is_overdue):
            return None
        # A receive from any source may be a server's, which waits for as long as it must.
        serving = all(wait.call.takes_any_source for wait in overdue)
        if not blamed and serving and len(self.waits) < len(self._states):
            return None
        nearest = [wait for wait in held_up.values() if set(wait.missing) & set(blamed)] or overdue
        if cycle:
            nearest = [held_up[rank] for rank in cycle]
        shown, oldest = (min(waits, key=lambda wait: wait.since_ns) for waits in (nearest, overdue))
        is_working = bool(blamed) and not cycle and all(self._is_working(r, oldest.since_ns) for r in blamed)
        waited_ns = self._now_ns - oldest.since_ns
        return Hang(shown, held_up, blamed, bool(cycle), waited_ns, oldest.call, is_working)

    def _is_working(self, rank: int, awaited_since_ns: int) -> bool:
        """Calls that it makes with other ranks in the meantime are work too."""
        state = self._states[rank]
        if rank in self._silent or state.is_stalled or is_stuck_on_device(state):
            return False
        called_ns = state.main_moved_ns if state.main_moved_ns > awaited_since_ns + MAX_BATCH_AGE_NS else 0
        return self._now_ns - max(state.worked_ns, called_ns) < self._limits.recent_ns

    def _wait_of(self, state: RankState) -> RankWait | None:
        """Returns what the rank is blocked in. An `isend` that is open while the rank goes on is no wait."""
        if state.last is None:
            return None
        if (failed := state.failed) and _timed_out(failed):
            return RankWait(failed, failed.start_ns, self._missing(failed))
        if state.source.rank in self._silent:
            return None
        calls = [*state.open.values(), *state.presumed_over.values()]
        if state.behind_ns > MIN_WAIT_NS:  # its host has run ahead, and what that waits for came later
            calls = [call for call in calls if call.event.flags & DEVICE]
        waited_for = [call for call in calls if call.waited_since_ns is not None]
        call = max(waited_for, key=self._urgency, default=None) or self._implicit_wait(state, calls)
        if call is None:
            return None
        threads = {sample.stack.thread for sample in state.samples}
        is_side_thread = call.thread and call.thread not in threads and not call.event.flags & DEVICE
        if is_side_thread and cause_of(state) == "compute":
            return None  # a thread that listens while the rank works
        since_ns, missing = state.still_since_ns(call), self._missing(call)
        if not missing and all(map(self._is_over_for_others, calls)):
            return None
        # If the last partner has only just come, the wait is over and has not been reported yet.
        latest = (time_ns for time_ns, rank in self._member_status(call).latest if rank != call.rank)
        completed_ns = 0 if missing else next(latest, 0)
        if self._now_ns - since_ns < MIN_WAIT_NS or self._now_ns - completed_ns < MAX_BATCH_AGE_NS:
            return None
        return RankWait(call, since_ns, missing)

    def _is_over_for_others(self, call: IssuedCall) -> bool:
        """If a partner is done, then a replay is past this call or the driver has not reported its end."""
        if not (call.event.flags & REPLAY or self._states[call.rank].is_stalled):
            return False
        others = [rank for rank in call.partners if rank in self._states]
        return any(self._states[rank].has_issued(call) and not self._is_in(rank, call) for rank in others)

    def _urgency(self, call: IssuedCall) -> tuple[bool, bool, int]:
        """Orders a rank's waits. A GPU waits for all coalesced messages, but only some may lack a partner."""
        is_lacking = bool(call.event.flags & DEVICE and self._missing(call))
        return is_lacking, call.thread == MAIN_THREAD, call.waited_since_ns or 0

    def _implicit_wait(self, state: RankState, calls: list[IssuedCall]) -> IssuedCall | None:
        """Returns the call that the rank waits for although it has recorded no wait.

        A GPU waits in each collective that it has reached. A first message blocks the host while it connects.
        """
        in_torch_wait = {sample.stack.in_torch_wait for sample in state.samples} == {True}
        for call in calls:
            on_device, may_be_over = bool(call.event.flags & DEVICE), call.event.flags & OPEN_ENDED
            if call.is_message:
                is_waiting = on_device and in_torch_wait and call is state.last
            else:
                is_waiting = on_device or in_torch_wait
            if is_waiting and not (may_be_over and not self._missing(call)):
                return call
        return None

    def _missing(self, call: IssuedCall) -> list[int]:
        if call.takes_any_source:
            partners = call.partners
            return [rank for rank in partners if rank in self._states] if len(partners) == 1 else []
        status = self._member_status(call)
        for ranks in (status.absent, status.stopped):
            if others := [rank for rank in ranks if rank != call.rank]:
                return others
        doubtful = [rank for rank in status.doubtful if rank != call.rank]
        # If all the others are in it, and the last one is visibly elsewhere, its gap leaves no doubt.
        beyond_doubt = len(doubtful) == 1 and status.is_complete
        return doubtful if beyond_doubt and not self._may_be_waiting(doubtful[0]) else []

    def _member_status(self, call: IssuedCall) -> _MemberStatus:
        """This is computed once for all ranks that wait in one collective, since there may be thousands."""
        key = (call.channel, call.event.sequence, call.group.unseen, *call.members[:1])
        has_own_partners = call.is_message or (call.metadata and call.metadata.ranks)
        is_shared = not has_own_partners and call.rank in call.members
        members = call.members if is_shared else call.partners
        if is_shared and (status := self._member_statuses.get(key)) and status.members == members:
            return status
        known = {rank: self._states[rank] for rank in members if rank in self._states}
        issued = {rank: state.has_issued(call) for rank, state in known.items()}
        status = _MemberStatus(
            members=members,
            absent=[rank for rank, has in issued.items() if has is False],
            stopped=[rank for rank in known if rank in self._silent and self._is_in(rank, call)],
            doubtful=[rank for rank, has in issued.items() if has is None],
            latest=heapq.nlargest(2, ((own.latest_ns(call.channel), rank) for rank, own in known.items())),
            is_complete=len(known) == len(members),
        )
        if is_shared:
            self._member_statuses[key] = status
        return status

    def _is_in(self, rank: int, call: IssuedCall) -> bool:
        return any(own.is_part_of(call) for own in self._states[rank].open.values())

    def _may_be_waiting(self, rank: int) -> bool:
        samples = self._states[rank].samples
        return not samples or samples[-1].stack.in_torch_wait

    def _with_transitive_waits(self, waits: dict[int, RankWait]) -> dict[int, RankWait]:
        """Adds the waits of all ranks that these wait for, directly or through others."""
        unvisited = list(waits.values())
        while unvisited:
            for rank in unvisited.pop().missing:
                if rank in self.waits and rank not in waits:
                    waits[rank] = self.waits[rank]
                    unvisited.append(waits[rank])
        return waits

    def _is_overdue(self, wait: RankWait, blamed: Sequence[int]) -> bool:
        """Returns whether the wait has lasted too long, given what the blamed ranks are doing."""
        behind = [self._states[rank] for rank in blamed]
        involved = [self._states[wait.call.rank], *behind]
        if any(state.expects_wait for state in involved):
            return False
        if wait.call.failed_ns is not None:
            return True
        waited_ns = self._now_ns - max(wait.since_ns, *(state.expected_until_ns for state in involved))
        # What follows a long checkpoint gets the usual time too.
        usual_ns = self._limits.hang_after_ns
        any_busy = any(is_busy(p) or self._now_ns - p.busy_until_ns < usual_ns for p in behind)
        limit_ns = self._limit_ns(wait.call, wait.since_ns, BUSY_FACTOR if any_busy else 1)
        lacks_stack = any(len(p.samples) < 2 and p.source.rank not in self._silent for p in behind)
        if lacks_stack:  # with a very short limit, sampling cannot have begun far enough ahead of it
            limit_ns = max(limit_ns + STACK_GRACE_NS, MIN_WAIT_NS + MAX_BATCH_AGE_NS)
        return waited_ns >= limit_ns

    def _limit_ns(self, call: IssuedCall, since_ns: int, factor: int = 1) -> int:
        limit_ns = max(factor * self._limits.hang_after_ns, self._limits.limit_ns(call.site, since_ns))
        return within_timeout(limit_ns, call.metadata and call.metadata.timeout_seconds)


def _activity_of(state: RankState) -> Activity | None:
    """Any recent sample counts, since a checkpoint of many files is not always inside `torch.save`."""
    return next((sample.stack.activity for sample in state.samples if sample.stack.activity), None)


def is_busy(state: RankState) -> bool:
    """Saving and compiling are slow, but they end. A data loader can wait for ever."""
    return _activity_of(state) in ("checkpoint", "compiling")


def is_stuck_on_device(state: RankState) -> bool:
    """A GPU is stuck if it has not reached a queued call, or has been busy while the host stood still."""
    stays = len({tuple(sample.stack.frames) for sample in state.samples}) == 1
    return state.behind_ns > MIN_WAIT_NS or (stays and state.busy_ns > MIN_WAIT_NS)


def cause_of(state: RankState) -> Cause:
    if activity := _activity_of(state):
        return activity
    if len(state.samples) < 2:
        return "unknown"
    first, last = state.samples[0], state.samples[-1]
    runs = last.stack.awake_ns - first.stack.awake_ns > COMPUTING_SHARE * (last.time_ns - first.time_ns)
    # A host that stands still while its GPU has work is waiting for the GPU.
    return "compute" if runs or state.worked_ns >= first.time_ns or state.busy_ns else "blocked"


def _has_root(call: IssuedCall) -> bool:
    return call.metadata is not None and call.metadata.root is not None


def _timed_out(call: IssuedCall) -> bool:
    timeout = call.metadata and call.metadata.timeout_seconds
    return bool(timeout and (call.failed_ns or 0) - call.start_ns >= TIMED_OUT_SHARE * timeout * SECOND_NS)


def _cycle(waits: Mapping[int, RankWait]) -> list[int]:
    """Returns the ranks that remain after repeatedly removing all that are not both waiting and awaited."""
    ranks = set(waits)
    while True:
        awaited = {other for rank in ranks for other in waits[rank].missing}
        left = {rank for rank in ranks & awaited if not ranks.isdisjoint(waits[rank].missing)}
        if left == ranks:
            return sorted(ranks)
        ranks = left
