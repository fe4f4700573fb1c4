"""Finds a hang by following who waits for whom, up to the ranks that wait for nobody or to a cycle."""

from collections.abc import Collection, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from collexport.analysis.failures.rank_state import SLOW_ACTIVITIES, IssuedCall, RankState
from collexport.analysis.failures.wait_limits import WaitLimits
from collexport.analysis.thresholds import BUSY_FACTOR, MAX_BATCH_AGE_NS, MIN_WAIT_NS
from collexport.protocol.events import COMPUTING_SHARE, DEVICE, MAIN_THREAD, OPEN_ENDED, REPLAY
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
    is_any_working: bool = False


@dataclass(frozen=True)
class _Progress:
    """How far the participants of a collective or a message have come."""

    missing: Sequence[int]
    is_over_for_some: bool
    latest_ns: int  # the time of the last call on its channel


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
        self._progresses: dict[Hashable, _Progress] = {}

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

    def calls_that_need(self, ranks: Set[int]) -> dict[int, IssuedCall]:
        """Returns, for each of these ranks, a call that has failed or still waits because of it."""
        if not ranks:
            return {}
        calls = [wait.call for wait in self.waits.values()]
        calls += [state.failed for state in self._states.values() if state.failed]
        return {rank: call for call in calls for rank in ranks & set(self._progress(call).missing)}

    def find(self) -> Hang | None:
        if not self.wants_stacks:
            return None
        overdue = [wait for wait in self.waits.values() if self._is_overdue(wait, blamed=())]
        held_up = self._with_transitive_waits({wait.call.rank: wait for wait in overdue})
        roots = {rank for wait in held_up.values() for rank in wait.missing} - held_up.keys()
        # A call with a root does not need all who are missing, so it may be waiting just for one of `roots`.
        cycle = _cycle({r: wait for r, wait in held_up.items() if not (roots and _has_root(wait.call))})
        # All suspects are named at once, so the verdict waits for the last one's stacks.
        lacks_stack = any(self._states[rank].lacks_stack(rank in self._silent) for rank in cycle or roots)
        # Each suspect has its own limit, so one may hang while another is inside `expect_wait`.
        is_cycle = bool(cycle) and any(self._is_overdue(wait, cycle, lacks_stack) for wait in overdue)
        if is_cycle:
            blamed, nearest = cycle, [held_up[rank] for rank in cycle]
        elif roots or cycle:
            blamed = [r for r in sorted(roots) if any(self._is_overdue(w, [r], lacks_stack) for w in overdue)]
            nearest = [wait for wait in held_up.values() if not set(blamed).isdisjoint(wait.missing)]
        else:
            # A receive from any source may be a server's, which waits for as long as other ranks work.
            do_all_wait = len(self.waits) == len(self._states)
            blamed, nearest = [], [wait for wait in overdue if do_all_wait or not wait.call.takes_any_source]
        if not nearest:
            return None
        shown, oldest = (min(waits, key=lambda wait: wait.since_ns) for waits in (nearest, overdue))
        are_working = [self._is_working(rank, oldest.since_ns) for rank in blamed]
        is_working = bool(blamed) and not is_cycle and all(are_working)
        held_up |= self._waits_behind({*held_up, *blamed})
        return Hang(
            shown,
            held_up,
            blamed,
            is_cycle,
            self._now_ns - oldest.since_ns,
            oldest.call,
            is_working,
            not is_cycle and any(are_working),
        )

    def _is_working(self, rank: int, awaited_since_ns: int) -> bool:
        """Calls that it makes with other ranks in the meantime are work too."""
        state = self._states[rank]
        if state.is_stalled or is_stuck_on_device(state):
            return False
        called_ns = state.main_moved_ns if state.main_moved_ns > awaited_since_ns + MAX_BATCH_AGE_NS else 0
        return self._now_ns - max(state.worked_ns, called_ns) < self._limits.recent_ns

    def _wait_of(self, state: RankState) -> RankWait | None:
        """Returns what the rank is blocked in. An `isend` that is open while the rank goes on is no wait."""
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
        is_side_thread = call.thread not in threads and not call.event.flags & DEVICE
        if is_side_thread and cause_of(state) == "compute":
            return None  # a thread that listens while the rank works
        if all(map(self._is_presumably_over, calls)):
            return None
        since_ns, progress = state.still_since_ns(call), self._progress(call)
        # If the last partner has only just come, the wait is over and has not been reported yet.
        is_just_over = not progress.missing and self._now_ns - progress.latest_ns < MAX_BATCH_AGE_NS
        if is_just_over or self._now_ns - since_ns < MIN_WAIT_NS:
            return None
        return RankWait(call, since_ns, progress.missing)

    def _is_presumably_over(self, call: IssuedCall) -> bool:
        """If a partner is done, then a replay is past this call or the driver has not reported its end."""
        may_lack_end = call.event.flags & REPLAY or self._states[call.rank].is_stalled
        return bool(may_lack_end) and self._progress(call).is_over_for_some

    def _urgency(self, call: IssuedCall) -> tuple[bool, bool, int]:
        """Orders a rank's waits. A GPU waits for all coalesced messages, but only some may lack a partner."""
        is_lacking = bool(call.event.flags & DEVICE and self._progress(call).missing)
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
            if is_waiting and (not may_be_over or self._progress(call).missing):
                return call
        return None

    def _progress(self, call: IssuedCall) -> _Progress:
        """This is computed once for all ranks that wait in one collective, since there may be thousands."""
        participants = call.participants
        key = (call.channel, call.event.sequence, call.group.unseen, *participants[:1])
        if key not in self._progresses:
            issued = {r: self._states[r].has_issued(call) for r in participants if r in self._states}
            inside = {rank for rank in issued if self._is_in(rank, call)}
            absent = [rank for rank, has in issued.items() if has is False]
            # If all the others are in it, and the last one is visibly elsewhere, its gap leaves no doubt.
            doubtful = [rank for rank in participants if issued.get(rank) is None]
            elsewhere = doubtful if len(doubtful) == 1 and self._is_seen_elsewhere(doubtful[0]) else []
            self._progresses[key] = _Progress(
                missing=absent or sorted(inside.intersection(self._silent)) or elsewhere,
                is_over_for_some=any(has and rank not in inside for rank, has in issued.items()),
                latest_ns=max((self._states[rank].latest_ns(call.channel) for rank in issued), default=0),
            )
        return self._progresses[key]

    def _is_in(self, rank: int, call: IssuedCall) -> bool:
        return any(own.is_part_of(call) for own in self._states[rank].open.values())

    def _is_seen_elsewhere(self, rank: int) -> bool:
        stack = self._states[rank].stack if rank in self._states else None
        return stack is not None and not stack.in_torch_wait

    def _with_transitive_waits(self, waits: dict[int, RankWait]) -> dict[int, RankWait]:
        """Adds the waits of all ranks that these wait for, directly or through others."""
        unvisited = list(waits.values())
        while unvisited:
            for rank in unvisited.pop().missing:
                if rank in self.waits and rank not in waits:
                    waits[rank] = self.waits[rank]
                    unvisited.append(waits[rank])
        return waits

    def _waits_behind(self, ranks: set[int]) -> dict[int, RankWait]:
        """Returns the waits for these ranks, direct or through others, even those that are not overdue."""
        found: dict[int, RankWait] = {}
        while ranks:
            others = ((rank, wait) for rank, wait in self.waits.items() if rank not in found)
            found |= (new := {rank: wait for rank, wait in others if not ranks.isdisjoint(wait.missing)})
            ranks = set(new)
        return found

    def _is_overdue(self, wait: RankWait, blamed: Sequence[int], lacks_stack: bool = False) -> bool:
        """Returns whether the wait has lasted too long, given what the blamed ranks are doing."""
        behind = [self._states[rank] for rank in blamed]
        involved = [self._states[wait.call.rank], *behind]
        if any(state.expects_wait for state in involved):
            return False
        waited_ns = self._now_ns - max(wait.since_ns, *(state.expected_until_ns for state in involved))
        any_busy = any(map(self._is_busy, behind))
        return waited_ns >= self._limit_ns(wait.call, wait.since_ns, any_busy, lacks_stack)

    def _is_busy(self, state: RankState) -> bool:
        """What follows a long checkpoint gets the usual time too."""
        was_just_busy = self._now_ns - state.busy_until_ns < self._limits.hang_after_ns
        return was_just_busy or state.activity in SLOW_ACTIVITIES

    def _limit_ns(
        self, call: IssuedCall, since_ns: int, any_busy: bool = False, lacks_stack: bool = False
    ) -> int:
        """The verdict comes before the call's timeout, whatever else it would wait for."""
        busy_ns = any_busy * BUSY_FACTOR * self._limits.hang_after_ns
        limit_ns = max(busy_ns, self._limits.limit_ns(call.site, since_ns)) + lacks_stack * MAX_BATCH_AGE_NS
        return within_timeout(limit_ns, call.metadata and call.metadata.timeout_seconds)


