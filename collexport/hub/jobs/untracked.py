"""Passes on what the shards tell of the ranks that the hub does not track: their status and their ends."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from collexport.analysis.inputs import Tick
from collexport.hub.api import validation
from collexport.hub.api.limits import Refused
from collexport.hub.jobs.intake import Intake
from collexport.hub.jobs.ranks import OTHER_NODES_NS, DetectedExit, RankTracker
from collexport.hub.summing import selection
from collexport.hub.summing.controller import Summing
from collexport.hub.summing.rank_sums import as_ranges
from collexport.protocol.wire import Request
from collexport.sums import counts
from collexport.sums.messages import RunSums

# All ranks of a job end at once. A tick takes this many, so that the other jobs' ranks still get replies.
NOTICES_PER_TICK = 2000


class UntrackedRanks:
    def __init__(self, summing: Summing, ranks: RankTracker) -> None:
        self._summing, self._ranks = summing, ranks
        self._backlog: deque[bytes | tuple[int, int]] = deque()  # a request, or a rank and when it vanished
        self._vanishing: dict[int, bool] = {}  # by shard
        self._vanished_ns: dict[int, int] = {}

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def add(self, shard: int, sums: RunSums) -> None:
        self._backlog += [*sums.notices, *sums.vanished.items()]
        self._vanishing[shard] = sums.is_any_vanishing

    def requests(self, intake: Intake, most: int | None = NOTICES_PER_TICK) -> Iterator[Request]:
        """Yields the next notices, and notes the ranks that have vanished after them."""
        for _ in range(min(len(self._backlog), most or len(self._backlog))):
            if isinstance(notice := self._backlog.popleft(), bytes):
                with suppress(Refused):
                    request = validation.read_request(notice)
                    if request.relayed and self._ranks.contains(request.batch.source):
                        yield request
                continue
            rank, closed_ns = notice
            # A rank that posts its batches has a connection of its own to the hub.
            if rank in self._ranks.members and not (rank in self._ranks and self._ranks[rank].posts_batches):
                tracked = self._ranks.get(rank) or intake.assume(rank, closed_ns)
                tracked.closed_ns = closed_ns
                if tracked.is_present and tracked.exit is None:
                    self._vanished_ns[rank] = closed_ns
                    intake.note_gone(tracked, DetectedExit(closed_ns, None, None))

    def choose_tracked(self, intake: Intake, is_nearly_hung: bool, now_ns: int) -> None:
        """Has the ranks tracked that could be behind a hang, and those that are back after a silence."""
        summing, sums = self._summing, self._summing.sums
        is_running, is_posting = sums.is_member.copy(), summing.is_posting(now_ns)
        for rank, tracked in self._ranks.items():
            is_running[rank] = tracked.is_present or tracked.keeps_reporting
            if tracked.posts_batches or tracked.exit:
                continue
            heard_ns = int(sums.latest[counts.HEARD_NS, rank])
            if tracked.has_left:
                tracked.last_seen_ns = max(tracked.last_seen_ns, heard_ns)
            elif is_posting[rank] and heard_ns > self._vanished_ns.get(rank, 0):
                summing.want([rank], now_ns)
        unusual = summing.want_unusual(is_running, now_ns)
        # If many nodes are silent, the fault is more likely on their way to the hub.
        is_silent = sums.is_present & ~is_posting
        if is_nearly_hung and np.count_nonzero(is_silent) <= selection.FEW_AT_A_PLACE:
            for rank in (rank for rank in unusual if is_silent[rank] and rank not in self._ranks):
                intake.assume(rank, int(sums.latest[counts.HEARD_NS, rank]))

    def complete(self, tick: Tick) -> Tick:
        """Adds what the sums show to a tick that knows only the tracked ranks."""
        summing, now_ns = self._summing, tick.now_ns
        is_reporting = summing.reporting(now_ns)
        heard = set(self._ranks.reporting_ranks(now_ns))
        is_reporting[[rank for rank in self._ranks if rank not in heard]] = False
        failed_ns = self._ranks.first_failure_ns
        may_lag = any(self._vanishing.values()) or (
            failed_ns is not None and now_ns - failed_ns < OTHER_NODES_NS
        )
        return replace(
            tick,
            reporting=int(np.count_nonzero(is_reporting)),
            exits_known=tick.exits_known and (summing.tracks_all or not (self._backlog or may_lag)),
            unheard=as_ranges(summing.sums.is_present & ~is_reporting),
            cut_off=as_ranges(summing.cut_off(now_ns)),
        )
