"""Finds the pipelines: chains or rings of ranks that pass messages on."""

import math
from collections import defaultdict
from typing import NamedTuple

from collexport.protocol.events import NO_PEER, Event, Operation

MAX_PARTNERS = 64


class Stage(NamedTuple):
    number: int  # from 0
    total: int  # how many stages its pipeline has


class Pipelines:
    def __init__(self) -> None:
        self._neighbours: defaultdict[int, set[int]] = defaultdict(set)
        self._first_operation: dict[int, int] = {}
        self._first_send: dict[int, tuple[int, int]] = {}  # when, and to whom
        self._stages: dict[int, Stage] | None = {}
        self._ranks_by_stage: dict[Stage, tuple[int, ...]] | None = {}

    def note(self, rank: int, message: Event, time_ns: int) -> None:
        operation, peer = message.operation, message.peer
        if peer in (NO_PEER, rank):
            return
        self._first_operation.setdefault(rank, operation)
        if operation == Operation.SEND and rank not in self._first_send:
            self._first_send[rank] = (time_ns, peer)
            self._stages = None
        # A third neighbour is enough to show that this is no pipeline.
        if peer not in self._neighbours[rank] and len(self._neighbours[rank]) <= 2:
            self._neighbours[rank].add(peer)
            self._neighbours[peer].add(rank)
            self._stages = None

    @property
    def stages(self) -> dict[int, Stage]:
        if self._stages is None:
            self._stages, self._ranks_by_stage, left = {}, None, set(self._neighbours)
            while left:
                members = self._reached_from(left.pop())
                left -= members
                chain = self._in_order(members)
                self._stages.update((rank, Stage(number, len(chain))) for number, rank in enumerate(chain))
        return self._stages

    def ranks_by_stage(self) -> dict[Stage, tuple[int, ...]]:
        stages = self.stages
        if self._ranks_by_stage is None:
            ranks = defaultdict(list)
            for rank in sorted(stages):
                ranks[stages[rank]].append(rank)
            self._ranks_by_stage = {stage: tuple(members) for stage, members in ranks.items()}
        return self._ranks_by_stage

    def with_partners(self, rank: int) -> list[int]:
        """Returns the rank, and all that its messages connect it with, unless those are very many."""
        members = self._reached_from(rank, MAX_PARTNERS)
        return [rank, *sorted(members - {rank})] if len(members) <= MAX_PARTNERS else [rank]

    def _reached_from(self, rank: int, most: float = math.inf) -> set[int]:
        members, todo = {rank}, [rank]
        while todo and len(members) <= most:
            todo += (new := self._neighbours.get(todo.pop(), members) - members)
            members |= new
        return members

    def _in_order(self, members: set[int]) -> list[int]:
        """Returns [] for a star, a mesh, or a ring or pair that no single rank starts. Those are peers."""
        if any(len(self._neighbours[rank]) > 2 for rank in members):
            return []
        ends = {rank for rank in members if len(self._neighbours[rank]) == 1}
        senders = [rank for rank in ends or members if rank in self._first_send]
        begin_by_sending = sum(self._first_operation.get(rank) == Operation.SEND for rank in members)
        is_chain = bool(ends) and len(members) > 2
        if not senders or not (is_chain or begin_by_sending == 1):
            return []
        first = min(senders, key=self._first_send.__getitem__)
        chain = [first, self._first_send[first][1]]
        while onward := self._neighbours[chain[-1]] - {chain[-2], first}:
            chain += onward
        return chain
