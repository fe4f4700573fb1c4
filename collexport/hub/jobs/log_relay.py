"""Queues the messages for a job's log. `collexport run` writes them if it follows, and otherwise a rank."""

import itertools
import logging
import secrets
from collections import deque

from collexport.export import text
from collexport.protocol.events import SECOND_NS, ExitInfo
from collexport.report import Cause, Finding

MAX_WAITING = 100
# A rank has this long to confirm messages before another rank may get them.
LEASE_NS = 10 * SECOND_NS
# `collexport run` gets the job's messages until it has not asked for this long.
FOLLOWED_NS = 3 * SECOND_NS
_FOLLOWER = -1  # stands for `collexport run` in a lease


class JobLog:
    """A message is offered until a rank confirms it, so a lost reply loses nothing."""

    def __init__(self) -> None:
        self.logging_rank = 0
        self.followed_ns = -FOLLOWED_NS  # when `collexport run` last asked
        self._followed_state: str | None = None  # the job's state as `collexport run` last got it
        self._waiting: deque[tuple[str, int, str]] = deque(maxlen=MAX_WAITING)
        self._ids = (f"{secrets.token_hex(4)}-{number}" for number in itertools.count())
        self._lease: tuple[int, int] | None = None  # the rank that has the messages, and until when
        self._topics: set[str] = set()
        self._logged_findings: dict[str, Finding] = {}
        self._logged_causes: dict[str, set[Cause]] = {}  # by the id of an active finding

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def add(self, message: str, level: int = logging.WARNING) -> None:
        self._waiting.append((next(self._ids), level, message))

    def add_once(self, message: str, level: int = logging.WARNING, topic: str | None = None) -> bool:
        """Add the message unless one with the same `topic` or text came before. Returns whether it did."""
        if is_first := (topic or message) not in self._topics:
            self._topics.add(topic or message)
            self.add(message, level)
        return is_first

    def log_findings(self, findings: tuple[Finding, ...]) -> list[Finding]:
        """Log each finding once when it appears and once when it clears. Returns those that are news."""
        current = {finding.id: finding for finding in findings}
        subjects = set(map(_subject, findings))
        for id, finding in self._logged_findings.items():
            # A finding whose id has changed only because its cause is now known has not cleared.
            if id not in current and _subject(finding) not in subjects:
                self.add(text.cleared(finding, findings))
        self._logged_causes = {id: self._logged_causes.get(id, {"unknown"}) for id in current}
        new = list(filter(self._is_news, current.values()))
        for finding in new:
            self._logged_causes[finding.id].add(finding.cause)
            self.add(text.appeared(finding))
        self._logged_findings = current
        return new

    def confirm(self, logged: str) -> None:
        while any(id == logged for id, _, _ in self._waiting):
            self._waiting.popleft()
            self._lease = None

    def take(self, rank: int, now_ns: int) -> list[tuple[str, int, str]]:
        if not self._waiting or (self._lease and self._lease[0] != rank and now_ns < self._lease[1]):
            return []
        self._lease = (rank, now_ns + LEASE_NS)
        return list(self._waiting)

    def may_log(self, rank: int, farewell: ExitInfo | None) -> bool:
        """A rank that fails may be the last that can write to the log."""
        return rank == self.logging_rank or (farewell is not None and farewell.outcome == "failed")

    def for_rank(self, rank: int, farewell: ExitInfo | None, now_ns: int) -> list[tuple[str, int, str]]:
        is_writer = self.may_log(rank, farewell) and not self._is_followed(now_ns)
        messages = self.take(rank, now_ns) if is_writer else []
        if farewell and messages:  # An exiting rank cannot confirm them.
            self.confirm(messages[-1][0])
        return messages

    def for_follower(self, state: str, is_leaving: bool, now_ns: int) -> list[tuple[str, int, str]]:
        self.followed_ns, self._followed_state = now_ns, state
        if is_leaving:  # The rank that holds the lease will confirm nothing more.
            self._lease = None
        return self.take(_FOLLOWER, now_ns)

    def has_update_for_follower(self, state: str, now_ns: int) -> bool:
        return self._is_followed(now_ns) and not (self._followed_state == state and self.is_empty)

    def _is_followed(self, now_ns: int) -> bool:
        return now_ns - self.followed_ns < FOLLOWED_NS

    def _is_news(self, finding: Finding) -> bool:
        """A slowdown keeps its id when another share has grown most, but it then has another remedy."""
        has_new_cause = finding.kind == "slowdown" and finding.cause not in self._logged_causes[finding.id]
        return has_new_cause or finding.id not in self._logged_findings


def _subject(finding: Finding) -> tuple[object, ...]:
    """Bottlenecks name no rank, so only their causes tell them apart."""
    return finding.kind, finding.cause if finding.kind == "bottleneck" else finding.ranks
