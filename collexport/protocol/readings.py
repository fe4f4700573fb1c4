"""Defines what a node's agent reads about a rank from outside. Times are on the rank's clock."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Throttle = Literal["heat", "the power brake", "a hardware slowdown", "its power limit"]


class GpuError(NamedTuple):
    time_ns: int
    text: str
    is_of_hardware: bool  # a program's own fault, such as an illegal address, also gives an Xid


class GpuReading(NamedTuple):
    """None is what the driver does not tell."""

    megahertz: int | None = None
    celsius: int | None = None
    throttled_by: Sequence[Throttle] = ()
    pcie_width: int | None = None
    pcie_generation: int | None = None
    other_processes: int | None = None  # those that are no ranks of this job
    errors: Sequence[GpuError] = ()  # the latest since the agent began


class HostReading(NamedTuple):
    """The counters are running totals."""

    throttled_ns: int = 0  # by its cgroup's CPU limit
    major_faults: int = 0
    swapped_bytes: int = 0
    was_oom_killed: bool = False


class ThreadStack(NamedTuple):
    name: str
    frames: Sequence[str]  # of Python and of native code, the innermost last
    where: str | None  # the user's innermost line
    native_call: str | None  # the innermost function, if that is native
    holds_gil: bool


class ThreadDump(NamedTuple):
    """The stacks of a rank's threads, taken with no help of its own."""

    taken_ns: int = 0  # 0 until the agent has tried
    threads: Sequence[ThreadStack] = ()
    problem: str | None = None  # why there are none
