"""Follows who waits for whom, to the ranks that wait for nobody or to a cycle."""

import heapq
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from collexport.analysis.failures.rank_state import IssuedCall, RankState
from collexport.protocol.events import DEVICE, MAIN_THREAD, OPEN_ENDED, REPLAY, SECOND_NS, Activity
from collexport.report import Cause

# The verdict must come this long before the group's own timeout, or at half of a short one.
TIMEOUT_MARGIN_NS = 5 * SECOND_NS
# A rank that is saving a checkpoint or compiling gets this many times as long.
BUSY_FACTOR = 10
# Stacks are asked for this long before a wait counts as a hang, and waited for this long after.
SAMPLING_NS = 3 * SECOND_NS
STACK_GRACE_NS = 3 * SECOND_NS // 2
# A rank in a shorter wait than this is still moving.
SETTLED_NS = SECOND_NS
# What we know of a rank that is not silent is at most this old.
NEWS_NS = 3 * SECOND_NS
# A call that failed after this share of its time limit timed out, and its rank was waiting until then.
TIMED_OUT_SHARE = 0.9
# A thread that was awake for this share of the time between its samples is working.
WORKING_SHARE = 0.2


@dataclass(frozen=True)
class Wait:
    call: IssuedCall
    since_ns: int
    missing: Sequence[int]  # only those of which we are sure


@dataclass(frozen=True)
class Hang:
    wait: Wait  # the one to show
    waits: Mapping[int, Wait]  # of all ranks that are held up
    culprits: Sequence[int]
    is_cycle: bool
    waited_ns: int
    oldest: IssuedCall  # the call that has been held up longest


@dataclass(frozen=True)
class _RollCall:
    """Of the ranks that a call needs. Where they share it, the caller is among them."""

    members: Sequence[int]
    absent: Sequence[int]
    stopped: Sequence[int]  # in the middle of it
    doubtful: Sequence[int]
    latest: Sequence[tuple[int, int]]  # the time and rank of the last two calls on its channel
    is_complete: bool  # whether we hear them all


