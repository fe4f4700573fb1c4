"""Compares a group's transfers with those of like groups, to find a link that has always been slow."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from statistics import median_low

from collexport.analysis import bounded
from collexport.analysis.stragglers.graph.matching import Collective, RankCall
from collexport.protocol.events import Operation

# A smaller transfer takes as long as the link's latency and the hosts' scheduling make it.
MIN_BYTES = 2**20
# This many groups show well enough what is usual.
MAX_GROUPS = 64
# In these, a rank's time depends on its role.
_ROOTED = frozenset({Operation.BROADCAST, Operation.GATHER, Operation.REDUCE, Operation.SCATTER})


class LikeLinks:
    """Groups are alike if they have one name, move as much in the same way, and are spread over nodes alike.

    Groups within one node are not compared, since NVLink and PCIe differ by design.
    """

    def __init__(self) -> None:
        self.nodes: dict[int, str] = {}  # by rank
        self._spreads = OrderedDict[Hashable, tuple[int, ...]]()
        self._times_ns = OrderedDict[Hashable, OrderedDict[Hashable, int]]()  # by kind and group

    def others_ns(self, collective: Collective, call: RankCall, size: int, own_ns: int) -> int | None:
        """Notes what such a transfer takes in this group, and returns what it takes in the others."""
        members = collective.members
        if (
            collective.nbytes < MIN_BYTES
            or len(members) >= len(self.nodes)
            or collective.operation in _ROOTED
        ):
            return None
        if len(spread := self._spread(group := frozenset(members), members)) < 2:
            return None
        kind = collective.group_label, call.start.operation, size, spread
        bounded.put(self._times_ns, kind, times_ns := self._times_ns.get(kind) or OrderedDict())
        bounded.put(times_ns, group, own_ns, MAX_GROUPS)
        return median_low([ns for other, ns in times_ns.items() if other != group] or [0]) or None

    def _spread(self, group: Hashable, members: Sequence[int]) -> tuple[int, ...]:
        """Returns how many members each of their nodes has."""
        if group not in self._spreads:
            bounded.put(self._spreads, group, tuple(sorted(Counter(map(self.nodes.get, members)).values())))
        return self._spreads[group]
