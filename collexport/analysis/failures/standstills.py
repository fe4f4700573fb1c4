"""Finds the hangs in which no rank waits in a call: before the ranks have met, between calls, or at exit."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from collexport.analysis.failures.rank_exits import RankExit
from collexport.analysis.failures.rank_state import SLOW_ACTIVITIES, RankState
from collexport.analysis.failures.wait_limits import WaitLimits
from collexport.analysis.thresholds import BUSY_FACTOR, MIN_STANDSTILL_NS
from collexport.protocol.events import JobInfo
from collexport.protocol.hang_limit import join_limit_ns


@dataclass(frozen=True)
class StuckJoin:
    """Ranks wait in `init_process_group`. If none is `missing`, they cannot connect to each other."""

    waiting: Sequence[int]
    missing: Sequence[int]
    since_ns: int


def find_stuck_join(
    heard: Container[int], running: Mapping[int, RankState], job: JobInfo, now_ns: int
) -> StuckJoin | None:
    waits = {rank: own.joining for rank, own in running.items() if own.joining}
    if not any(now_ns - w.since_ns >= join_limit_ns(job.hang_after_seconds, w) for w in waits.values()):
        return None
    # Without rank 0, others may be unable to report although they are there.
    missing = [rank for rank in range(job.world_size) if rank not in heard] if 0 in heard else [0]
    return StuckJoin(sorted(waits), missing, min(wait.since_ns for wait in waits.values()))


class Standstill:
    """The time for which none of the ranks that still run has made a call or visibly worked."""

    def __init__(
        self, running: Mapping[int, RankState], exits: Mapping[int, RankExit], limits: WaitLimits, now_ns: int
    ) -> None:
        self.running = running
        self._limits, self._now_ns = limits, now_ns
        left_ns = max((own.time_ns for own in exits.values()), default=0)
        self._moved_ns = max([left_ns, *(own.moved_ns for own in running.values())])
        worked_ns = (max(own.worked_ns, own.expected_until_ns) for own in running.values())
        self.since_ns = max([self._moved_ns, *worked_ns])

    @property
    def wants_stacks(self) -> bool:
        """Half of the limit leaves time to see the work of a rank that mostly waits for its data."""
        return bool(self.running) and 2 * (self._now_ns - self._moved_ns) > self._limit_ns()

    @property
    def is_at_work(self) -> bool:
        """The ranks have been seen to work for longer than a hang would have taken to show."""
        return self.since_ns - self._moved_ns > self._limit_ns()

    @property
    def is_hang(self) -> bool:
        states = self.running.values()
        if not states or not all(map(_is_seen_idle, states)):
            return False
        # A build's lock is waited for inside the compiler, but that is no compiling.
        any_busy = any(own.activity in SLOW_ACTIVITIES and not own.is_polling for own in states)
        busy_ns = any_busy * BUSY_FACTOR * self._limits.hang_after_ns
        return self._now_ns - self.since_ns >= max(self._limit_ns(), busy_ns)

    def _limit_ns(self) -> int:
        places = {own.pause_place for own in self.running.values()}
        return max([MIN_STANDSTILL_NS, *(self._limits.limit_ns(place, self._moved_ns) for place in places)])


def _is_seen_idle(state: RankState) -> bool:
    """A GPU may be replaying graphs that make no call, so it is stuck only if it does not reach a call."""
    if len(state.samples) < 2:
        return False
    waits_for_device = state.busy_ns or any(sample.stack.waits_for_device for sample in state.samples)
    return not waits_for_device or state.behind_ns > MIN_STANDSTILL_NS
