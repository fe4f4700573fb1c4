"""Decides which rank exited first, and whether it was lost or the whole job was stopped.

Times alone do not show that, since the others' collectives fail, and a launcher kills them, in milliseconds.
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
GRACE_NS = 600 * MILLISECOND_NS
# We see a process end a moment after its peers have.
NOTICE_NS = 500 * MILLISECOND_NS


class ExitPriority(IntEnum):
    """How likely an exit is to be the origin of a failure. The lowest value is blamed first."""

    OWN = 0  # an exception, a crash, SIGKILL, or leaving while the others need it
    UNCLEAR = 1  # a signal that the launcher may have sent, or an exit of which nothing is known
    VICTIM = 2  # one of its collectives had failed


@dataclass
class RankExit:
    """What is known of how a rank ended. Its times are on the common clock."""

    info: ExitInfo | None = None  # what the rank itself has reported
    gone_ns: int | None = None  # when its process was seen to end, or its connection to close
    exit_code: int | None = None  # negative for a signal

    @property
    def time_ns(self) -> int:
        return self.info.time_ns if self.info else self.gone_ns or 0

    @property
    def signal(self) -> int | None:
        """This is the signal that ended the rank. A handler's `sys.exit(128 + signal)` counts too."""
        if self.info is not None and self.info.outcome == "stopped":
            return self.info.signal or signal.SIGINT
        code = self.exit_code or 0
        return -code if code < 0 else code - 128 if code - 128 in STOP_SIGNALS else None

    @property
    def error(self) -> str | None:
        return self.info.error if self.info and self.info.outcome == "failed" else None

    @property
    def is_device_error(self) -> bool:
        return self.info is not None and self.info.is_device_error

    @property
    def is_clean(self) -> bool:
        if self.info is None:
            return self.exit_code == 0
        return self.info.outcome == "finished" and not self.exit_code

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
class ExitVerdict:
    ranks: Sequence[int]  # the lost ranks; empty if it is not clear which exited first
    stopped: bool = False  # all were ended together from outside
    is_own: bool = False  # they failed by themselves, since no launcher ends a rank in that way


def _unexpected(exits: Mapping[int, RankExit], needed: set[int]) -> dict[int, RankExit]:
    """A clean exit is unexpected too if the rank is among those that another rank still needs."""
    return {rank: own for rank, own in exits.items() if not own.is_clean or rank in needed}


def first_unexpected_ns(exits: Mapping[int, RankExit], needed: set[int]) -> int | None:
    return min((own.time_ns for own in _unexpected(exits, needed).values()), default=None)


def grace_ns(exits: Mapping[int, RankExit]) -> int:
    are_ended_together = sum(rank_exit.may_be_from_outside for rank_exit in exits.values()) > 1
    return NODES_TIE_NS if are_ended_together else GRACE_NS


def find_lost_ranks(
    exits: Mapping[int, RankExit], states: Mapping[int, RankState], needed: set[int], size: int
) -> ExitVerdict:
    gone = _unexpected(exits, needed)
    priority = {rank: _priority(rank_exit, states[rank]) for rank, rank_exit in gone.items()}
    first = min(gone, key=lambda rank: (priority[rank], gone[rank].time_ns))
    lead = gone[first]

    # A victim that had no time to raise may only have lost the race with its own signal.
    tied = [
        rank
        for rank, rank_exit in sorted(gone.items())
        if _ties(lead, rank_exit)
        and (priority[rank] == priority[first] or (lead.signal and not rank_exit.error))
    ]
    together = {*tied, *_ended_together(first, gone)}
    if lead.signal == signal.SIGINT or (lead.may_be_from_outside and 2 * len(together) > size):
        return ExitVerdict((), stopped=True)
    if priority[first] is ExitPriority.VICTIM:
        return ExitVerdict(())
    # The launcher may have sent its signal after a collective had failed for a reason that we did not see.
    failures = [call.failed_ns for p in states.values() if (call := p.failed) and call.failed_ns]
    if priority[first] is ExitPriority.UNCLEAR and any(ns < lead.time_ns - NOTICE_NS for ns in failures):
        return ExitVerdict(())
    return ExitVerdict(tied, is_own=priority[first] is ExitPriority.OWN)


def _ended_together(first: int, gone: Mapping[int, RankExit]) -> list[int]:
    """Returns the ranks that were ended from outside together with the first, if one followed it at once.

    A rank on another node only vanishes, whatever ended it.
    """
    lead = gone[first]
    apart_ns = {
        rank: abs(rank_exit.time_ns - lead.time_ns)
        for rank, rank_exit in gone.items()
        if rank != first
        and rank_exit.may_be_from_outside
        and (rank_exit.manner == lead.manner or "vanished" in (rank_exit.manner, lead.manner))
    }
    if min(apart_ns.values(), default=0) > VANISH_TIE_NS:
        return []
    return [rank for rank, ns in apart_ns.items() if ns <= NODES_TIE_NS]


def _priority(rank_exit: RankExit, state: RankState) -> ExitPriority:
    if state.failed is not None and not rank_exit.is_device_error:
        return ExitPriority.VICTIM
    if rank_exit.error is None and (rank_exit.signal in STOP_SIGNALS or rank_exit.manner == "vanished"):
        return ExitPriority.UNCLEAR
    return ExitPriority.OWN


def _ties(lead: RankExit, other: RankExit) -> bool:
    apart_ns = abs(other.time_ns - lead.time_ns)
    if lead.error is not None:
        same_type = (other.error or "").partition(":")[0] == lead.error.partition(":")[0]
        return same_type and apart_ns <= ERROR_TIE_NS
    if other.manner != lead.manner:
        return False
    tie_ns = SIGNAL_TIE_NS if lead.signal else VANISH_TIE_NS if lead.manner == "vanished" else ERROR_TIE_NS
    return apart_ns <= tie_ns
