"""Serves a part of the nodes. It does no I/O and reads no clock, so it is the same in the hub and on Ray."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from collexport.hub.api import limits
from collexport.hub.api.limits import Refused
from collexport.protocol import wire
from collexport.protocol.events import SECOND_NS
from collexport.sums import arrivals, counts, tables
from collexport.sums.arrivals import LastArrivals
from collexport.sums.messages import SILENT_RANK_WAIT_NS, NodeSums, Order, RunOrders, RunSums, ShardAnswer
from collexport.sums.tables import Numbers

# An agent whose connection has closed has this long, besides the time between two posts, to come back.
RETURN_NS = 2 * SECOND_NS
# The agents can ask for a collective's last arrival for this long, besides two such times.
KEPT_NS = 15 * SECOND_NS
_NO_RANKS = NodeSums._field_defaults["ranks"]


@dataclass(eq=False)
class _Agent:
    heard_ns: int
    until_ns: int | None = None
    ranks: list[int] = field(default_factory=list)
    orders: list[Order] = field(default_factory=list)
    is_alerted: bool = False  # of its present orders
    alert: Callable[[], object] | None = None  # while it listens
    closed: tuple[int, bool] | None = None  # when its connection broke, and whether that had no proxy


class _Run:
    def __init__(self, told: RunOrders) -> None:
        self.told = told
        self.documents: dict[str, tuple[str, bytes]] = {}
        self.agents: dict[str, _Agent] = {}
        self.owners: dict[int, _Agent] = {}  # by rank
        self.inbox: list[NodeSums] = []
        self.open = arrivals.NONE
        self.last_arrivals = LastArrivals()

    def learn(self, complete: Numbers, hub_ns: int) -> None:
        self.last_arrivals.add(complete, hub_ns - KEPT_NS - 2 * self.told.interval_ns)


class Shard:
    """The agents' methods may be called on one thread, and the hub's on another. `now_ns` is its own time."""

    def __init__(self) -> None:
        self._runs: dict[str, _Run] = {}
        self._offset_ns = self._uncertainty_ns = 0  # to the hub's clock
        self._lock = threading.Lock()

    def take(self, sums: NodeSums, now_ns: int) -> ShardAnswer:
        """Raises Refused."""
        header, ranks = sums.header, sums.ranks[counts.RANK].tolist()
        with self._lock:
            run = self._run(header.run_id)
            named = [*ranks, *(rank for vote in header.votes for rank in vote.ranks)]
            if not all(0 <= rank < run.told.world_size for rank in named):
                raise Refused(400, "malformed sums: a rank is outside the job")
            limits.UNMERGED_SUMS.check(len(run.inbox))
            agent = self._heard(run, header.agent, now_ns)
            if ranks != agent.ranks and ranks:
                agent.ranks = ranks
                run.owners |= dict.fromkeys(ranks, agent)
            run.inbox.append(sums)
            orders, agent.orders, agent.is_alerted, agent.until_ns = agent.orders, [], False, header.until_ns
            new = {name: own for name, own in run.documents.items() if own[0] != header.versions.get(name)}
        versions, documents = {name: own[0] for name, own in new.items()}, [own[1] for own in new.values()]
        known = run.last_arrivals.of(sums.awaited)[0]
        clock = now_ns + self._offset_ns, self._uncertainty_ns
        return ShardAnswer(*clock, orders, run.told.polled, versions, known, documents)

    def listen(self, run_id: str, name: str, alert: Callable[[], object], now_ns: int) -> None:
        """Calls `alert`, on any thread, when there are new orders for this agent. Raises Refused."""
        with self._lock:
            (agent := self._heard(self._run(run_id), name, now_ns)).alert = alert
            _alert(agent)

    def stop_listening(
        self, run_id: str, name: str, alert: object, closed: tuple[int, bool] | None = None
    ) -> None:
        """`closed` is when the agent's connection broke, if it did, and whether it had no proxy."""
        with self._lock:
            agent = self._runs[run_id].agents.get(name) if run_id in self._runs else None
            if agent is not None and agent.alert is alert:
                agent.alert, agent.closed = None, closed

    def instruct(self, runs: Mapping[str, RunOrders], offset: tuple[int, int], now_ns: int) -> None:
        """Takes the hub's word on each run that it has, and the offset to its clock with the error."""
        self._offset_ns, self._uncertainty_ns = offset
        known = {run_id: self._runs.get(run_id) or _Run(told) for run_id, told in runs.items()}
        for run_id, told in runs.items():
            known[run_id].learn(told.last_arrivals, now_ns + self._offset_ns)
        with self._lock:
            self._runs = known
            for run_id, told in runs.items():
                (run := known[run_id]).told = told
                run.documents |= told.documents
                for order in told.orders:
                    if agent := run.owners.get(order.rank):
                        agent.orders = [*agent.orders[-limits.WAITING_ORDERS :], order]
                        _alert(agent)

    def collect(self, now_ns: int) -> dict[str, RunSums]:
        """Returns, by run, all that has come since the last call."""
        with self._lock:
            runs, since_ns = self._runs, now_ns - SILENT_RANK_WAIT_NS
            agents = sum(agent.heard_ns > since_ns for run in runs.values() for agent in run.agents.values())
            busy = [
                name for name, run in runs.items() if run.inbox or any(a.closed for a in run.agents.values())
            ]
        return {run_id: self._collect(runs[run_id], agents, now_ns) for run_id in busy}

    def _collect(self, run: _Run, agents: int, now_ns: int) -> RunSums:
        with self._lock:
            inbox, run.inbox = run.inbox, []
            vanished = self._remove_vanished(run, now_ns)
            since_ns = now_ns - SILENT_RANK_WAIT_NS
            times_ns = [
                a.until_ns for a in run.agents.values() if a.until_ns is not None and a.heard_ns > since_ns
            ]
            is_any_vanishing = any(
                a.closed and a.closed[1] and a.until_ns is not None for a in run.agents.values()
            )
        until_ns, new = (
            min(times_ns, default=None),
            tables.joined([arrivals.NONE, *(s.arrivals for s in inbox)]),
        )
        merged = arrivals.merged(tables.joined([run.open, new]))
        complete, rest = arrivals.split(merged)
        run.learn(complete, now_ns + self._offset_ns)
        # Its own nodes may still complete the later ones, which saves the hub that work.
        is_due = rest[arrivals.LAST_NS] <= (2**63 - 1 if until_ns is None else until_ns)
        run.open = arrivals.recent(rest[:, ~is_due], -(2**63))
        return RunSums(
            ranks=tables.joined([_NO_RANKS, *(sums.ranks for sums in inbox)]),
            arrivals=rest[:, is_due],
            disagreeing=arrivals.disagreeing(complete),
            traffic=counts.added_up(each for sums in inbox for each in sums.header.traffic),
            fetched=[each for sums in inbox for each in sums.header.fetched],
            votes=[each for sums in inbox for each in sums.header.votes],
            notices=[each for sums in inbox for each in sums.notices],
            vanished=vanished,
            is_any_vanishing=is_any_vanishing,
            until_ns=until_ns,
            agents=agents,
            versions={name: version for name, (version, _) in run.documents.items()},
        )

    def _remove_vanished(self, run: _Run, now_ns: int) -> dict[int, int]:
        """All connections through a proxy close if that dies. Only a later word shows that it has not."""
        closed = [(name, agent, agent.closed) for name, agent in run.agents.items() if agent.closed]
        heard_ns = max((agent.heard_ns for agent in run.agents.values()), default=0) if closed else 0
        vanished: dict[int, int] = {}
        for name, agent, (closed_ns, is_direct) in closed:
            if (now_ns if is_direct else heard_ns) - closed_ns > RETURN_NS + run.told.interval_ns:
                own = [rank for rank in run.agents.pop(name).ranks if run.owners.get(rank) is agent]
                vanished |= dict.fromkeys(own, closed_ns + self._offset_ns)
        return vanished

    def _run(self, run_id: str) -> _Run:
        if run_id not in self._runs:
            raise Refused(wire.UNKNOWN_RANK_STATUS, "this shard does not know the run")
        return self._runs[run_id]

    def _heard(self, run: _Run, name: str, now_ns: int) -> _Agent:
        if name not in run.agents:
            limits.AGENTS.check(len(run.agents) + 1)
        agent = run.agents.get(name) or run.agents.setdefault(name, _Agent(now_ns))
        agent.heard_ns, agent.closed = now_ns, None
        return agent


def _alert(agent: _Agent) -> None:
    if agent.orders and agent.alert and not agent.is_alerted:
        agent.is_alerted = True
        agent.alert()
