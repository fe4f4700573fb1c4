"""The unit of the analysis: a segment is a rank's own work, from the end of one wait to its next call.

Each step of the analysis adds its own record: `SegmentEnd`, `PrecedingWait`, `Baseline`, `StageBalance`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from collexport.analysis.stragglers.graph.matching import Collective, RankCall
from collexport.analysis.stragglers.graph.transfer_times import SlowTransfer


class Blocker(Enum):
    NONE = auto()  # the rank went straight on
    LAST_ARRIVAL = auto()  # it waited, and the previous segment is that of the last rank to arrive
    UNKNOWN = auto()  # it waited, and we cannot tell for whom


class Dependency(NamedTuple):
    """A segment cannot begin until `transfer_ns` after the start of this call, or of all in a collective."""

    source: RankCall | Collective
    transfer_ns: int
    done_ns: int


@dataclass(slots=True)
class PrecedingWait:
    """Holds what the rank waited for before a segment. `Timeline` fills it in when it links the segment."""

    previous: "Segment | None" = None  # where a path that is walked back in time goes next
    blocker: Blocker = Blocker.NONE
    ready_ns: int = 0  # when the segment would have begun if no other rank had been needed
    dependencies: Sequence[Dependency] = ()
    unseen_ns: int = 0  # the part of the wait that was for a rank whose events were not fetched
    slowdown: SlowTransfer | None = None
    masked_since_ns: int | None = None  # when the work began, if the wait seems to have followed the work
    shared_with: Sequence["Segment"] = ()  # all the peers that left one implicit wait together


class Baseline(NamedTuple):
    """Holds what `PeerComparison` finds when it compares a finalized segment with its peers."""

    has_peers: bool = False
    usual_paused_ns: int = 0  # how long the peers spent in GC pauses
    excess_ns: int = 0  # how much longer than its peers the segment took
    typical_ns: int = 0  # how long this work takes the peers, without GC pauses and expected waits
    fixed_ns: int = 0  # the segment's length if this rank were like its peers
    equal_ns: int = 0  # its length if all peers were equally fast
    fast_ns: int = 0  # its length if the faster half of the peers set the pace


class StageBalance(NamedTuple):
    """Holds what `StageComparison` finds when it compares a segment's pipeline stage with the others."""

    excess_ns: int = 0  # the segment's part in its stage's excess over the mean of all stages
    change_ns: int = 0  # how much longer or shorter it would be if the stages were equally busy
    fixed_ns: int | None = None  # its length if its stage, too, were like the others; None if not compared


@dataclass(eq=False, slots=True)
class SegmentEnd:
    """Holds what `RankIngest` knows from one event: the rank has issued a call, or begun to wait for one."""

    rank: int
    call: RankCall
    end_ns: int  # `Timeline` may move it a little later
    ends_in_wait: bool  # the event is the call's WAIT, and not its START
    backward: int
    follows_gap: bool  # what the rank did before was not fetched
    lead_ns: int | None  # if it was timed on a device, how much sooner the host got to this point
    is_exact: bool  # if not, it ended at `end_ns` or later


@dataclass(eq=False, slots=True)
class Segment(SegmentEnd):
    """`Timeline` adds the segment's place in the job, and `gpu_overlap` corrects that for a GPU."""

    begin_ns: int = 0
    paused_ns: int = 0  # the time in GC pauses
    step: int = 0
    step_mark: int = 0  # see `StepCounter.mark`
    comparable: bool = False  # whether its length is known well enough for a comparison
    peer_sets: Sequence[list["Segment"]] = ()  # the same work on all ranks; `CriticalPath` collects these
    wait: PrecedingWait = field(default_factory=PrecedingWait)
    baseline: Baseline = Baseline()  # noqa: RUF009
    balance: StageBalance = StageBalance()  # noqa: RUF009

    @property
    def length_ns(self) -> int:
        return self.end_ns - self.begin_ns

    @property
    def queued_ns(self) -> int | None:
        """Returns the length of its last part, in which all was queued on the device."""
        return None if self.lead_ns is None else min(self.lead_ns, self.length_ns)

    @property
    def on_host(self) -> tuple[int, int]:
        """Returns the period before all was queued. Only in this period can the host delay the device."""
        return self.begin_ns, self.end_ns - (self.queued_ns or 0)

    @property
    def is_compared(self) -> bool:
        """Returns whether it was compared with peers or stages. If not, only GC pauses can be seen in it."""
        return self.baseline.has_peers or self.balance.fixed_ns is not None

    @property
    def fixed_ns(self) -> int:
        return self.baseline.fixed_ns if self.balance.fixed_ns is None else self.balance.fixed_ns

    def last_arrival_ns(self, before: "Segment") -> int:
        """Divides the wait since the rank's previous segment: until then, other ranks had yet to come."""
        if self.wait.shared_with or not self.wait.dependencies:
            return self.begin_ns
        last_ns = max(each.done_ns - each.transfer_ns for each in self.wait.dependencies)
        return min(max(last_ns, before.end_ns), self.begin_ns)

    def release(self) -> None:
        """Drops the references to other segments, so that the past can be freed."""
        self.peer_sets, self.wait.previous, self.wait.dependencies, self.wait.shared_with = (), None, (), ()
