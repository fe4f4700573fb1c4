"""Who gets a run's messages: `collexport run` while it follows, and otherwise one of the ranks."""

from collexport.events import SECOND_NS, Farewell
from collexport.hub.job_log import JobLog

# `collexport run` gets the job's messages until it has not asked for this long.
FOLLOWED_NS = 3 * SECOND_NS
_FOLLOWER = -1  # in the place of a rank


class Voice:
    def __init__(self, log: JobLog) -> None:
        self.speaker = 0
        self.followed_ns = -FOLLOWED_NS  # when it last asked
        self._log = log
        self._state_told: str | None = None  # to the follower

    def for_rank(self, rank: int, farewell: Farewell | None, now_ns: int) -> list[tuple[str, int, str]]:
        # A rank that fails may be the last that can write to the log.
        speaks = rank == self.speaker or (farewell is not None and farewell.outcome == "failed")
        messages = self._log.take(rank, now_ns) if speaks and not self._is_followed(now_ns) else []
        if farewell and messages:  # it will not be back to confirm them
            self._log.confirm(messages[-1][0])
        return messages

    def for_follower(self, state: str, is_leaving: bool, now_ns: int) -> list[tuple[str, int, str]]:
        self.followed_ns, self._state_told = now_ns, state
        if is_leaving:
            self._log.end_lease()
        return self._log.take(_FOLLOWER, now_ns)

    def owes_its_follower(self, state: str, now_ns: int) -> bool:
        return self._is_followed(now_ns) and not (self._state_told == state and self._log.is_empty)

    def _is_followed(self, now_ns: int) -> bool:
        return now_ns - self.followed_ns < FOLLOWED_NS
