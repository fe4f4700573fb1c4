"""Who gets a run's messages: `collexport run` while it follows, and otherwise one of the ranks.

Messages that wait for a rank to write them into the job's log.
"""

import itertools
import logging
import secrets
from collections import deque

from collexport.export import text
from collexport.protocol.events import SECOND_NS, ExitInfo
from collexport.report import Finding

MAX_WAITING = 100
# How long a rank has to confirm messages before another may be given them.
LEASE_NS = 10 * SECOND_NS


class JobLog:
    """A message is offered until a rank confirms it, so a lost reply loses nothing."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[str, int, str]] = deque(maxlen=MAX_WAITING)
        self._ids = (f"{secrets.token_hex(4)}-{number}" for number in itertools.count())
        self._lease: tuple[int, int] | None = None  # rank, and until when
        self._said_once: set[str] = set()
        self._announced: dict[str, Finding] = {}

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def say(self, message: str, level: int = logging.WARNING) -> None:
        self._waiting.append((next(self._ids), level, message))

    def say_once(self, message: str, level: int = logging.WARNING, topic: str | None = None) -> None:
        """Of the messages with one `topic`, only the first is said."""
        if (topic or message) not in self._said_once:
            self._said_once.add(topic or message)
            self.say(message, level)

    def announce(self, findings: tuple[Finding, ...]) -> list[Finding]:
        """Say each finding once when it appears and once when it clears. Returns those that appear."""
        current = {finding.id: finding for finding in findings}
        for id, finding in self._announced.items():
            # One that has merely got its cause has not cleared.
            if id not in current and not any(
                (f.kind, f.ranks) == (finding.kind, finding.ranks) for f in findings
            ):
                self.say(text.cleared(finding))
        new = [finding for id, finding in current.items() if id not in self._announced]
        for finding in new:
            self.say(text.appeared(finding))
        self._announced = current
        return new

    def confirm(self, logged: str) -> None:
        while any(id == logged for id, _, _ in self._waiting):
            self._waiting.popleft()
            self._lease = None

    def end_lease(self) -> None:
        """The rank that has it will confirm nothing more."""
        self._lease = None

    def take(self, rank: int, now_ns: int) -> list[tuple[str, int, str]]:
        if not self._waiting or (self._lease and self._lease[0] != rank and now_ns < self._lease[1]):
            return []
        self._lease = (rank, now_ns + LEASE_NS)
        return list(self._waiting)


# `collexport run` gets the job's messages until it has not asked for this long.
FOLLOWED_NS = 3 * SECOND_NS
_FOLLOWER = -1  # in the place of a rank


class Voice:
    def __init__(self, log: JobLog) -> None:
        self.speaker = 0
        self.followed_ns = -FOLLOWED_NS  # when it last asked
        self._log = log
        self._state_told: str | None = None  # to the follower

    def for_rank(self, rank: int, farewell: ExitInfo | None, now_ns: int) -> list[tuple[str, int, str]]:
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
