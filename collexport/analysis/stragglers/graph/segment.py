"""The unit of the analysis: a rank's own work, from the end of one wait to its next call."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from collexport.analysis.stragglers.graph.matching import Collective, RankCall
from collexport.protocol.events import Operation


class Link(Enum):
    """How a stretch follows from the one before it on the path."""

    OWN = auto()  # the rank went straight on
    RELEASED = auto()  # it was waiting, and the previous stretch is that of the last rank to arrive
    BLIND = auto()  # it was waiting, and we cannot tell for whom


class Dependency(NamedTuple):
    """A stretch cannot begin until `transfer_ns` after this call, or all of this collective's."""

    source: RankCall | Collective
    transfer_ns: int
    done_ns: int


class Slowdown(NamedTuple):
    """A transfer that took longer than it used to."""

    excess_ns: int  # by how much that lengthened the wait
    transfer_ns: int
    usual_ns: int
    nbytes: int
    operation: Operation
    group_key: str
    group_label: str
    members: Sequence[int]


@dataclass(eq=False, slots=True)
class Segment:
    """It ends at the moment at which the rank issues a call, or begins to wait for one."""

    rank: int
    call: RankCall
    end_ns: int
    is_wait: bool
    backward: int
    opens: bool = False  # what the rank did before has been left out
    lead_ns: int | None = None  # if it was timed on a device: how long before that the host got to its end
    is_exact: bool = True  # else it ended then or later

    # Set when it is linked.
    begin_ns: int = 0
    ready_ns: int = 0  # when it would have begun if no other rank had been needed
    needs: Sequence[Dependency] = ()
    slowdown: Slowdown | None = None
    masked_since_ns: int | None = None  # where its work began, if it seems to have waited after that
    paused_ns: int = 0
    flush: int = 0  # how often its pipeline had drained
    step: int = 0
    previous: "Segment | None" = None
    link: Link = Link.OWN
    comparable: bool = False  # whether its length is known well enough to set it against its peers'
    cohorts: Sequence[list["Segment"]] = ()
    waited_with: Sequence["Segment"] = ()  # all that ended one unseen wait together

    # Set when it is compared.
    judged: bool = False  # False if any excess but a GC pause would go unseen
    usual_paused_ns: int = 0
    excess_ns: int = 0  # over its peers
    stage_excess_ns: int = 0  # its part in its pipeline stage's excess over the stages' mean
    typical_ns: int = 0  # how long this work takes its stage, without pauses and excused time
    cured_ns: int = 0  # its length if this rank were like the others
    level_ns: int = 0  # its length if all peers were equally fast
    fast_ns: int = 0  # and if the faster half set the pace
    balancing_ns: int = 0  # what it would gain or lose if the stages were equally busy

    @property
    def length_ns(self) -> int:
        return self.end_ns - self.begin_ns

    @property
    def queued_ns(self) -> int | None:
        """Its last part, in which the device had all its work and nothing on the host could matter."""
        return None if self.lead_ns is None else min(self.lead_ns, self.length_ns)

    @property
    def on_host(self) -> tuple[int, int]:
        """The period before that."""
        return self.begin_ns, self.end_ns - (self.queued_ns or 0)

    def let_go(self) -> None:
        """Refer to no other stretch, so that the past can be freed."""
        self.previous, self.cohorts, self.needs, self.waited_with = None, (), (), ()
