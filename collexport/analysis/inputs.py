"""Defines the inputs of the analysis. The same inputs always give the same reports.

The field names are the recording format. Times are on the common clock, except for those inside a batch.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from collexport.protocol.events import SECOND_NS, Batch
from collexport.report import timestamp


@dataclass(frozen=True)
class BatchReceived:
    """A rank's next batch. Adding `offset_ns` to its times puts them on the common clock."""

    batch: Batch
    offset_ns: int = 0
    uncertainty_ns: int = 0


@dataclass(frozen=True)
class RankAnnounced:
    """The status of a rank that the hub does not track. Its events are the first of each kind of message."""

    batch: Batch
    offset_ns: int = 0


@dataclass(frozen=True)
class RankReleased:
    """The hub has stopped tracking this rank, so no more of its batches will come."""

    rank: int


@dataclass(frozen=True)
class EventsDropped:
    """The sums show that this rank's queue has overflowed."""

    rank: int
    time_ns: int


@dataclass(frozen=True)
class UnsentBatch:
    """Events that an agent has read from a silent rank's memory. The rank may still send them."""

    batch: Batch
    offset_ns: int = 0


@dataclass(frozen=True)
class ProcessExited:
    rank: int
    gone_ns: int
    exit_code: int | None
    got_sigterm: bool | None = None  # None if the hub cannot know


@dataclass(frozen=True)
class RankReconnected:
    """A rank that seemed to have gone is back."""

    rank: int


@dataclass(frozen=True)
class Note:
    """A line for the report's notes."""

    text: str


class EventRange(NamedTuple):
    """Consecutive events of one rank."""

    rank: int
    continues: bool  # whether it follows the rank's previous range without a gap
    # The fields of Event, and the rank and time of the last arrival; NO_PEER while a member is missing.
    events: Sequence[Sequence[int]]
    usual: Sequence[Sequence[int]] = ()  # the fields of an END, and how long such transfers used to take


@dataclass(frozen=True)
class SampledEvents:
    """The events that the hub has fetched for the straggler detector, while the agents send sums."""

    followed: Sequence[int]  # the ranks whose events are all here
    runs: Sequence[EventRange]
    events_per_second: int  # the rate of the whole job
    share: float  # of the time that is not skipped
    cpu_budget: float | None = None  # in cores, if that is why time is skipped
    has_unexamined_change: bool = False  # the job has changed in a time that the budget has left out


@dataclass(frozen=True)
class TimeSkipped:
    """The straggler detector goes on from a later time. After the last skip, whole batches come again."""

    until_ns: int
    is_last: bool = False


@dataclass(frozen=True)
class MismatchCandidate:
    """The calls of a collective that may not fit together. Abridged batches may have left them out."""

    group: Sequence[Any]  # the fields of Group
    calls: Sequence[Sequence[Any]]  # some ranks, and the fields of their START and CallMetadata, if any


AnalysisInput = (
    BatchReceived
    | RankAnnounced
    | RankReleased
    | EventsDropped
    | UnsentBatch
    | ProcessExited
    | RankReconnected
    | Note
    | SampledEvents
    | TimeSkipped
    | MismatchCandidate
)


@dataclass(frozen=True)
class Tick:
    """A request for a verdict, with the facts that only the receiver of the batches knows."""

    now_ns: int
    now: datetime
    reporting: int  # how many ranks are reporting
    whole_until_ns: int | None = None  # nothing earlier is still to come
    silent: Collection[int] = ()  # those whose next batch is overdue
    exits_known: bool = True  # False while a rank may have exited without a ProcessExited yet
    computing: Sequence[int] = ()  # the silent ranks whose processes are seen to compute
    is_stopping: bool = False  # we have asked for the job to be ended, so no rank that goes is lost
    # These two are ranges of ranks, each as its start and its stop.
    unheard: Sequence[Sequence[int]] = ()  # their sums are overdue
    cut_off: Sequence[Sequence[int]] = ()  # their shard is down

    def date_of(self, time_ns: int) -> str:
        """Returns the timestamp that a report gives for a time on the common clock."""
        return timestamp(self.now - timedelta(seconds=(self.now_ns - time_ns) / SECOND_NS))
