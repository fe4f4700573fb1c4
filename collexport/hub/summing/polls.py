"""Asks all nodes for their calls in a collective whose hashes differ, since only all show the minority."""

from collections import OrderedDict, deque
from collections.abc import Iterable

from collexport.analysis import bounded
from collexport.analysis.inputs import MismatchCandidate
from collexport.protocol.events import SECOND_NS
from collexport.sums import arrivals
from collexport.sums.messages import Vote
from collexport.sums.tables import Numbers

# Calls can differ and still fit, as a list and a flat tensor do. So each pair of hashes gets only one poll.
MAX_WAITING, MAX_AT_ONCE = 256, 4
# A poll lasts this long, besides the time between two posts of an agent.
POLL_NS = SECOND_NS


class Polls:
    def __init__(self) -> None:
        self.votes: dict[int, dict[int, Vote]] = {}  # by the collective of each open poll, and by fingerprint
        self._pairs = OrderedDict[tuple[int, int], bool]()
        self._waiting: deque[tuple[int, int]] = deque()  # the time and the collective
        self._closes_ns = 0

    def add_disagreeing(self, table: Numbers) -> None:
        rows = [arrivals.LAST_NS, arrivals.COLLECTIVE, arrivals.LEAST_HASH, arrivals.MOST_HASH]
        for time_ns, collective, least, most in sorted(table[rows].T.tolist()):
            if (least, most) not in self._pairs and len(self._waiting) < MAX_WAITING:
                bounded.put(self._pairs, (least, most), True)
                self._waiting.append((time_ns, collective))

    def add_votes(self, votes: Iterable[Vote]) -> None:
        for vote in votes:
            if (known := self.votes.get(vote.collective)) is not None:
                ranks = known.setdefault(vote.fingerprint, vote._replace(ranks=[])).ranks
                assert isinstance(ranks, list)
                ranks += vote.ranks

    def advance(self, watermark_ns: int, interval_ns: int, now_ns: int) -> list[MismatchCandidate]:
        """Returns the results of the polls that close, and opens those that all nodes can answer by now."""
        if now_ns < self._closes_ns:
            return []
        results = [list(votes.values()) for votes in self.votes.values() if votes]
        self.votes = {}
        while self._waiting and self._waiting[0][0] <= watermark_ns and len(self.votes) < MAX_AT_ONCE:
            self.votes[self._waiting.popleft()[1]], self._closes_ns = {}, now_ns + POLL_NS + interval_ns
        return [
            MismatchCandidate(votes[0].group, [(vote.ranks, vote.start, vote.metadata) for vote in votes])
            for votes in results
        ]
