"""Which rank went first, and whether it was lost or the whole job was stopped.

Times alone do not tell: the others' collectives fail, and a launcher kills them, within milliseconds.
"""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from collexport.analysis.failures.rank_state import RankState
from collexport.protocol.events import MILLISECOND_NS, SECOND_NS, STOP_SIGNALS, ExitInfo

# Ranks that end in the same way within this long tie. It takes a while to tear a process down,
# longer to reach the same error, and where we know no more than the time, only that can decide.
SIGNAL_TIE_NS = 400 * MILLISECOND_NS
ERROR_TIE_NS = SECOND_NS
VANISH_TIE_NS = 50 * MILLISECOND_NS
# A scheduler does not signal all nodes at the same moment.
NODES_TIE_NS = SECOND_NS
# After the first rank has gone, the others get this long to show whether they go the same way.
SETTLE_NS = 600 * MILLISECOND_NS
# We see a process end a moment after its peers have.
NOTICE_NS = 500 * MILLISECOND_NS


class ExitPriority(IntEnum):
    OWN = 0  # an exception, a crash, SIGKILL, or leaving while the others need it
    UNCLEAR = 1  # a signal that the launcher may have sent, or no word at all
    VICTIM = 2  # one of its collectives had failed


@dataclass
class RankExit:
    """What is known of a rank's end. Times are on the hub's clock."""

    farewell: ExitInfo | None = None
    gone_ns: int | None = None  # when its process was seen to end, or its connection to close
    exit_code: int | None = None  # negative for a signal

    @property
    def time_ns(self) -> int:
        return self.farewell.time_ns if self.farewell else self.gone_ns or 0

    @property
    def signal(self) -> int | None:
        """A handler's `sys.exit(128 + signal)` counts too."""
        if self.farewell is not None and self.farewell.outcome == "stopped":
            return self.farewell.signal or signal.SIGINT
        code = self.exit_code or 0
        return -code if code < 0 else code - 128 if code - 128 in STOP_SIGNALS else None

    @property
    def error(self) -> str | None:
        return self.farewell.error if self.farewell and self.farewell.outcome == "failed" else None

    @property
    def is_device_error(self) -> bool:
        return self.farewell is not None and self.farewell.is_device_error

    @property
    def is_clean(self) -> bool:
        if self.farewell is None:
            return self.exit_code == 0
        return self.farewell.outcome == "finished" and not self.exit_code

    @property
    def manner(self) -> str:
        if self.error is not None:
            return f"failed with {self.error}"
        if self.signal is not None:
            known = self.signal in set(signal.Signals)
            return f"was ended by {signal.Signals(self.signal).name if known else f'signal {self.signal}'}"
        if self.exit_code:
            return f"exited with code {self.exit_code}"
        return "left the job" if self.is_clean else "vanished"

    @property
    def may_be_from_outside(self) -> bool:
        return self.signal in (*STOP_SIGNALS, signal.SIGKILL) or self.manner == "vanished"


@dataclass(frozen=True)
class Loss:
    ranks: Sequence[int]  # empty if the first to go cannot be told
    stopped: bool = False  # all were ended together from outside
    is_own: bool = False  # no launcher ends a rank like that


def first_trouble_ns(departures: Mapping[int, RankExit], missed: set[int]) -> int | None:
    """When the first rank went that should not have. `missed` are those whom another rank still needs."""
    return min(
        (d.time_ns for rank, d in departures.items() if not d.is_clean or rank in missed), default=None
    )


def settle_ns(departures: Mapping[int, RankExit]) -> int:
    in_a_wave = sum(departure.may_be_from_outside for departure in departures.values()) > 1
    return NODES_TIE_NS if in_a_wave else SETTLE_NS


def judge(
    departures: Mapping[int, RankExit], positions: Mapping[int, RankState], missed: set[int], size: int
) -> Loss:
    gone = {rank: d for rank, d in departures.items() if not d.is_clean or rank in missed}
    guilt = {rank: _guilt(departure, positions[rank]) for rank, departure in gone.items()}
    first = min(gone, key=lambda rank: (guilt[rank], gone[rank].time_ns))
    lead = gone[first]

    # A victim that had no time to raise may only have lost the race with its own signal.
    tied = [
        rank
        for rank, departure in sorted(gone.items())
        if _ties(lead, departure) and (guilt[rank] == guilt[first] or (lead.signal and not departure.error))
    ]
    wave = {*tied, *_same_wave(first, gone)}
    if lead.signal == signal.SIGINT or (lead.may_be_from_outside and 2 * len(wave) > size):
        return Loss((), stopped=True)
    if guilt[first] is ExitPriority.VICTIM:
        return Loss(())
    # The launcher's signal, after a collective had failed for a reason that we did not see.
    failures = [call.failed_ns for p in positions.values() if (call := p.failed) and call.failed_ns]
    if (
        guilt[first] is ExitPriority.UNCLEAR
        and min(failures, default=lead.time_ns) < lead.time_ns - NOTICE_NS
    ):
        return Loss(())
    return Loss(tied, is_own=guilt[first] is ExitPriority.OWN)


def _same_wave(first: int, gone: Mapping[int, RankExit]) -> list[int]:
    """A rank on another node only vanishes, whatever ended it. But a wave does not begin with one alone."""
    lead = gone[first]
    apart_ns = {
        rank: abs(departure.time_ns - lead.time_ns)
        for rank, departure in gone.items()
        if rank != first
        and departure.may_be_from_outside
        and (departure.manner == lead.manner or "vanished" in (departure.manner, lead.manner))
    }
    if min(apart_ns.values(), default=0) > VANISH_TIE_NS:
        return []
    return [rank for rank, ns in apart_ns.items() if ns <= NODES_TIE_NS]


def _guilt(departure: RankExit, position: RankState) -> ExitPriority:
    if position.failed is not None and not departure.is_device_error:
        return ExitPriority.VICTIM
    if departure.error is None and (departure.signal in STOP_SIGNALS or departure.manner == "vanished"):
        return ExitPriority.UNCLEAR
    return ExitPriority.OWN


def _ties(lead: RankExit, other: RankExit) -> bool:
    apart_ns = abs(other.time_ns - lead.time_ns)
    if lead.error is not None:
        same_type = (other.error or "").partition(":")[0] == lead.error.partition(":")[0]
        return same_type and apart_ns <= ERROR_TIE_NS
    if other.manner != lead.manner:
        return False
    return apart_ns <= (
        SIGNAL_TIE_NS if lead.signal else VANISH_TIE_NS if lead.manner == "vanished" else ERROR_TIE_NS
    )
