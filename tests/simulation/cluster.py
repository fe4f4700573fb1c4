"""Connects the agents of simulated nodes to a hub and its shards, on a simulated clock."""

import random

from collexport.agent.parts import Part
from collexport.agent.uplink import UnknownRun, Uplink
from collexport.hub.api import validation
from collexport.hub.api.limits import Refused
from collexport.hub.shards.shard import Shard
from collexport.protocol import wire
from collexport.protocol.events import SECOND_NS
from collexport.protocol.local import HubError
from tests.simulation.ranks import BOOT_NS

TICK_NS = SECOND_NS // 4
LATENCY_NS = (50_000, 500_000)


class SimulatedShards:
    """Stands where Ray's actors do. A shard that is None is down."""

    is_remote, token = True, "token"

    def __init__(self, count):
        self.shards = [Shard() for _ in range(count)]

    @property
    def urls(self):
        return [shard and str(number) for number, shard in enumerate(self.shards)]

    def collect(self, now_ns):
        return [(number, shard.collect(now_ns)) for number, shard in enumerate(self.shards) if shard]

    def instruct(self, runs, now_ns):
        for shard in filter(None, self.shards):
            shard.instruct(runs, (0, 0), now_ns)


class SimulatedAgent:
    """`clock` turns the hub's time into the node's."""

    def __init__(self, cluster, name, clock):
        self._cluster, self._name, self._clock = cluster, name, clock
        self._uplink = Uplink(self, lambda: clock(self._now_ns))
        self._chance = random.Random(name)
        self._now_ns, self._echo, self._listening = 0, None, None
        self.is_alive = True

    def exchange(self, parts):
        self._now_ns = max(self._now_ns, self._cluster.now_ns)
        return self._uplink.exchange(parts)

    def post(self, batches, logged=lambda rank: ""):
        """Returns the reply to each batch."""
        encoded = (wire.encode_batch(b, logged=logged(b.source.rank), etag="none") for b in batches)
        return self.exchange(list(map(Part.of, encoded)))

    def vanish(self):
        """The node dies, and its connections close."""
        self.is_alive = False
        self._cluster.jobs.note_closed(self._name, self._cluster.now_ns)
        if self._listening:
            shard, *listener = self._listening
            shard.stop_listening(*listener, self._alert, (self._cluster.now_ns, True))

    def send(self, parts):
        jobs, sent_ns, arrived_ns = self._cluster.jobs, self._clock(self._now_ns), self._travel()
        requests = [validation.read_request(part.encode(sent_ns, self._echo)) for part in parts]
        taken = [(jobs.receive(request, arrived_ns, self._name), request) for request in requests]
        replies = [jobs.reply(job, request, arrived_ns) for job, request in taken]
        self._echo = arrived_ns, self._clock(self._travel())
        return replies

    def assignment(self, run_id, rank, problem):
        if not (runs := [job for job in self._cluster.jobs.all if job.run_id == run_id]):
            raise UnknownRun("the hub does not know the run")
        return runs[0].assignment(rank)

    def post_sums(self, assignment, agent, take):
        cluster = self._cluster
        shard = cluster.shards.shards[int(assignment.url)] if assignment.url else cluster.jobs.own_shard.shard
        if shard is None:
            raise HubError("connection refused", "unreachable")
        try:
            answer = shard.take(validation.read_sums(take()), self._travel()).encode()
        except Refused as refusal:
            raise HubError(str(refusal)) from None
        self._listening, self._alert = (shard, assignment.run_id, agent), lambda: cluster.alerted.append(self)
        shard.listen(assignment.run_id, agent, self._alert, self._travel())
        return answer

    def release(self):
        pass

    def stop_listening(self):
        pass

    def _travel(self):
        self._now_ns += self._chance.randrange(*LATENCY_NS)
        return self._now_ns


class Cluster:
    def __init__(self, jobs, shards=None):
        self.jobs, self.shards = jobs, shards
        self.now_ns = BOOT_NS
        self.alerted = []

    def agent(self, name, clock=lambda time_ns: time_ns):
        return SimulatedAgent(self, name, clock)

    def tick(self, now_ns):
        """The agents for which the hub then has orders answer at once."""
        self.now_ns = now_ns
        self.jobs.tick(now_ns)
        alerted, self.alerted = self.alerted, []
        for agent in dict.fromkeys(alerted):
            if agent.is_alive:
                agent.exchange([])