def is_stuck_on_device(state: RankState) -> bool:
    """A GPU is stuck if it has not reached a queued call, or has been busy while the host stood still."""
    stays = len({tuple(sample.stack.frames) for sample in state.samples}) == 1
    return state.behind_ns > MIN_WAIT_NS or (stays and state.busy_ns > MIN_WAIT_NS)


def cause_of(state: RankState) -> Cause:
    if state.activity:
        return state.activity
    if len(state.samples) < 2:
        return "unknown"
    first, last = state.samples[0], state.samples[-1]
    runs = last.stack.awake_ns - first.stack.awake_ns > COMPUTING_SHARE * (last.time_ns - first.time_ns)
    # A host that stands still while its GPU has work is waiting for the GPU.
    return "compute" if runs or state.worked_ns >= first.time_ns or state.busy_ns else "blocked"


def _has_root(call: IssuedCall) -> bool:
    return call.metadata is not None and call.metadata.root is not None


def _cycle(waits: Mapping[int, RankWait]) -> list[int]:
    """Returns the ranks that remain after repeatedly removing all that are not both waiting and awaited."""
    ranks = set(waits)
    while True:
        awaited = {other for rank in ranks for other in waits[rank].missing}
        left = {rank for rank in ranks & awaited if not ranks.isdisjoint(waits[rank].missing)}
        if left == ranks:
            return sorted(ranks)
        ranks = left
