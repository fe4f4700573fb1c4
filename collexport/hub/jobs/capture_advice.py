"""Says what Python capture costs a job that cannot have the native one, if its call rate matters."""

from itertools import islice

from collexport.analysis.counters import Counters
from collexport.protocol.events import SECOND_NS
from collexport.sums.counts import CALLS

# This is about what Python capture adds to a call, by its timing. docs/figures.md has the measurements.
SECONDS_PER_CALL = {"host": 40e-6, "device": 130e-6}
MIN_SHARE = 0.01
MAX_RANKS = 128
PERIOD_NS = 5 * SECOND_NS


class CaptureAdvice:
    def __init__(self, now_ns: int) -> None:
        self._since_ns = now_ns
        self._calls: dict[int, int] = {}  # by rank, as of then

    def check(self, counters: Counters, now_ns: int) -> str | None:
        if now_ns - self._since_ns < PERIOD_NS:
            return None
        seconds, before, calls = (now_ns - self._since_ns) / SECOND_NS, self._calls, counters.totals[CALLS]
        problems = dict(islice(counters.capture_problems.items(), MAX_RANKS))
        self._since_ns, self._calls = now_ns, {rank: int(calls[rank]) for rank in problems}
        for rank in (rank for rank in problems if rank in before):
            rate = (self._calls[rank] - before[rank]) / seconds
            seconds_per_call = SECONDS_PER_CALL["device" if rank in counters.device_timed else "host"]
            if (share := rate * seconds_per_call) >= MIN_SHARE:
                return (
                    f"capturing its {rate:,.0f} calls a second in Python costs rank {rank} about "
                    f"{share:.0%} of a core. Native capture would save most of that, but {problems[rank]}"
                )
        return None
