"""Notices when a rank's transfers become slower than they were, or than in like groups.

A transfer begins with the last arrival.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import median_high, median_low
from typing import NamedTuple

from collexport.analysis import bounded
from collexport.analysis.stragglers.graph.like_links import LikeLinks
from collexport.analysis.stragglers.graph.matching import Collective, RankCall
from collexport.protocol.events import SECOND_NS, Group, Operation

# Transfers vary by less than this from one minute to the next on a link that is fine.
SLOW_RATIO = 2
# Where they have hardly varied in this many blocks, a smaller change is enough.
STEADY_SLOW_RATIO = 1.4
STEADY_BLOCKS = 8
# Like groups have less in common than one group has with its past, but a link at half speed must show.
LIKE_RATIO = 1.7
# A slow link affects small transfers less. This ratio is enough while others on it are clearly slow.
ALSO_SLOW_RATIO = 1.2
SLOW_LINK_NS = 5 * SECOND_NS
# The usual time is the median of the latest blocks that were not slow. A block has this many
# transfers, and lasts this long.
BLOCK_SIZE = 3
BLOCK_NS = SECOND_NS // 2
KEPT_BLOCKS = 64
MAX_CHANNELS = 256
SIZES_PER_DOUBLING = 4


class SlowTransfer(NamedTuple):
    """Describes a transfer that took longer than is usual."""

    excess_ns: int  # by how much that lengthened the wait
    transfer_ns: int
    usual_ns: int
    nbytes: int
    operation: Operation
    group: Group
    members: Sequence[int]
    is_against_others: bool  # `usual_ns` is that of like groups, and not of its own past


@dataclass(slots=True)
class _Channel:
    """Holds the latest transfers of one group, peer, operation and size."""

    block_began_ns: int
    block: deque[int] = field(default_factory=lambda: deque(maxlen=4 * BLOCK_SIZE))
    blocks: deque[int] = field(default_factory=lambda: deque(maxlen=KEPT_BLOCKS))
    bounds: deque[int] = field(default_factory=lambda: deque(maxlen=KEPT_BLOCKS))
    usual_ns: int | None = None
    others_ns: int | None = None  # what like groups take, if that is much less than it has ever taken
    is_slow: bool = False
    is_clearly_slow: bool = False


def _size_class(nbytes: int) -> int:
    return int(SIZES_PER_DOUBLING * math.log2(nbytes + 1))


def _slow_ratio(channel: _Channel) -> float:
    if len(channel.blocks) < STEADY_BLOCKS:
        return SLOW_RATIO
    spread = max(channel.blocks) / max(1, min(channel.blocks))
    return min(SLOW_RATIO, max(STEADY_SLOW_RATIO, spread))


class TransferTimes:
    def __init__(self, like_links: LikeLinks) -> None:
        self._like_links = like_links
        self._channels: OrderedDict[tuple[Hashable, ...], _Channel] = OrderedDict()

    def note_bound(self, call: RankCall, nbytes: int, at_most_ns: int) -> None:
        """Notes a transfer that work on the GPU hid, so that only an upper bound on its time is known."""
        self._channel(call, nbytes).bounds.append(at_most_ns)

    def note_usual(self, call: RankCall, transfer_ns: int) -> None:
        """Notes what such a transfer took before the hub followed this rank."""
        channel = self._channel(call, call.start.nbytes)
        if len(channel.blocks) < STEADY_BLOCKS:
            channel.blocks, channel.usual_ns = deque([transfer_ns], maxlen=KEPT_BLOCKS), transfer_ns

    def note(
        self, collective: Collective, call: RankCall, nbytes: int, transfer_ns: int
    ) -> SlowTransfer | None:
        """Returns the transfer if those like it are slow. Its excess is as if nothing had overlapped it."""
        channel = self._channel(call, nbytes)
        if not channel.blocks and channel.bounds:
            channel.usual_ns = median_high(channel.bounds)
        channel.block.append(transfer_ns)
        if len(channel.block) >= BLOCK_SIZE and call.start_ns - channel.block_began_ns >= BLOCK_NS:
            typical_ns = median_low(channel.block)
            # Clocks are compared here, so their error could pass for a change.
            ratio = (typical_ns - 2 * call.uncertainty_ns) / (channel.usual_ns or math.inf)
            channel.is_clearly_slow = ratio > _slow_ratio(channel)
            channel.is_slow = channel.is_clearly_slow or (
                ratio > ALSO_SLOW_RATIO and self._is_link_slow(call)
            )
            if not channel.is_slow:
                channel.blocks.append(typical_ns)
                channel.usual_ns = median_high(channel.blocks)
                others_ns = self._like_links.others_ns(
                    collective, call, _size_class(nbytes), channel.usual_ns
                )
                least_ns = min(typical_ns, channel.usual_ns) - 2 * call.uncertainty_ns
                channel.others_ns = others_ns if others_ns and least_ns > LIKE_RATIO * others_ns else None
            channel.block.clear()
            channel.block_began_ns = call.start_ns
        usual_ns = channel.others_ns or (channel.usual_ns if channel.is_slow else None)
        if usual_ns is None or transfer_ns <= usual_ns:
            return None
        what = nbytes, collective.operation, call.group, collective.members
        return SlowTransfer(transfer_ns - usual_ns, transfer_ns, usual_ns, *what, bool(channel.others_ns))

    def _channel(self, call: RankCall, nbytes: int) -> _Channel:
        key = (call.group.key, call.start.peer, call.start.operation, _size_class(nbytes))
        channel = self._channels.get(key) or _Channel(call.start_ns)
        bounded.put(self._channels, key, channel, MAX_CHANNELS)
        return channel

    def _is_link_slow(self, call: RankCall) -> bool:
        """Returns whether other transfers over the same links are slow."""
        links = (call.group.key, call.start.peer)
        return any(
            channel.is_clearly_slow and call.start_ns - channel.block_began_ns < SLOW_LINK_NS
            for key, channel in self._channels.items()
            if key[:2] == links
        )
