"""Keeps the periods in which some rank is inside `expect_wait`. No rank is blamed for that time."""

from collections import deque

MAX_PERIODS = 4096


class ExpectedWaits:
    def __init__(self) -> None:
        self._open: dict[int, int] = {}  # when each rank entered it
        self._closed: deque[tuple[int, int]] = deque(maxlen=MAX_PERIODS)

    def set(self, rank: int, expects_wait: bool, time_ns: int) -> None:
        if expects_wait:
            self._open.setdefault(rank, time_ns)
        elif rank in self._open:
            self._closed.append((self._open.pop(rank), time_ns))

    def forget(self, before_ns: int) -> None:
        while self._closed and self._closed[0][1] < before_ns:
            self._closed.popleft()

    def total_ns(self, begin_ns: int, end_ns: int) -> int:
        if not (self._closed or self._open):
            return 0
        periods = [*self._closed, *((since_ns, end_ns) for since_ns in self._open.values())]
        total_ns = 0
        for since_ns, until_ns in sorted(periods):
            since_ns, until_ns = max(since_ns, begin_ns), min(until_ns, end_ns)
            if since_ns < until_ns:
                total_ns, begin_ns = total_ns + until_ns - since_ns, until_ns
        return total_ns
