"""Analyses a simulated job as the hub would."""

import random
from datetime import datetime, timezone

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.inputs import BatchReceived, Tick
from collexport.analysis.lost_time_history import LostTimeHistory
from collexport.analysis.timeline.buffer import TimelineBuffer
from collexport.protocol.clock_sync import ClockOffset
from collexport.protocol.events import SECOND_NS
from tests.simulation.probes import BATCH_NS, batches, job_info
from tests.simulation.ranks import BOOT_NS, play

RANKS_PER_NODE = 8
MAX_DRIFT = 50e-6
LATENCY_NS = (50_000, 1_000_000)


class Node:
    """Its clock is off by up to a day, and drifts. The hub knows it only from round trips."""

    def __init__(self, chance):
        self._chance = chance
        self._offset_ns = chance.randrange(86_400 * SECOND_NS)
        self._drift = chance.uniform(-MAX_DRIFT, MAX_DRIFT)
        self._estimate = ClockOffset()

    def clock(self, time_ns):
        return time_ns + self._offset_ns + int((time_ns - BOOT_NS) * self._drift)

    def round_trip(self, now_ns):
        self._estimate.request(self.clock(now_ns - self._chance.randrange(*LATENCY_NS)), now_ns)
        self._estimate.reply(now_ns, self.clock(now_ns + self._chance.randrange(*LATENCY_NS)))
        return self._estimate.estimate(now_ns)


class Played:
    """Runs a simulated job without analysing it, which is enough to know its pace."""

    def __init__(self, program, size=4, seed=0, noise=0.02, **how):
        ranks = play(program, size, seed, noise, **how)
        self.seconds, self.steps = max(rank.seconds for rank in ranks), ranks[0].steps

    def gain_over(self, other):
        """Returns the share of its time that `other` would save if it ran at this one's pace."""
        return 1 - (self.seconds / self.steps) / (other.seconds / other.steps)


class Watched:
    """`reports` has one for each round of batches: by default, two a second.

    The analysis gets all batches directly.
    `uncertainty` is that of a shared clock, in seconds, by the job's age.
    """

    def __init__(
        self,
        program,
        size=4,
        window=60.0,
        seed=0,
        noise=0.02,
        silent=(),
        idle_seconds=0,
        own_clocks=False,
        uncertainty=lambda seconds: 0,
        batch_ns=BATCH_NS,
        on_collective=None,
        accept="",
        **how,
    ):
        ranks = play(program, size, seed, noise, **{k: how.pop(k) for k in ("transfer", "kind") if k in how})
        self.seconds, self.steps = max(rank.seconds for rank in ranks), ranks[0].steps
        self.batch_seconds = batch_ns / SECOND_NS
        self.analyzer = analyzer = Analyzer(job_info(size, window, accept=accept), "run", LostTimeHistory())
        self.timeline = TimelineBuffer()
        analyzer.attach(self.timeline)
        self.densely_sampled = set()
        self.reports, self.collectives, self.ever_watched = [], [], set()
        until_ns = max(rank.now_ns for rank in ranks) + idle_seconds * SECOND_NS
        heard = [rank.rank for rank in ranks if rank.rank not in silent]
        chance = random.Random(seed)
        nodes = [Node(chance) for _ in range(0, size, RANKS_PER_NODE) if own_clocks]

        def stream(rank):
            clock = {"clock": nodes[rank // RANKS_PER_NODE].clock} if nodes else {}
            watched = {"is_watched": lambda rank: rank in self.densely_sampled, "batch_ns": batch_ns}
            watched["sample_seconds"] = lambda r: self.snapshot.steps.sample_seconds(r) if self.reports else 0
            return batches(ranks[rank], analyzer.job, until_ns, **(clock | watched | how))

        for number, each in enumerate(zip(*map(stream, heard), strict=True), 1):
            now_ns = BOOT_NS + number * batch_ns
            shared = 0, int(uncertainty(number * self.batch_seconds) * SECOND_NS)
            for batch in each:
                node = nodes and nodes[batch.source.rank // RANKS_PER_NODE]
                analyzer.ingest(BatchReceived(batch, *(node.round_trip(now_ns) if node else shared)))
            now = datetime.fromtimestamp(now_ns / SECOND_NS, timezone.utc)
            whole_until_ns = now_ns - (2 * LATENCY_NS[1] if nodes else 0)
            self.snapshot = analyzer.tick(Tick(now_ns, now, len(heard), whole_until_ns))
            self.reports.append(self.snapshot.report)
            for collective in self.snapshot.collectives:
                (on_collective or self.collectives.append)(collective)
            self.densely_sampled = self.snapshot.densely_sampled
            self.ever_watched |= self.densely_sampled
        self.last = self.reports[-1]

    def ever_found(self):
        return {(f.kind, f.ranks, f.cause) for report in self.reports for f in report.findings}

    def seconds_with_finding(self):
        return [(i + 1) * self.batch_seconds for i, report in enumerate(self.reports) if report.findings]
