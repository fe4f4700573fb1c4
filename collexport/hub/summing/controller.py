"""Decides whether a job's agents send whole batches or sums, and turns the sums into orders and inputs."""

import zlib
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.inputs import EventsDropped, TimeSkipped
from collexport.analysis.stragglers.graph.critical_path import TIMEOUT_NS
from collexport.hub.jobs.ranks import IN_TRANSIT_NS, NOT_REPORTING_NS
from collexport.hub.shards.pool import Shards
from collexport.hub.summing import selection
from collexport.hub.summing.budget import CpuBudget
from collexport.hub.summing.load import Load
from collexport.hub.summing.polls import Polls
from collexport.hub.summing.rank_sums import RankSums
from collexport.hub.summing.search import Search
from collexport.protocol.events import SECOND_NS, Batch
from collexport.sums import arrivals, counts, tables
from collexport.sums.messages import SILENT_RANK_WAIT_NS, Order, RunOrders, RunSums
from collexport.sums.tables import Mask

# Whole batches come again after this long at this share of the allowance.
CALM_NS, CALM_SHARE = 60 * SECOND_NS, 0.5
# With fewer events a second, sums cost as much as they save.
MIN_RATE = 500
# A rank stays tracked for this long after it was last needed, and the order is repeated this often.
TRACKED_NS, REORDER_NS = 10 * SECOND_NS, 3 * SECOND_NS
MAX_UNCHECKED_RANKS = 4
# The search begins no further back than this, however long the ranks have taken to join.
FIRST_LOOK_BACK_NS = 10 * SECOND_NS


