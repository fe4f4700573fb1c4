"""Decides which rank exited first, and whether it was lost or the whole job was stopped.

Times alone do not show that, since the others' collectives fail, and a launcher kills them, in milliseconds.
"""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from collexport.analysis.failures.rank_state import RankState
from collexport.analysis.thresholds import EXIT_GRACE_NS, EXIT_TIE_NS
from collexport.protocol.events import STOP_SIGNALS, ExitInfo


class ExitPriority(IntEnum):
    """How likely an exit is to be the origin of a failure. The lowest value is blamed first."""

    OWN = 0  # an exception, a crash, a kill, or leaving while the others need it
    UNCLEAR = 1  # a signal that the launcher may have sent, or an exit of which nothing is known
    VICTIM = 2  # one of its collectives had failed


@dataclass
class RankExit:
    """What is known of how a rank ended. Its times are on the common clock."""

    info: ExitInfo | None = None  # what the rank itself has reported
    gone_ns: int | None = None  # when its process was seen to end, or its connection to close
    exit_code: int | None = None  # negative for a signal
    got_sigterm: bool | None = None  # None if that cannot be known

    def take(self, farewell: ExitInfo) -> None:
        """Keeps the first farewell, unless the rank had finished its training and has failed since."""
        if self.info is None or (self.info.outcome == "finished" and farewell.outcome != "finished"):
            self.info = farewell

    @property
    def time_ns(self) -> int:
        return self.info.time_ns if self.info else self.gone_ns or 0

    @property
    def signal(self) -> int | None:
        """This is the signal that ended the rank. A handler's `sys.exit(128 + signal)` counts too.

        So does SIGTERM if the rank was killed for taking too long to act on it.
        """
        if self.info is not None and self.info.outcome == "stopped":
            return self.info.signal or signal.SIGINT
        if self.got_sigterm and self.exit_code in (None, -signal.SIGKILL):
            return signal.SIGTERM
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
        return self.info.outcome == "finished" and not (self.exit_code or self.signal)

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
    def is_stopped(self) -> bool:
        return self.signal in STOP_SIGNALS

    @property
    def is_killed(self) -> bool:
        return self.signal == signal.SIGKILL or self.manner == "vanished"

    @property
    def is_unexplained(self) -> bool:
        """It may have been stopped as well as killed."""
        return self.manner == "vanished" and self.got_sigterm is None


@dataclass(frozen=True)
class ExitVerdict:
    ranks: Sequence[int]  # the lost ranks; empty if it is not clear which exited first
    stopped: bool = False  # the whole job was asked to stop
    is_own: bool = False  # they failed by themselves, since no launcher ends a rank in that way


def _unexpected(exits: Mapping[int, RankExit], needed: set[int]) -> dict[int, RankExit]:
    """A clean exit is unexpected too if the rank is among those that another rank still needs."""
    return {rank: own for rank, own in exits.items() if not own.is_clean or rank in needed}


def first_unexpected_ns(exits: Mapping[int, RankExit], needed: set[int]) -> int | None:
    return min((own.time_ns for own in _unexpected(exits, needed).values()), default=None)


def grace_ns(exits: Mapping[int, RankExit]) -> int:
    are_ended_together = sum(own.is_stopped or own.is_killed for own in exits.values()) > 1
    return EXIT_TIE_NS if are_ended_together else EXIT_GRACE_NS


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
    together = [own for own in gone.values() if _ended_together(lead, own)]
    running = size - (len(exits) - len(gone))
    if lead.signal == signal.SIGINT or 2 * len(together) > (running if lead.is_stopped else size):
        return ExitVerdict((), stopped=any(own.is_stopped for own in together))
    if priority[first] is ExitPriority.VICTIM:
        return ExitVerdict(())
    # The launcher may have sent its signal after a collective had failed for a reason that we did not see.
    failures = [call.failed_ns for p in states.values() if (call := p.failed) and call.failed_ns]
    if priority[first] is ExitPriority.UNCLEAR and any(ns < lead.time_ns - EXIT_GRACE_NS for ns in failures):
        return ExitVerdict(())
    return ExitVerdict(tied, is_own=priority[first] is ExitPriority.OWN)


def _ended_together(lead: RankExit, other: RankExit) -> bool:
    """Returns whether one act from outside may have ended both.

    A launcher answers a rank's death with SIGTERM. So ranks that are all killed share a cause, however far
    apart they are seen to go.
    """
    if lead.is_killed and other.is_killed:
        return True
    may_be_stopped = all(own.is_stopped or own.is_unexplained for own in (lead, other))
    return may_be_stopped and abs(other.time_ns - lead.time_ns) <= EXIT_TIE_NS


def _priority(rank_exit: RankExit, state: RankState) -> ExitPriority:
    if state.failed is not None and not rank_exit.is_device_error:
        return ExitPriority.VICTIM
    if rank_exit.error is None and (rank_exit.is_stopped or rank_exit.is_unexplained):
        return ExitPriority.UNCLEAR
    return ExitPriority.OWN


def _ties(lead: RankExit, other: RankExit) -> bool:
    """Exceptions tie if their types do."""
    is_alike = lead.manner.partition(":")[0] == other.manner.partition(":")[0]
    return is_alike and abs(other.time_ns - lead.time_ns) <= EXIT_TIE_NS
