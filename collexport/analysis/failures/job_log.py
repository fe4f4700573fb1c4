"""Defines what a job's log says of its ranks. It holds facts only, and `logged_failures` judges them."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from collexport.protocol.events import HandledError, Operation

WORLD = "0"  # the name of the default group


@dataclass
class LoggedWait:
    """A call in which a rank gave up. Each backend and version tells other parts of this."""

    has_timed_out: bool  # if not, the call failed because a peer had gone
    operation: Operation = Operation.OTHER
    sequence: int | None = None
    group: str | None = None  # a name that is the same on all members
    label: str = ""
    group_rank: int | None = None
    elements: str | None = None  # of its input and its output
    seconds: float = 0.0  # how long it had lasted
    logged_at: int | None = None  # in seconds of the year, on its node's clock
    completed: int | None = None  # the number of the last call that the rank had finished on this group
    where: str | None = None


class GroupCounts(NamedTuple):
    """How far a rank had come on the default group when it heard of a timeout."""

    enqueued: int
    completed: int


class LoggedExit(NamedTuple):
    """How a rank's process ended, according to its launcher."""

    code: int | None  # negative for a signal; None if the launcher does not tell
    is_stopped: bool  # it was still running, and the launcher ended it
    pid: int = 0
    host: str = ""


@dataclass
class RankLog:
    waits: list[LoggedWait] = field(default_factory=list)
    error: HandledError | None = None  # an error of its own that ended it, before any wait had failed
    counts: GroupCounts | None = None
    is_watchdog_stuck: bool = False
    exit: LoggedExit | None = None


@dataclass
class JobLog:
    """Describes one attempt of a job."""

    ranks: defaultdict[int, RankLog] = field(default_factory=lambda: defaultdict(RankLog))
    least_size: int = 0  # the job had at least this many ranks
    # PyTorch itself has reported these as missing from a call, by their numbers within that call's group.
    reported_absent: set[int] = field(default_factory=set)
    root_causes: set[int] = field(default_factory=set)  # torchrun names one for each node
    has_ended: bool = False  # the log goes on until a rank or the launcher gave up
    # These were logged without a rank, as by torch 2.1.
    unranked_waits: list[LoggedWait] = field(default_factory=list)
    unranked_error: HandledError | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return max(self.least_size, max(self.ranks, default=-1) + 1)

    @property
    def waits(self) -> list[LoggedWait]:
        return [*(wait for own in self.ranks.values() for wait in own.waits), *self.unranked_waits]

    @property
    def has_timeout(self) -> bool:
        is_reported = any(own.counts or own.is_watchdog_stuck for own in self.ranks.values())
        return is_reported or any(wait.has_timed_out for wait in self.waits)

    @property
    def has_failure(self) -> bool:
        has_failed = any(own.error or (own.exit and own.exit.code) for own in self.ranks.values())
        return has_failed or self.has_timeout or bool(self.waits)
