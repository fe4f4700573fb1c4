"""Says what Python capture costs a job that cannot have the native one, if its call rate matters."""

from collections.abc import Mapping

from collexport.analysis.counters import RankCounters
from collexport.protocol.events import SECOND_NS

# This is about what Python capture adds to a call, by its timing. docs/figures.md has the measurements.
SECONDS_PER_CALL = {"host": 40e-6, "device": 130e-6}
MIN_SHARE = 0.01
PERIOD_NS = 5 * SECOND_NS


class CaptureAdvice:
    def __init__(self, now_ns: int) -> None:
        self._since_ns = now_ns
        self._calls: dict[int, int] = {}  # by rank, as of then

    def check(self, ranks: Mapping[int, RankCounters], now_ns: int) -> str | None:
        if now_ns - self._since_ns < PERIOD_NS:
            return None
        seconds, before = (now_ns - self._since_ns) / SECOND_NS, self._calls
        self._since_ns, self._calls = now_ns, {rank: own.calls for rank, own in ranks.items()}
        for rank, own in ranks.items():
            if own.latest.capture_problem and rank in before:
                rate = (own.calls - before[rank]) / seconds
                if (share := rate * SECONDS_PER_CALL[own.info.timing]) >= MIN_SHARE:
                    return (
                        f"capturing its {rate:,.0f} calls a second in Python costs rank {rank} about "
                        f"{share:.0%} of a core. Native capture would save most of that, but "
                        f"{own.latest.capture_problem}"
                    )
        return None
