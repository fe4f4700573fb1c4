"""Estimates how far another node's clock is from the hub's."""

from collections import deque

# Quartz clocks drift apart by less than this, so a bound loosens at this rate as it ages.
MAX_DRIFT = 100e-6
KEPT_BOUNDS = 64


class ClockOffset:
    """Bounds the hub's time minus the node's, from the fact that no message arrives before it was sent."""

    def __init__(self) -> None:
        self._upper: deque[tuple[int, int]] = deque(maxlen=KEPT_BOUNDS)
        self._lower: deque[tuple[int, int]] = deque(maxlen=KEPT_BOUNDS)

    def request(self, sent_ns: int, hub_received_ns: int) -> None:
        self._upper.append((hub_received_ns, hub_received_ns - sent_ns))

    def reply(self, hub_sent_ns: int, received_ns: int) -> None:
        self._lower.append((hub_sent_ns, hub_sent_ns - received_ns))

    def measured(self, offset_ns: int, error_ns: int, hub_ns: int) -> None:
        """Takes the other side's own estimate."""
        self._upper.append((hub_ns, offset_ns + error_ns))
        self._lower.append((hub_ns, offset_ns - error_ns))

    def estimate(self, hub_ns: int) -> tuple[int, int] | None:
        """Returns the offset and its largest possible error, or None before the first round trip."""
        if not (self._upper and self._lower):
            return None
        upper = min(bound + int((hub_ns - at) * MAX_DRIFT) for at, bound in self._upper)
        lower = max(bound - int((hub_ns - at) * MAX_DRIFT) for at, bound in self._lower)
        return (upper + lower) // 2, abs(upper - lower) // 2
