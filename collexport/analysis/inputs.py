"""All that the analysis of a live job is told. Told the same again, it finds the same.

Times are on the common clock, but for those inside a batch.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import compress
from typing import Any, NamedTuple

from collexport.protocol.events import Batch, Event


@dataclass(frozen=True, kw_only=True)
class BatchSummary(Batch):
    """A batch with only the events that tell where its rank is now, and with the sums of all."""

    length: int  # of the whole batch
    places: Sequence[int]  # of these events in it
    traffic: Sequence[Sequence[Any]]  # operation, group label, calls, and the fields of Traffic
    waited_ns: int

    @property
    def end_position(self) -> int:
        return self.position + self.length

    def events(self, since: int = 0) -> Iterator[Event]:
        return compress(super().events(), (self.position + place >= since for place in self.places))


@dataclass(frozen=True)
class BatchReceived:
    """A rank's next batch. Adding `offset_ns` to its times puts them on the common clock."""

    batch: Batch
    offset_ns: int = 0
    uncertainty_ns: int = 0


@dataclass(frozen=True)
class UnsentBatch:
    """What was read from the memory of a rank that may yet send it."""

    batch: Batch


@dataclass(frozen=True)
class ProcessExited:
    rank: int
    gone_ns: int
    exit_code: int | None


@dataclass(frozen=True)
class RankReconnected:
    """A rank that seemed to have gone is back."""

    rank: int


@dataclass(frozen=True)
class Note:
    """A line for the report's notes."""

    text: str


class EventRange(NamedTuple):
    """Events of one rank with none left out between them."""

    rank: int
    continues: bool  # from its previous run
    # The fields of Event, and the rank and time of the last arrival; NO_PEER while a member is missing.
    events: Sequence[Sequence[int]]


@dataclass(frozen=True)
class SampledEvents:
    """While batches are abridged, the search for stragglers gets these."""

    followed: Sequence[int]  # the ranks whose events are all here
    runs: Sequence[EventRange]
    events_per_second: int  # that the job makes
    share: float  # of the time that is not skipped
    sent_share: float  # of the time whose events the ranks send


@dataclass(frozen=True)
class TimeSkipped:
    """The search for stragglers goes on from a later time. After the last skip, batches are whole again."""

    until_ns: int
    is_last: bool = False


@dataclass(frozen=True)
class MismatchCandidate:
    """The calls of a collective that may not fit together. Abridged batches may have left them out."""

    group: Sequence[Any]  # the fields of Group
    calls: Sequence[Sequence[Any]]  # rank, and the fields of its START and of its Description, if any


AnalysisInput = (
    BatchReceived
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
    """What only the one who receives the batches can know, at the moment of a verdict."""

    now_ns: int
    now: datetime
    reporting: int  # how many ranks
    whole_until_ns: int | None = None  # nothing earlier is still to come
    silent: Collection[int] = ()  # those whose next batch is overdue
    exits_known: bool = True  # False while a rank may have gone that has not been noted yet
