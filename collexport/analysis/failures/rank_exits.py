"""Decides which rank exited first, and whether it was lost or the whole job was stopped.

Times alone do not show that, since the others' collectives fail, and a launcher kills them, in milliseconds.
"""

import signal
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from collexport.analysis.failures.rank_state import IssuedCall, RankState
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

    def note_gone(self, gone_ns: int, exit_code: int | None, got_sigterm: bool | None) -> None:
        self.gone_ns = gone_ns
        if not (self.info and self.info.is_final):
            self.exit_code, self.got_sigterm = exit_code, got_sigterm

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
        return self.info and self.info.error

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
    def may_be_stopped(self) -> bool:
        """A rank that has vanished may have had a SIGTERM that the hub could not learn of."""
        return self.is_stopped or (self.manner == "vanished" and self.got_sigterm is None)


class Ending(NamedTuple):
    """How a job has ended before its time."""

    first: RankExit
    is_stopped: bool = False  # most ranks were asked to stop
    lost: Sequence[int] = ()  # empty if no rank is clearly the origin
    needed_by: IssuedCall | None = None  # a call that the first rank has not made
    is_asked_for: bool = False  # by `collexport run --stop-on`


def is_grace_over(gone: Collection[RankExit], now_ns: int) -> bool:
    """Returns whether the other ranks have had the time to go in the same way."""
    are_ended_together = sum(own.is_stopped or own.is_killed for own in gone) > 1
    return now_ns - min(own.time_ns for own in gone) >= (EXIT_TIE_NS if are_ended_together else EXIT_GRACE_NS)


def find_ending(
    gone: Mapping[int, RankExit],
    states: Mapping[int, RankState],
    needed: Mapping[int, IssuedCall],
    held_up: Collection[int],
    size: int,
    finished: int,
) -> Ending:
    """`gone` has the unexpected exits, `finished` counts the others, and `held_up` ranks are in a hang."""
    priority = {rank: _priority(rank_exit, states[rank]) for rank, rank_exit in gone.items()}
    first = min(gone, key=lambda rank: (priority[rank], gone[rank].time_ns))
    lead = gone[first]

    together = [own for own in gone.values() if _ended_together(lead, own)]
    if lead.signal == signal.SIGINT or 2 * len(together) > (size - finished if lead.is_stopped else size):
        return Ending(lead, is_stopped=any(own.is_stopped for own in together))
    # A rank that waits for others in vain is ended by its timeout or by a watchdog.
    has_timed_out = first in held_up and lead.signal != signal.SIGKILL
    if priority[first] is ExitPriority.VICTIM or has_timed_out or states[first].is_connecting:
        return Ending(lead)
    # After a hang or a failed collective, a person or the launcher ends the rest.
    failures_ns = [state.failed.failed_ns for state in states.values() if state.failed]
    was_in_trouble = held_up or any(ns < lead.time_ns - EXIT_GRACE_NS for ns in failures_ns)
    if priority[first] is ExitPriority.UNCLEAR and was_in_trouble:
        return Ending(lead)
    lost = [rank for rank in sorted(gone) if priority[rank] == priority[first] and _ties(lead, gone[rank])]
    return Ending(lead, lost=lost, needed_by=needed.get(first))


def _ended_together(lead: RankExit, other: RankExit) -> bool:
    """Returns whether one act from outside may have ended both.

    A launcher answers a rank's death with SIGTERM. So ranks that are all killed share a cause, however far
    apart they are seen to go.
    """
    if lead.is_killed and other.is_killed:
        return True
    return lead.may_be_stopped and other.may_be_stopped and abs(other.time_ns - lead.time_ns) <= EXIT_TIE_NS


def _priority(rank_exit: RankExit, state: RankState) -> ExitPriority:
    if state.failed is not None and not rank_exit.is_device_error:
        return ExitPriority.VICTIM
    return ExitPriority.UNCLEAR if rank_exit.may_be_stopped and not rank_exit.error else ExitPriority.OWN


def _ties(lead: RankExit, other: RankExit) -> bool:
    """Exceptions tie if their types do."""
    is_alike = lead.manner.partition(":")[0] == other.manner.partition(":")[0]
    return is_alike and abs(other.time_ns - lead.time_ns) <= EXIT_TIE_NS
