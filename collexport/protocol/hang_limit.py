"""Says how long a wait may last before it is a hang. The hub judges by this, and so does a joining rank."""

from collexport.protocol.events import SECOND_NS, Joining

# The verdict must come this long before the group's own timeout, or at half of a short one.
TIMEOUT_MARGIN_NS = 5 * SECOND_NS
# Ranks start seconds apart, and take some more to find the store and the hub.
MIN_JOIN_NS = 10 * SECOND_NS


def join_limit_ns(hang_after_seconds: float, joining: Joining) -> int:
    return within_timeout(max(int(hang_after_seconds * SECOND_NS), MIN_JOIN_NS), joining.timeout_seconds)


def within_timeout(limit_ns: int, timeout_seconds: float | None) -> int:
    """Shorten the limit as far as is needed for the verdict to be logged before the job fails."""
    if not timeout_seconds:
        return limit_ns
    timeout_ns = int(timeout_seconds * SECOND_NS)
    return min(limit_ns, max(timeout_ns - TIMEOUT_MARGIN_NS, timeout_ns // 2))
