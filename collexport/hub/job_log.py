"""Messages that wait for a rank to write them into the job's log."""

import itertools
import logging
import secrets
from collections import deque

from collexport.events import SECOND_NS
from collexport.export import text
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
