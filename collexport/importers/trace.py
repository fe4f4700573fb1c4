"""What another tool has noted of a job's calls."""

import functools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from collexport.protocol.events import NO_BACKWARD, NO_PEER, CallMetadata, Event, Group, Operation

MAX_RANKS = 2**17
# The first that a name contains, without its punctuation.
_OPERATIONS = "BARRIER ALLGATHER ALLREDUCE ALLTOALL REDUCE_SCATTER BROADCAST GATHER SCATTER REDUCE SEND RECV"


class Row(NamedTuple):
    """One rank's call."""

    start_ns: int  # 0 for one that is known only from a counter
    group: str
    operation: Operation
    sequence: int
    peer: int  # NO_PEER in a collective
    end_ns: int | None  # None if it never finished
    description: CallMetadata | None = None

    def channel(self, rank: int) -> Hashable:
        """What its sequence number counts, named alike by all who take part."""
        if self.peer == NO_PEER:
            return self.group
        if self.operation is Operation.SEND:
            return self.group, rank, self.peer
        return self.group, self.peer, rank


@dataclass(frozen=True, kw_only=True)
class Trace:
    name: str
    capture: str
    world_size: int
    rows: Mapping[int, Sequence[Row]]  # by rank, in the order in which they were issued
    groups: Mapping[str, Group]  # by key
    is_timed: bool  # whether its times are on one clock, and tell when calls ended
    # Ranks that left no trace, the likelier culprits first.
    suspects: Sequence[Sequence[int]] = ()
    vague: Sequence[int] = ()  # ranks that may have finished calls of which there is no sign
    cut_off: str | None = None  # a note on what was lost
    notes: Sequence[str] = ()

    def members(self, row: Row) -> int:
        return 2 if row.peer != NO_PEER else len(self.groups[row.group].ranks or ())

    def fields(self, row: Row, call: int) -> tuple[int, ...]:
        """Those of an Event that follow its phase, its time and its flags."""
        group = self.groups[row.group].index_on_rank
        description = row.description.id if row.description else 0
        return NO_BACKWARD, call, row.operation, group, description, 0, row.peer, 0, row.sequence, 0, 0, 0


def as_columns(events: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """As a Batch has them."""
    return list(zip(*events, strict=True)) or [() for _ in Event._fields]


@functools.lru_cache(maxsize=1024)
def operation_named(name: str) -> Operation:
    """As torch, NCCL or a person may spell it."""
    letters = re.sub("[^A-Z]", "", name.upper()).replace("RECEIVE", "RECV")
    contained = (known for known in _OPERATIONS.split() if known.replace("_", "") in letters)
    return Operation[next(contained, "OTHER")]
