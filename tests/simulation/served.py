"""Runs a simulated job as users' jobs go: through the agents of its nodes, the shards and a hub."""

import random
from dataclasses import replace
from unittest.mock import patch

from collexport.hub.jobs.job import batch_interval_ns
from collexport.hub.jobs.registry import Jobs
from collexport.hub.summing import load
from collexport.protocol.events import SECOND_NS
from collexport.protocol.wire import Reply
from tests.simulation.cluster import TICK_NS, Cluster, SimulatedShards
from tests.simulation.probes import batches, job_info
from tests.simulation.ranks import BOOT_NS, play
from tests.simulation.watching import RANKS_PER_NODE, Node, Watched


class Served(Watched):
    """`reports` has one for each tick of the hub. Each node has a clock of its own.

    `allowed_share` is the share of the job's events that the analysis can take, if not the default number.
    `shards` is their number on Ray. `alter` may change a batch or lose it, and `on_tick` gets this object.
    """

    batch_seconds = TICK_NS / SECOND_NS

    def __init__(
        self,
        program,
        size,
        seed=0,
        noise=0.02,
        seconds=None,
        allowed_share=None,
        shards=0,
        archive=None,
        jobs=None,
        alter=lambda batch: batch,
        on_tick=lambda served: None,
        on_collective=lambda collective: None,
        **how,
    ):
        ranks = play(program, size, seed, noise, **{k: how.pop(k) for k in ("transfer", "kind") if k in how})
        self.seconds, self.steps = max(rank.seconds for rank in ranks), ranks[0].steps
        self.shards = SimulatedShards(shards) if shards else None
        self.jobs = jobs or Jobs(shared=True, archive=archive, shards=self.shards)
        self.jobs.tracing.offer = lambda job, collectives, now_ns: list(map(on_collective, collectives))
        self.cluster, self.reports, self.replies = Cluster(self.jobs, self.shards), [], {}
        self.log, self._logged = [], {}
        chance, interval_ns = random.Random(seed), batch_interval_ns(size)
        nodes = [Node(chance) for _ in range(0, size, RANKS_PER_NODE)]
        self.agents = [self.cluster.agent(number, node.clock) for number, node in enumerate(nodes)]
        until_ns = BOOT_NS + int((seconds or self.seconds) * SECOND_NS)
        how |= {
            "is_watched": self._asked("wants_dense_samples", False),
            "sample_seconds": self._asked("sample_seconds", 0),
        }
        streams = [
            batches(
                rank,
                job_info(size),
                until_ns,
                clock=nodes[rank.rank // RANKS_PER_NODE].clock,
                batch_ns=interval_ns,
                **how,
            )
            for rank in ranks
        ]
        rate = sum(len(rank.events) + len(rank.handles) for rank in ranks) / self.seconds
        with patch.object(load, "ALLOWANCE", allowed_share * rate if allowed_share else load.ALLOWANCE):
            tick_ns = BOOT_NS + interval_ns + TICK_NS // 10
            for number in range(1, (until_ns - BOOT_NS) // interval_ns + 2):
                self.cluster.now_ns = now_ns = BOOT_NS + number * interval_ns
                for node, agent in enumerate(self.agents):
                    self._post(
                        agent, node, streams[node * RANKS_PER_NODE : (node + 1) * RANKS_PER_NODE], alter
                    )
                while tick_ns < now_ns + interval_ns:
                    self.cluster.tick(tick_ns)
                    self.reports += [self.job.report] if self.jobs.all else []
                    self.age, tick_ns = (tick_ns - BOOT_NS) / SECOND_NS, tick_ns + TICK_NS
                    on_tick(self)
        self.last, self.snapshot, self.timeline = self.job.report, self.job.snapshot, self.job.timeline
        self._first_seconds = (interval_ns + TICK_NS // 10) / SECOND_NS
        assert not any("internal error" in line for line in self.log), self.log

    @property
    def job(self):
        return self.jobs.all[-1]

    def seconds_with_finding(self):
        return [
            self._first_seconds + i * self.batch_seconds for i, r in enumerate(self.reports) if r.findings
        ]

    def _asked(self, name, default):
        return lambda rank: getattr(self.replies.get(rank), name, default)

    def _post(self, agent, node, streams, alter):
        own = [next(stream) for stream in streams]
        named = (
            replace(b, source=replace(b.source, node=f"node-{node}", clock=f"clock {node}")) for b in own
        )
        if agent.is_alive and (own := list(filter(None, map(alter, named)))):
            for batch, reply in zip(
                own, agent.post(own, lambda rank: self._logged.get(rank, "")), strict=True
            ):
                assert isinstance(reply, Reply), reply
                self.replies[rank := batch.source.rank] = reply
                for self._logged[rank], _, text in reply.messages:
                    self.log.append(text)