class Summing:
    """Most of its state exists only once the job has sent sums."""

    def __init__(
        self, world_size: int, interval_ns: int, shards: Shards, budget: CpuBudget | None, now_ns: int
    ) -> None:
        self.load = Load(interval_ns, now_ns)
        self.interval_ns = interval_ns
        self.sums = RankSums(world_size)
        self.search: Search | None = None  # while the agents send sums
        self.tracks_all = world_size <= selection.MAX_WHOLE_RANKS
        self.has_begun = False
        self.heard_ns = 0  # when any rank last sent its agent a batch
        self._is_permanent = shards.is_remote or not self.tracks_all
        self._size, self._shards, self._budget = world_size, shards, budget
        self._busy_ns = now_ns
        self._recent_ns = TIMEOUT_NS
        self._open = self._complete = arrivals.NONE
        self._polls = Polls()
        self._watermarks: dict[int, tuple[int, int]] = {}  # by shard: its watermark, and when that came
        self._down_ns: dict[int, int] = {}  # when each shard was last down
        self._wanted_ns: dict[int, int] = {}  # until when each rank is to be tracked
        self._ordered_ns: dict[int, int] = {}
        self._orders: list[Order] = []
        self._documents: dict[str, tuple[str, bytes]] = {}
        self._versions: dict[int, Mapping[str, str]] = {}  # that each shard has
        self._has_watermark = False
        if self._is_permanent:
            self._begin(now_ns - interval_ns, now_ns)

    @property
    def is_on(self) -> bool:
        return self.search is not None

    @property
    def ranks_with_sums(self) -> int:
        return int(np.count_nonzero(self.sums.posted_ns))

    @property
    def is_paused(self) -> bool:
        return self.search is not None and self.search.is_paused

    def shard_of(self, rank: int, run_id: str) -> int:
        """Neighbours share a shard, which then completes most small collectives by itself."""
        count = len(self._shards.urls)
        return (zlib.crc32(run_id.encode()) + rank * count // self._size) % count

    def wants(self, rank: int) -> bool:
        return self.tracks_all or rank == 0 or rank in self._wanted_ns

    def note_whole(self, batch: Batch, analyzer: Analyzer, now_ns: int) -> None:
        """Counts a whole batch, and switches to sums if the job has exceeded its allowance or its budget."""
        self.load.add_batch(batch)
        is_too_costly = self._budget and self._budget.is_spent and self.load.events_per_second > MIN_RATE
        if is_too_costly or self.load.left < 0:
            search = self._begin(max(analyzer.received_until_ns.values(), default=now_ns), now_ns)
            analyzer.ingest(TimeSkipped(search.fetcher.until_ns))
            if is_too_costly:
                search.pause_at_once(sorted(analyzer.received_until_ns))

    def take(self, shard: int, sums: RunSums, analyzer: Analyzer, now_ns: int) -> None:
        if sums.ranks.size:
            ranks, dropping = self.sums.take(sums.ranks, shard, now_ns, self._recent_ns)
            analyzer.counters.add_sums(ranks, sums.traffic)
            analyzer.ingest(*(EventsDropped(rank, now_ns) for rank in dropping[: selection.MAX_SUSPECTS]))
            self.heard_ns = max(self.heard_ns, int(ranks[counts.HEARD_NS].max()))
            self.load.add_events(int(ranks[counts.EVENTS].sum()))
        self._open = tables.joined([self._open, sums.arrivals])
        self._polls.add_disagreeing(sums.disagreeing)
        self._polls.add_votes(sums.votes)
        self._versions[shard] = sums.versions
        if sums.until_ns is not None:
            self._watermarks[shard] = sums.until_ns, now_ns
        analyzer.ingest(*(self.search.fetcher.take(sums.fetched) if self.search else ()))

    def advance(self, analyzer: Analyzer, may_search: bool, now_ns: int) -> int | None:
        """Returns the time up to which the analysis has all that it will get, if the search has begun."""
        focus = analyzer.focus()
        self.load.advance(now_ns, focus.slice_ns)
        self._recent_ns = focus.timeout_ns
        if (search := self.search) is None:
            return None
        self._merge_arrivals(now_ns)
        self._down_ns |= {number: now_ns for number, url in enumerate(self._shards.urls) if url is None}
        if self._is_calm(now_ns):
            self.search = None
            analyzer.ingest(
                TimeSkipped(max(analyzer.received_until_ns.values(), default=now_ns), is_last=True)
            )
            return None
        recent = [until_ns for until_ns, ns in self._watermarks.values() if now_ns - ns < SILENT_RANK_WAIT_NS]
        if may_search and recent:
            watermark_ns = min(recent) - IN_TRANSIT_NS
            if not self._has_watermark:
                self._has_watermark = True
                search.fetcher.until_ns = max(search.fetcher.until_ns, watermark_ns - FIRST_LOOK_BACK_NS)
            analyzer.ingest(*self._polls.advance(watermark_ns, self.interval_ns, now_ns))
            reachable = self.sums.is_present & self.is_posting(now_ns)
            analyzer.ingest(*search.advance(focus, reachable, watermark_ns, self.interval_ns, now_ns))
        self._orders += search.fetcher.orders
        self.want((order.rank for order in search.fetcher.orders), now_ns)
        self._ordered_ns |= {order.rank: now_ns for order in search.fetcher.orders}
        self.want([focus.counting_rank, *search.fetcher.followed], now_ns)
        search.fetcher.orders = []
        return search.fetcher.until_ns if may_search else None

    def want(self, ranks: Iterable[int], now_ns: int) -> None:
        self._wanted_ns |= dict.fromkeys(ranks, now_ns + TRACKED_NS + self.interval_ns)

    def want_unusual(self, is_running: Mask, now_ns: int) -> list[int]:
        """Tracks the ranks that could be behind a hang or a mismatch. Returns them."""
        still_ns, heard_ns = now_ns - 2 * self.interval_ns - SECOND_NS, self._overdue_ns(now_ns)
        ranks = selection.still_ranks(self.sums, is_running & ~self.cut_off(now_ns), still_ns, heard_ns)
        unchecked = np.flatnonzero(self.sums.latest[counts.UNCHECKED_NS] > heard_ns)[:MAX_UNCHECKED_RANKS]
        self.want([*ranks, *unchecked.tolist()], now_ns)
        return ranks

    def is_posting(self, now_ns: int) -> Mask:
        """Returns the ranks whose agents reach their shards."""
        is_down = np.array([url is None for url in self._shards.urls])[self.sums.shard]
        posting: Mask = ~is_down & (self.sums.posted_ns >= self._overdue_ns(now_ns))
        return posting

    def cut_off(self, now_ns: int) -> Mask:
        """Returns the ranks whose shard is down, or has just come back without their agents."""
        since_ns, is_cut_off = (
            now_ns - 2 * (NOT_REPORTING_NS + self.interval_ns),
            np.zeros(self._size, np.bool_),
        )
        for shard, down_ns in self._down_ns.items():
            if down_ns > since_ns:
                is_cut_off |= (self.sums.shard == shard) & (self.sums.posted_ns <= down_ns)
        return is_cut_off

    def reporting(self, now_ns: int) -> Mask:
        return self.sums.is_present & self.sums.heard_since(self._overdue_ns(now_ns)) & ~self.cut_off(now_ns)

    def publish(self, name: str, version: str, content: bytes) -> None:
        self._documents[name] = version, content

    def orders(self, tracked: Collection[int], now_ns: int) -> RunOrders:
        """`tracked` has the ranks whose agents send their batches already."""
        self._wanted_ns = {rank: ns for rank, ns in self._wanted_ns.items() if ns > now_ns}
        self._ordered_ns = {rank: ns for rank, ns in self._ordered_ns.items() if now_ns - ns < REORDER_NS}
        lacking = [r for r in self._wanted_ns if r not in tracked and r not in self._ordered_ns]
        self._ordered_ns |= dict.fromkeys(lacking, now_ns)
        orders, complete = [*self._orders, *map(Order, lacking)], self._complete[arrivals.LAST]
        self._orders, self._complete = [], arrivals.NONE
        known = [
            self._versions.get(shard, {}) for shard, url in enumerate(self._shards.urls) if url is not None
        ]
        new = {
            name: own for name, own in self._documents.items() if any(own[0] != k.get(name) for k in known)
        }
        return RunOrders(self._size, self.interval_ns, orders, list(self._polls.votes), complete, new)

    def _begin(self, since_ns: int, now_ns: int) -> Search:
        self.search = Search(self.sums, self.load, self._budget, since_ns)
        self.has_begun, self._busy_ns, self.load.spent, self._watermarks = True, now_ns, 0, {}
        self.sums.latest[counts.HEARD_NS] = now_ns
        return self.search

    def _merge_arrivals(self, now_ns: int) -> None:
        merged = arrivals.merged(self._open)
        complete, rest = arrivals.split(merged)
        self._polls.add_disagreeing(arrivals.disagreeing(merged))
        self._complete = tables.joined([self._complete, complete])
        self._open = arrivals.recent(rest, now_ns - arrivals.LONGEST_WAIT_NS)

    def _is_calm(self, now_ns: int) -> bool:
        rate, budget = self.load.events_per_second, self._budget
        is_short = budget and (self.is_paused or not budget.is_ample) and rate > MIN_RATE
        if self._is_permanent or is_short or rate > CALM_SHARE * self.load.allowance:
            self._busy_ns = now_ns
        return now_ns - self._busy_ns > CALM_NS

    def _overdue_ns(self, now_ns: int) -> int:
        return now_ns - NOT_REPORTING_NS - self.interval_ns