class Hangs:
    """The ranks at one moment. `silent` ones are not heard from; `unmonitored` ones have said why."""

    def __init__(
        self,
        positions: Mapping[int, RankState],
        silent: Collection[int],
        unmonitored: Collection[int],
        hang_after_ns: int,
        now_ns: int,
    ) -> None:
        self._positions = {rank: position for rank, position in positions.items() if rank not in unmonitored}
        self._silent = silent
        self._hang_after_ns = hang_after_ns
        self._now_ns = now_ns
        self._roll_calls: dict[Hashable, _RollCall] = {}

    @cached_property
    def waits(self) -> dict[int, Wait]:
        """Costly in a large job, where the news of most ranks is old enough to look like a wait."""
        waits = {rank: self._wait_of(position) for rank, position in self._positions.items()}
        return {rank: wait for rank, wait in waits.items() if wait is not None}

    @cached_property
    def wants_stacks(self) -> bool:
        return any(
            self._now_ns - position.still_since_ns(call) > max(SETTLED_NS, self._limit_ns(call) - SAMPLING_NS)
            for position in self._positions.values()
            for call in (*position.open.values(), *position.presumed_over.values())
        )

    def excusing(self) -> list[int]:
        """The ranks whose `expect_wait` covers somebody's wait."""
        if not any(position.expects_wait for position in self._positions.values()):
            return []
        ranks = {rank for waiter, wait in self.waits.items() for rank in (waiter, *wait.missing)}
        return sorted(rank for rank in ranks if self._positions[rank].expects_wait)

    def find(self) -> Hang | None:
        if not (self.wants_stacks or any(position.failed for position in self._positions.values())):
            return None
        overdue = [w for w in self.waits.values() if self._now_ns - w.since_ns >= self._limit_ns(w.call)]
        held_up = self._reach({wait.call.rank: wait for wait in overdue})
        roots = {rank for wait in held_up.values() for rank in wait.missing} - held_up.keys()
        # A wait for a rank that has an excuse is no hang, but others may hang at the same time.
        culprits = [rank for rank in sorted(roots) if any(self._is_overdue(wait, [rank]) for wait in overdue)]
        # A call with a root does not need all who are missing, so it may be waiting just for one of `roots`.
        cycle = _cycle({r: wait for r, wait in held_up.items() if not (roots and _has_root(wait.call))})
        is_overdue = any(self._is_overdue(wait, cycle) for wait in overdue)
        cycle = cycle if is_overdue else []
        culprits = cycle or culprits
        if not culprits and (roots or not is_overdue):
            return None
        # A receive from any source may be a server's, which waits for as long as it must.
        serving = all(wait.call.takes_any_source for wait in overdue)
        if not culprits and serving and len(self.waits) < len(self._positions):
            return None
        nearest = [wait for wait in held_up.values() if set(wait.missing) & set(culprits)] or overdue
        if cycle:
            nearest = [held_up[rank] for rank in cycle]
        shown, oldest = (min(waits, key=lambda wait: wait.since_ns) for waits in (nearest, overdue))
        return Hang(shown, held_up, culprits, bool(cycle), self._now_ns - oldest.since_ns, oldest.call)

    def _wait_of(self, position: RankState) -> Wait | None:
        """What the rank is blocked in. An `isend` that is open while the rank goes on is no wait."""
        if position.last is None:
            return None
        if (failed := position.failed) and _timed_out(failed):
            return Wait(failed, failed.start_ns, self._missing(failed))
        if position.source.rank in self._silent:
            return None
        calls = [*position.open.values(), *position.presumed_over.values()]
        if position.behind_ns > SETTLED_NS:  # its host has run ahead, and what that waits for came later
            calls = [call for call in calls if call.event.flags & DEVICE]
        waited_for = [call for call in calls if call.waited_since_ns is not None]
        call = max(waited_for, key=self._urgency, default=None) or self._waited_for_unseen(position, calls)
        if call is None:
            return None
        threads = {sample.stack.thread for sample in position.samples}
        is_aside = call.thread and call.thread not in threads and not call.event.flags & DEVICE
        if is_aside and cause_of(position) == "compute":
            return None  # a thread that listens while the rank works
        since_ns, missing = position.still_since_ns(call), self._missing(call)
        if not missing and all(map(self._is_over_for_others, calls)):
            return None
        # If the last partner has only just come, the wait is over and we have not heard so yet.
        latest = (time_ns for time_ns, rank in self._roll_call(call).latest if rank != call.rank)
        whole_ns = 0 if missing else next(latest, 0)
        if self._now_ns - since_ns < SETTLED_NS or self._now_ns - whole_ns < NEWS_NS:
            return None
        return Wait(call, since_ns, missing)

    def _is_over_for_others(self, call: IssuedCall) -> bool:
        """Then a replay is past its calls, or a driver has not told us of the end. It waits for nobody."""
        if not (call.event.flags & REPLAY or self._positions[call.rank].is_stalled):
            return False
        others = [rank for rank in call.partners if rank in self._positions]
        return any(self._positions[rank].has_issued(call) and not self._is_in(rank, call) for rank in others)

    def _urgency(self, call: IssuedCall) -> tuple[bool, bool, int]:
        """A device waits for all messages of a batch at once, and only some may lack their partner."""
        is_lacking = bool(call.event.flags & DEVICE and self._missing(call))
        return is_lacking, call.thread == MAIN_THREAD, call.waited_since_ns or 0

    def _waited_for_unseen(self, position: RankState, calls: list[IssuedCall]) -> IssuedCall | None:
        """A device is in each collective that it has reached. A first message holds the host, to connect."""
        in_torch_wait = {sample.stack.in_torch_wait for sample in position.samples} == {True}
        for call in calls:
            on_device, may_be_over = bool(call.event.flags & DEVICE), call.event.flags & OPEN_ENDED
            if call.is_message:
                is_waiting = on_device and in_torch_wait and call is position.last
            else:
                is_waiting = on_device or in_torch_wait
            if is_waiting and not (may_be_over and not self._missing(call)):
                return call
        return None

    def _missing(self, call: IssuedCall) -> list[int]:
        if call.takes_any_source:
            partners = call.partners
            return [rank for rank in partners if rank in self._positions] if len(partners) == 1 else []
        roll = self._roll_call(call)
        absent, stopped, doubtful = (
            [rank for rank in ranks if rank != call.rank]
            for ranks in (roll.absent, roll.stopped, roll.doubtful)
        )
        if absent or stopped:
            return absent or stopped
        # If all the others are in it, and the last one is visibly elsewhere, its gap leaves no doubt.
        beyond_doubt = len(doubtful) == 1 and roll.is_complete
        return doubtful if beyond_doubt and not self._may_be_waiting(doubtful[0]) else []

    def _roll_call(self, call: IssuedCall) -> _RollCall:
        """Once for all who wait in one collective, of which there may be thousands."""
        key = (call.channel, call.event.sequence, call.group.unseen, *call.members[:1])
        names_its_own = call.is_message or (call.description and call.description.ranks)
        is_shared = not names_its_own and call.rank in call.members
        members = call.members if is_shared else call.partners
        if is_shared and (roll := self._roll_calls.get(key)) and roll.members == members:
            return roll
        known = {rank: self._positions[rank] for rank in members if rank in self._positions}
        issued = {rank: position.has_issued(call) for rank, position in known.items()}
        roll = _RollCall(
            members=members,
            absent=[rank for rank, has in issued.items() if has is False],
            stopped=[rank for rank in known if rank in self._silent and self._is_in(rank, call)],
            doubtful=[rank for rank, has in issued.items() if has is None],
            latest=heapq.nlargest(2, ((own.latest_ns(call.channel), rank) for rank, own in known.items())),
            is_complete=len(known) == len(members),
        )
        if is_shared:
            self._roll_calls[key] = roll
        return roll

    def _is_in(self, rank: int, call: IssuedCall) -> bool:
        return any(own.is_part_of(call) for own in self._positions[rank].open.values())

    def _may_be_waiting(self, rank: int) -> bool:
        samples = self._positions[rank].samples
        return not samples or samples[-1].stack.in_torch_wait

    def _reach(self, waits: dict[int, Wait]) -> dict[int, Wait]:
        """Add the waits of all whom these wait for, and so on."""
        unvisited = list(waits.values())
        while unvisited:
            for rank in unvisited.pop().missing:
                if rank in self.waits and rank not in waits:
                    waits[rank] = self.waits[rank]
                    unvisited.append(waits[rank])
        return waits

    def _is_overdue(self, wait: Wait, culprits: Sequence[int]) -> bool:
        """Whether the wait is too long, given whom it is for."""
        behind = [self._positions[rank] for rank in culprits]
        involved = [self._positions[wait.call.rank], *behind]
        if any(position.expects_wait for position in involved):
            return False
        if wait.call.failed_ns is not None:
            return True
        waited_ns = self._now_ns - max(wait.since_ns, *(position.excused_until_ns for position in involved))
        # What follows a long checkpoint gets the usual time too.
        is_busy = any(_is_busy(p) or self._now_ns - p.busy_until_ns < self._hang_after_ns for p in behind)
        limit_ns = self._limit_ns(wait.call, BUSY_FACTOR if is_busy else 1)
        lacks_stack = any(len(p.samples) < 2 and p.source.rank not in self._silent for p in behind)
        if lacks_stack:  # with a very short limit, sampling cannot have begun far enough ahead of it
            limit_ns = max(limit_ns + STACK_GRACE_NS, SETTLED_NS + SAMPLING_NS)
        return waited_ns >= limit_ns

    def _limit_ns(self, call: IssuedCall, factor: int = 1) -> int:
        limit_ns = factor * self._hang_after_ns
        if call.description is not None and call.description.timeout_seconds:
            timeout_ns = int(call.description.timeout_seconds * SECOND_NS)
            limit_ns = min(limit_ns, max(timeout_ns - TIMEOUT_MARGIN_NS, timeout_ns // 2))
        return limit_ns


def activity_of(position: RankState) -> Activity | None:
    """From any recent sample, since a checkpoint of many files is not always inside `torch.save`."""
    return next((sample.stack.activity for sample in position.samples if sample.stack.activity), None)


def _is_busy(position: RankState) -> bool:
    """With work that is slow but ends. A loader can wait for ever."""
    return activity_of(position) in ("checkpoint", "compiling")


def is_stuck_on_device(position: RankState) -> bool:
    """Its device has not got to what is queued, or has had work for as long as the host has stood still."""
    stays = len({tuple(sample.stack.frames) for sample in position.samples}) == 1
    return position.behind_ns > SETTLED_NS or (stays and position.busy_ns > SETTLED_NS)


def cause_of(position: RankState) -> Cause:
    if activity := activity_of(position):
        return activity
    if len(position.samples) < 2:
        return "unknown"
    first, last = position.samples[0], position.samples[-1]
    moves = len({tuple(sample.stack.frames) for sample in position.samples}) > 1
    runs = last.stack.awake_ns - first.stack.awake_ns > WORKING_SHARE * (last.time_ns - first.time_ns)
    # A host that stands still while its GPU has work is waiting for the GPU.
    return "compute" if moves or runs or position.busy_ns else "blocked"


def _has_root(call: IssuedCall) -> bool:
    return call.description is not None and call.description.root is not None


def _timed_out(call: IssuedCall) -> bool:
    timeout = call.description and call.description.timeout_seconds
    return bool(timeout and (call.failed_ns or 0) - call.start_ns >= TIMED_OUT_SHARE * timeout * SECOND_NS)


def _cycle(waits: Mapping[int, Wait]) -> list[int]:
    """What is left after taking away, again and again, all who are not both waiting and awaited."""
    ranks = set(waits)
    while True:
        awaited = {other for rank in ranks for other in waits[rank].missing}
        left = {rank for rank in ranks & awaited if not ranks.isdisjoint(waits[rank].missing)}
        if left == ranks:
            return sorted(ranks)
        ranks = left
