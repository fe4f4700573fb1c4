"""Maps a device's clock to the host's, with no synchronisation and no stream of our own.

The device reaches an event after the host has queued it, and before the host sees it reached.
The closest that the latter has come gives the offset.
"""

import math

# How fast two quartz clocks can drift apart.
MAX_DRIFT = 100e-6
# Seeing an event takes about this long, so the offset is never known better.
MIN_UNCERTAINTY_NS = 100_000


class DeviceClock:
    def __init__(self) -> None:
        self._low_ns, self._high_ns = -math.inf, math.inf  # of the host's time less the device's
        self._noted_ns = 0

    @property
    def uncertainty_ns(self) -> int:
        return MIN_UNCERTAINTY_NS + (int(self._high_ns - self._low_ns) if self._noted_ns else 0)

    def note(self, device_ns: int, queued_ns: int, unreached_ns: int, reached_ns: int) -> None:
        """The last three are the host's times: `unreached_ns` is the latest at which the event was not."""
        drift_ns = MAX_DRIFT * (reached_ns - self._noted_ns)
        self._low_ns, self._high_ns = self._low_ns - drift_ns, self._high_ns + drift_ns
        self._noted_ns = reached_ns
        if queued_ns - device_ns > self._high_ns:  # the device's clock has stood still, or was set back
            self._low_ns, self._high_ns = -math.inf, math.inf
        self._high_ns = min(self._high_ns, reached_ns - device_ns)
        self._low_ns = min(max(self._low_ns, unreached_ns - device_ns), self._high_ns)

    def host_ns(self, device_ns: int) -> int:
        return device_ns + int(self._high_ns)
