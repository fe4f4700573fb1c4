"""Chooses the links that doctor measures, and those that it can measure at the same time."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest

Pair = tuple[int, int]


def ring_rounds(ranks: Sequence[int]) -> list[list[Pair]]:
    """Return the links of a ring in rounds, so that no rank uses two links at once."""
    ring = [(rank, ranks[(i + 1) % len(ranks)]) for i, rank in enumerate(ranks)] if len(ranks) > 1 else []
    return [pairs for pairs in (ring[:-1:2], ring[1::2], ring[-1:] * (len(ring) % 2)) if pairs]


def rail_rounds(nodes: Sequence[str]) -> list[list[Pair]]:
    """Return a ring through the nodes for each local rank, since each GPU may have an adapter of its own.

    `nodes` is by rank. The rings come in turn, since the ranks of a node may also share one adapter.
    """
    by_node = defaultdict(list)
    for rank, node in enumerate(nodes):
        by_node[node].append(rank)
    rails = ([rank for rank in ranks if rank is not None] for ranks in zip_longest(*by_node.values()))
    return [pairs for rail in rails for pairs in ring_rounds(rail)]
