"""One record of a call on a device, from the time that the host queues it until the device reaches it."""

from collections.abc import Sequence
from dataclasses import dataclass

from collexport.protocol.events import FAILED, LEAD_SHIFT, UNTIMED


@dataclass(eq=False, slots=True)
class Point:
    """A record that a kernel has written, with a mark where the lead will be."""

    phase: int
    queued_ns: int
    flags: int
    mark: int
    backward: int
    call: int
    rest: Sequence[int]
    unreached_ns: int
    start: "Point | None" = None  # of an END
    wait: "Point | None" = None  # of a START, if that came before the END
    device_ns: int | None = None  # by the device's clock, if it is known
    time_ns: int = 0
    order_ns: int = 0
    lost_after: int = 0  # records that found the pool empty

    @property
    def duration_ns(self) -> int | None:
        """Of the call that it ends."""
        if self.flags & (UNTIMED | FAILED) or self.start is None or self.start.device_ns is None:
            return None
        return None if self.device_ns is None else max(0, self.device_ns - self.start.device_ns)

    def record(self) -> tuple[int, ...]:
        lead = max(0, self.time_ns - self.queued_ns) << LEAD_SHIFT
        return self.phase, self.time_ns, self.flags | lead, self.backward, self.call, *self.rest
